"""A warm, single-threaded process that forks one child for each model.

It reads one JSON request per line, and answers with lines of its own: the child's `pid`, the
child's `reply` if it lives to give one, and its `exit` code.
"""

import ctypes
import faulthandler
import gc
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, TextIO

import onnx

from graphmill.engine.build import optimize_file
from graphmill.engine.errors import ConfigError
from graphmill.engine.passes.registry import Registry, load_plugins
from graphmill.engine.result import Cause, Result
from graphmill.engine.settings import Settings
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.spec.plugin_files import bundled_files
from graphmill.jobs.tasks.versions import differences, versions_of

_PR_SET_PDEATHSIG = 1
_PARENT_CHECK_S = 0.25
_FORK_SAFE = ("graphmill.", "numpy.", "onnx.", "onnx_ir.", "onnxruntime.", "ortools.")
_WARM_UP = """<ir_version: 10, opset_import: ["": 18]>
g (float[N, 2] x) => (float[N, 2] y) <float[2] c = {1, 2}, float[2, 2] w = {1, 2, 3, 4}> {
    twice = Add(c, c)
    product = MatMul(x, w)
    same = Identity(product)
    sum = Add(same, twice)
    y = Relu(sum)
}"""


def _optimize(request: dict[str, Any], registry: Registry) -> Any:
    settings = Settings.model_validate(request["settings"])
    try:
        needed = request.get("versions", {})
        if wrong := differences(needed, versions_of(registry), needed):
            raise ConfigError("; ".join([f"on {os.uname().nodename}, {wrong}", *registry.faults]))
        result = optimize_file(Path(request["source"]), Path(request["output"]), settings, registry)
    except ConfigError as error:  # the driver accepted these settings, so this node differs
        result = Result(
            source=request["source"], status="failed", cause=Cause.CONFIG, error=str(error)
        )
    return result.model_dump(mode="json")


def _measure(request: dict[str, Any], _: Registry) -> Any:
    from graphmill.engine.cost import measure_cost

    settings = Settings.model_validate(request["settings"])
    return measure_cost(Path(request["source"]), Path(request["output"]), settings).model_dump()


def _describe(_: dict[str, Any], registry: Registry) -> Any:
    return {"versions": versions_of(registry), "faults": registry.faults}


_CALLS = {
    "optimize": _optimize,
    "measure": _measure,
    "describe": _describe,
}


def main(parent: int) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a plugin prints must not be taken for an answer
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent or sys.exit())
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_S, _PARENT_CHECK_S)
    registry = load_plugins(files=bundled_files())
    _warm_up(registry)
    for line in sys.stdin:
        request = json.loads(line)
        for module in request["preload"]:
            with suppress(ImportError):
                import_module(module)
        gc.freeze()  # or each child's collector would copy the pages that it walks
        if not (pid := os.fork()):
            _be_child(request, registry, answers)
        try:
            _, status = os.waitpid(pid, 0)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # and all that the child started
        _answer(answers, exit=os.waitstatus_to_exitcode(status))


def _warm_up(registry: Registry) -> None:
    """Pay once for what the libraries build on first use."""
    with suppress(OSError, ConfigError), scratch_folder() as folder:
        onnx.save(onnx.parser.parse_model(_WARM_UP), folder / "in.onnx")
        settings = Settings().model_dump(mode="json")
        paths = {"source": folder / "in.onnx", "output": folder / "out.onnx"}
        _optimize({"settings": settings, **paths}, registry)


def _be_child(request: dict[str, Any], registry: Registry, answers: TextIO) -> NoReturn:
    code = 1
    try:
        os.setsid()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            with suppress(OSError):  # when memory runs out, the kernel should pick us, not Ray
                Path("/proc/self/oom_score_adj").write_text("1000")
        _answer(answers, pid=os.getpid())
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(request["log"], os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGUSR1, all_threads=False)
        known = set(sys.modules)
        reply = _CALLS[request["call"]](request, registry)
        imported = [name for name in sys.modules if name not in known]
        _answer(answers, reply=reply, preload=[n for n in imported if n.startswith(_FORK_SAFE)])
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _answer(answers: TextIO, **answer: Any) -> None:
    answers.write(f"\n{json.dumps(answer)}\n")  # a killed child may have left half a line
    answers.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]))
