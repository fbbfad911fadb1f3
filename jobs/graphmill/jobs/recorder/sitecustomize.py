"""Keep a sample of the calls that this process makes to onnxruntime, for `graphmill record`.

The command puts this folder on PYTHONPATH, so every Python process of the recorded program imports
this file as it starts. That Python may be 3.8 and need not have Graphmill, so the file stands
alone, and imports little until onnxruntime is imported.

Each call draws a random key, and a model's folder keeps the calls with the smallest keys, in files
that are named after them. That is a uniform sample of all threads' and processes' calls, and it
takes no lock.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from pathlib import Path
    from typing import Any

_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_KEYS = 1 << 53
_SETTINGS = {
    name: os.environ.get(f"GRAPHMILL_RECORD_{name}", "")
    for name in ("FOLDER", "BASE", "CALLS", "BYTES")
}
_said: set[str] = set()


def _say(message: str) -> None:
    import contextlib

    if message not in _said:
        _said.add(message)
        with contextlib.suppress(OSError):  # the program may have closed it
            os.write(2, os.fsencode(f"graphmill record: {message}\n"))


def _model_name(session: Any) -> str:
    """The model's path without its suffix, from the folder where the command began if it can."""
    import re
    from pathlib import Path

    if not session._model_path:
        import zlib

        return f"unnamed-{zlib.crc32(session._model_bytes):08x}"
    # Links stay as they are, because the files of the Hugging Face cache link to digests.
    path = Path(os.path.normpath(Path(os.fsdecode(session._model_path)).absolute()))
    top = _SETTINGS["BASE"] if Path(_SETTINGS["BASE"]) in path.parents else path.anchor
    name = path.relative_to(top).with_suffix("").as_posix()
    name = re.sub(r"^(?:.*/)?models--([^/]+?)--([^/]+)/snapshots/[^/]+", r"\1/\2", name)
    return re.sub(r"(^|/)\.+", r"\1", name)  # a job passes over hidden folders


def _save(folder: Path, key: float, arrays: Mapping[str, Any]) -> None:
    import tempfile
    import zipfile

    import numpy as np

    for above in reversed([folder, *folder.parents]):
        if not above.is_dir():
            above.mkdir(mode=0o700, exist_ok=True)
    handle, name = tempfile.mkstemp(prefix=".", dir=folder)  # only its owner may read it
    try:
        # numpy.savez would take an input that is called `file` for its own argument.
        with os.fdopen(handle, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            for input_name, array in arrays.items():
                with archive.open(f"{input_name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    except BaseException:
        (folder / name).unlink()
        raise
    (folder / name).replace(folder / f"call-{int(key * _KEYS):014x}.npz")


def _prune(folder: Path) -> float:
    """Remove the calls beyond the limits, and return the key that a new call must be below."""
    calls, size_bytes, threshold = 0, 0, 1.0
    for file in sorted(folder.glob(f"call-{'[0-9a-f]' * 14}.npz")):
        try:
            calls, size_bytes = calls + 1, size_bytes + file.stat().st_size
            is_beyond = calls > int(_SETTINGS["CALLS"]) or size_bytes > int(_SETTINGS["BYTES"])
            if is_beyond or calls == int(_SETTINGS["CALLS"]):
                threshold = min(threshold, int(file.stem[-14:], 16) / _KEYS)
            if is_beyond:
                file.unlink()
        except FileNotFoundError:  # another process has just removed it
            continue
    return threshold


def _copy(session: Any, value: Any) -> Any:
    """An input as an array of our own. `value` may be anything that a session takes."""
    import numpy as np

    if isinstance(value, tuple):
        value = _at_address(session, *value)
    elif hasattr(value, "numpy"):  # an OrtValue, on any device
        value = value.numpy()
    array = np.array(value)
    if array.dtype == object and all(isinstance(item, (str, bytes)) for item in array.flat):
        return np.array(array.tolist())
    return array


def _at_address(session: Any, device: str, element_type: Any, shape: Any, address: int) -> Any:
    import ctypes

    import numpy as np

    # Another provider copies a buffer when it is bound, so the program may have freed it since.
    if device != "cpu" or session.get_providers()[0] != "CPUExecutionProvider":
        raise ValueError("an input is bound by its address for another device than the CPU")
    if isinstance(element_type, int):  # ONNX's numbers for the types that numpy has, from 1
        element_type = "f4 u1 i1 u2 i2 i4 i8 O ? f2 f8 u4 u8".split()[element_type - 1]  # noqa: SIM905
    dtype = np.dtype(element_type)
    size_bytes = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(ctypes.string_at(address, size_bytes), dtype).reshape(shape)


def _keep(session: Any, key: float, feeds: Any, call: Callable[[], Any]) -> Any:
    """Make the call, and keep its inputs if it succeeds. No fault of ours reaches the program."""
    try:  # before the call, which may write its outputs over them
        arrays = {name: _copy(session, v) for name, v in feeds.items() if v is not None}
    except Exception as error:
        answer = call()  # if it rejects these inputs too, later ones may still be good
        _stop(session, error)
        return answer
    answer = call()
    try:
        from pathlib import Path

        folder = Path(_SETTINGS["FOLDER"], session._graphmill_name)
        if 2 * sum(array.nbytes for array in arrays.values()) > int(_SETTINGS["BYTES"]):
            raise ValueError("one call takes over half of --max-size")
        _save(folder, key, arrays)
        session._graphmill_threshold = min(session._graphmill_threshold, _prune(folder))
        _say(f"keeping calls in {folder}")
    except Exception as error:
        _stop(session, error)
    return answer


def _stop(session: Any, error: Exception) -> None:
    session._graphmill_threshold = 0.0
    _say(f"no more calls of {session._graphmill_name} are kept: {error}")


def _wrap(owner: type, name: str, make: Callable[[Any], Any]) -> None:
    import functools

    if original := getattr(owner, name, None):  # older versions lack some
        setattr(owner, name, functools.wraps(original)(make(original)))


def _watch_sessions(module: Any) -> None:
    import random

    generator = random.Random()  # the program's own random numbers must stay as they are
    draw = generator.random
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=generator.seed)

    def init(original: Any) -> Any:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            try:
                self._graphmill_name, self._graphmill_threshold = _model_name(self), 1.0
            except Exception as error:
                _stop(self, error)

        return wrapper

    def run(original: Any) -> Any:
        # This one is spelled out because passing *args on would triple what a call loses.
        def wrapper(self: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            if (key := draw()) >= self._graphmill_threshold:
                return original(self, output_names, input_feed, run_options)
            arguments = (self, output_names, input_feed, run_options)
            return _keep(self, key, input_feed, lambda: original(*arguments))

        return wrapper

    def other_run(position: int, keyword: str) -> Any:
        def make(original: Any) -> Any:
            def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
                if (key := draw()) >= self._graphmill_threshold:
                    return original(self, *args, **kwargs)
                given = args[position] if position < len(args) else kwargs.get(keyword)
                feeds = getattr(given, "_graphmill_inputs", given)
                return _keep(self, key, feeds, lambda: original(self, *args, **kwargs))

            return wrapper

        return make

    module.Session._graphmill_name, module.Session._graphmill_threshold = "a model", 0.0
    _wrap(module.InferenceSession, "__init__", init)
    _wrap(module.Session, "run", run)
    _wrap(module.Session, "run_async", other_run(1, "input_feed"))
    _wrap(module.Session, "run_with_ort_values", other_run(1, "input_dict_ort_values"))
    _wrap(module.Session, "run_with_iobinding", other_run(0, "iobinding"))


def _watch_bindings(binding: type) -> None:
    """A binding does not tell what is bound to it, so each is given a table of its inputs."""

    def clear(original: Any) -> Any:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            self._graphmill_inputs = {}

        return wrapper

    def bind_array(original: Any) -> Any:
        def wrapper(self: Any, name: str, arr_on_cpu: Any) -> None:
            original(self, name, arr_on_cpu)
            self._graphmill_inputs[name] = arr_on_cpu

        return wrapper

    def bind_value(original: Any) -> Any:
        def wrapper(self: Any, name: str, ortvalue: Any) -> None:
            original(self, name, ortvalue)
            self._graphmill_inputs[name] = ortvalue

        return wrapper

    def bind_address(original: Any) -> Any:
        def wrapper(
            self: Any,
            name: str,
            device_type: str,
            device_id: int,
            element_type: Any,
            shape: Any,
            buffer_ptr: int,
        ) -> None:
            original(self, name, device_type, device_id, element_type, shape, buffer_ptr)
            self._graphmill_inputs[name] = (device_type, element_type, tuple(shape), buffer_ptr)

        return wrapper

    _wrap(binding, "__init__", clear)
    _wrap(binding, "clear_binding_inputs", clear)
    _wrap(binding, "bind_cpu_input", bind_array)
    _wrap(binding, "bind_ortvalue_input", bind_value)
    _wrap(binding, "bind_input", bind_address)


class _ImportWatcher:
    """Wraps onnxruntime's classes as soon as their module has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _SESSIONS:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            try:
                if module.__name__ == _SESSIONS:
                    _watch_bindings(module.IOBinding)
                    _watch_sessions(module)
            except Exception as error:
                _say(f"this version of onnxruntime cannot be recorded: {error}")

        spec.loader.exec_module = exec_module
        return spec


def _import_hidden_sitecustomize() -> None:
    """Run the program's own `sitecustomize`, which this file hides, and leave `sys.path` to it."""
    here = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if _SETTINGS["FOLDER"]:
        sys.meta_path.insert(0, _ImportWatcher())
    _import_hidden_sitecustomize()
