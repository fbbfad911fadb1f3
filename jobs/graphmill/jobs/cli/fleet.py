"""What `optimize` and `run` share once there is a job: signals, the dry run and the exit status."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import click

from graphmill.engine.errors import ConfigError
from graphmill.engine.settings import Settings, parse_options
from graphmill.jobs.cli.flags import given, take_outlets
from graphmill.jobs.cli.progress import Display
from graphmill.jobs.cli.samples import account_of_task
from graphmill.jobs.planning.inventory import Scope
from graphmill.jobs.planning.plan import make_plan
from graphmill.jobs.planning.snapshot import Snapshot
from graphmill.jobs.report.savings import savings_of
from graphmill.jobs.service.cleanup import Cleanup
from graphmill.jobs.service.driver import run_job
from graphmill.jobs.service.monitoring import monitoring
from graphmill.jobs.spec.job import Job, Source
from graphmill.jobs.spec.outlets import Outlets
from graphmill.jobs.state.queue import Record
from graphmill.jobs.stores import normalize
from graphmill.jobs.wording import count_text, print_json, printable, say


def job_of_arguments(sources: Sequence[str], output: str, settings: Settings) -> Job:
    """Several sources, as a shell makes of a glob, keep their places below a common folder."""
    if output.lower().endswith(".onnx") and not Path(output).is_dir():
        if len(sources) == 1 and "://" not in sources[0] and not Path(sources[0]).exists():
            raise ConfigError(f"{sources[0]}: not found")
        raise ConfigError(f"{output}: only one local file becomes a file; name a folder")
    listed = [Source(path=normalize(source)) for source in sources]
    if len(sources) > 1 and not any("://" in source for source in sources):
        paths = [Path(normalize(source)) for source in sources]
        top = os.path.commonpath([path.parent for path in paths])
        listed = [
            Source(
                path=str(path), into=str((path if path.is_dir() else path.parent).relative_to(top))
            )
            for path in paths
            if path.suffix.lower() == ".onnx" or not path.is_file()
        ] or listed
    return Job(sources=tuple(listed), output=output, **dict(settings))


def run_and_exit(
    job: Job,
    patterns: Sequence[str] = (),
    *,
    dry_run: bool,
    prune: bool,
    as_json: bool,
    verbose: bool,
    **flags: Any,
) -> NoReturn:
    """Run `job`, with the other `flags` in place of its keys of the same names."""
    metrics = parse_options(Outlets, dict(job.metrics) | take_outlets(flags), "metrics")
    scope = {name: flags.pop(name) for name in ("limit", "force", "adopt")}
    plugins = (*job.plugins, *flags.pop("plugins"))
    job = job.model_copy(update={**given(flags), "metrics": metrics, "plugins": plugins})
    if dry_run:
        _show_plan(
            Snapshot.of(job, Scope(patterns, prune=prune, **scope)), prune or job.prune, as_json
        )
        raise SystemExit(0)
    with (
        stop_on_signals() as (stop, signals),
        monitoring(job) as monitors,
        closing(Display(verbose)) as display,
    ):
        observers = [display, *monitors]
        with redirect_stdout(sys.stderr):  # Ray prints there when a worker or a node dies
            run = run_job(
                job, patterns=patterns, prune=prune, observers=observers, stop=stop, **scope
            )
        if as_json:
            print_json(
                run.models, orphans=run.orphans, savings=[*map(asdict, savings_of(run.models))]
            )
    if run.stopped:
        raise SystemExit(128 + signals[0])
    cancelled = any(model.status == "cancelled" for model in run.models)
    raise SystemExit(1 if cancelled or run.failures(job.fail_on) else 0)


@contextmanager
def stop_on_signals() -> Iterator[tuple[threading.Event, list[int]]]:
    """The first signal asks the run to stop; a second Ctrl-C does not wait for that."""
    stop, received = threading.Event(), list[int]()

    def handle(number: int, _: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        threading.Thread(target=stop.set).start()  # the code that we interrupt may hold its lock

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop, received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _show_plan(now: Snapshot, prune: bool, as_json: bool) -> None:
    plan, inventory = make_plan(now), now.inventory
    rows = [(task, "optimize", now.why(task)) for task in plan.to_do]
    rows += [(task, "wait", "beyond the limit") for task in plan.put_off]
    rows += [(task, "skip", _why_skipped(now.record(task.name))) for task in plan.settled]
    lines = [(action, task.name, why) for task, action, why in rows]
    lines += [("fail", name, result.error) for name, result in plan.refused.items()]
    chosen = {task.name for task in (*plan.to_do, *plan.settled)}
    for name, file in inventory.companions.items():
        if not chosen.isdisjoint(file.owners) and (changed := now.why_copy(name)):
            lines.append(("copy", name, changed))
    lines += [("ignore", path, "a model server does not need it") for path in inventory.left_behind]
    cleanup = Cleanup(now)
    orphans = [name for name in cleanup.orphans if name not in cleanup.needed]
    lines += [("remove" if prune else "leave", name, cleanup.orphans[name]) for name in orphans]
    lines += [("leave", name, why) for name, why in cleanup.needed.items()]
    for action, name, why in lines:
        if why != "unchanged":
            click.echo(printable(f"{action:8} {name}: {why}"), err=as_json)
    accounts = {task.name: account_of_task(task, inventory.recipes.registry) for task in plan.to_do}
    for name, text in accounts.items():
        click.echo(printable(f"{'samples':8} {name}: {text}"), err=as_json)
    for note in inventory.notes:
        say(note)
    say(f"Dry run: {len(plan.to_do)} of {count_text(len(inventory.models))} would be optimized")
    if as_json:
        models = [
            {"name": task.name, "source": task.source, "action": action, "reason": reason}
            | ({"samples": accounts[task.name]} if task.name in accounts else {})
            for task, action, reason in rows
        ]
        print_json(models, orphans=orphans)


def _why_skipped(record: Record) -> str:
    if record.holdings.pinned:
        return "pinned"
    if record.commit and record.commit.result.status == "failed":
        return "known failure"
    return "waits for the rest of its unit" if record.holdings.staged else "unchanged"
