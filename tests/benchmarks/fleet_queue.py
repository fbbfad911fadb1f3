"""How fast the queue is. From the project's root:

python -m tests.benchmarks.fleet_queue throughput [--models 1000]
python -m tests.benchmarks.fleet_queue small
python -m tests.benchmarks.fleet_queue workers CORPUS
python -m tests.benchmarks.fleet_queue growth [--models 10000]
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from graphmill.jobs.service.driver import run_job
from graphmill.jobs.spec.job import Job
from graphmill.jobs.state.queue import Queue
from graphmill.jobs.state.runs import Observer


class Stopwatch(Observer):
    """Times from the first task to the last result, which leaves out Ray's start and end."""

    first = last = machine_cpu_s = 0.0
    starts = 0

    def started(self, name):
        self.starts += 1
        self.first = self.first or time.perf_counter()

    def finished(self, result):
        self.last = time.perf_counter()

    def queue_changed(self, waiting, running, oldest_wait_s):
        if not waiting + running:  # the end, while Ray's processes are still there to ask
            family = psutil.Process().children(recursive=True)
            self.machine_cpu_s = sum(sum(p.cpu_times()[:4]) for p in family) + time.process_time()


def measure(**keys):
    """Run a job in a fresh process, so that the time and the memory are its driver's alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measure, keys).result()


def _measure(keys):
    watch, start = Stopwatch(), time.perf_counter()
    run = run_job(Job(**keys, executor="ray"), observers=[watch])
    assert watch.starts >= len(run.models) and not run.failures(), run.failures()[:3]
    return {
        "models": len(run.models),
        "verified": sum(model.verification == "verified" for model in run.models),
        "total_s": round(time.perf_counter() - start, 1),
        "working_s": round(watch.last - watch.first, 1),
        "all_cpu_s": round(watch.machine_cpu_s, 1),
        "driver_cpu_s": round(time.process_time(), 1),
        "driver_peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def make_models(folder, count):
    """Distinct models of 20 nodes."""
    from tests.jobs.fleet import tiny_model

    folder.mkdir()
    for seed in range(count):
        (folder / f"{seed}.onnx").write_bytes(tiny_model(seed, layers=5).SerializeToString())
    return str(folder)


def run_command(source, output, executor):
    """Time the whole command, and return its wall time, CPU time and peak memory of all processes.

    Killed processes are missing from their parent's accounts, so the processes are sampled too.
    """
    command = [sys.executable, "-m", "graphmill", "optimize", source, "-o", output, "--json"]
    cpu_s, peak_bytes, start = {}, 0, time.perf_counter()
    with tempfile.TemporaryFile() as printed:
        driver = psutil.Popen(
            [*command, f"--executor={executor}"], stdout=printed, stderr=subprocess.DEVNULL
        )
        while not os.waitid(os.P_PID, driver.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.2)
            family = [driver, *driver.children(recursive=True)]
            with suppress(psutil.Error):
                cpu_s["sampled"] = max(cpu_s.get("sampled", 0), sum(map(cpu_of, family)))
                peak_bytes = max(peak_bytes, sum(p.memory_info().rss for p in family))
        cpu_s["accounted"], wall_s = cpu_of(driver), time.perf_counter() - start
        assert driver.wait() == 0
        printed.seek(0)
        verified = sum(m["verification"] == "verified" for m in json.load(printed)["models"])
    print(
        f"{executor}: {verified} verified in {wall_s:.1f} s, {verified / wall_s:.1f} a second, "
        f"{max(cpu_s.values()):.1f} CPU s, {peak_bytes / 1e6:.0f} MB resident",
        flush=True,
    )


def cpu_of(process):
    """With the children that it has waited for."""
    return sum(process.cpu_times()[:4])


def throughput(scratch, args):
    source = make_models(scratch / "in", args.models or 1000)
    for executor in args.executors:
        run_command(source, scratch / executor, executor)


def small(scratch, args):
    args.models = 3
    throughput(scratch, args)


def workers(scratch, args):
    source = {"path": args.corpus, "companions": False}
    runs = [measure(sources=source, output=str(scratch / str(n)), workers=n) for n in (1, 2)]
    print(*runs, f"{runs[0]['working_s'] / runs[1]['working_s']:.2f} times faster on two", sep="\n")


def touched_fleet(folder, count, seed_output):
    """Copies of one optimized model and its record, whose sources look touched.

    Each is a whole job to the driver and to Ray, while its worker only hashes and commits.
    """
    record = Queue(f"{seed_output}.graphmill").get("0.onnx")
    source, output, queue = folder / "in", folder / "out", Queue(f"{folder}/out.graphmill")
    source.mkdir(parents=True)
    output.mkdir()
    for name in (f"{n}.onnx" for n in range(count)):
        (source / name).hardlink_to(record.source)
        (output / name).hardlink_to(seed_output / "0.onnx")
        current = record.holdings.current
        current = current.model_copy(update={"files": {name: current.files["0.onnx"]}})
        queue.advance(
            record.model_copy(update={"name": name, "number": 0}),
            commit=record.commit.model_copy(update={"fingerprint": current.fingerprint}),
            holdings=record.holdings.replace(current=current),
        )
    return str(source), str(output)


def growth(scratch, args):
    most, runs = args.models or 10_000, []
    measure(sources=make_models(scratch / "seed", 1), output=str(scratch / "one"))
    for count in (most // 10, most):
        source, output = touched_fleet(scratch / str(count), count, scratch / "one")
        runs.append(measure(sources=source, output=output, workers=2))
        print(runs[-1], flush=True)
    print({key: round(runs[1][key] / runs[0][key], 1) for key in runs[0] if "driver" in key})

    start = time.perf_counter()
    command = [sys.executable, "-v", "-m", "graphmill", "optimize", source]
    again = subprocess.run([*command, "-o", output], capture_output=True, text=True)
    assert f"{most} cached" in again.stderr and "import 'ray'" not in again.stderr
    print(f"rerun over {most} unchanged models, without Ray: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (throughput, small, workers, growth)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--models", type=int)
    parser.add_argument("--executors", nargs="+", default=["auto", "ray"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[arguments.benchmark](Path(folder), arguments)
