"""The runtime that a result is made for."""

from __future__ import annotations

import platform
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol

from graphmill.engine.errors import ConfigError, unknown_name
from graphmill.engine.goal import GOALS
from graphmill.engine.runtime.isolation import Isolated
from graphmill.engine.runtime.memory import release_memory
from graphmill.engine.runtime.profile import Profile, profile_session
from graphmill.engine.runtime.releases import (
    MICROSOFT,
    OLDEST_KNOWN,
    Needs,
    Version,
    minimum_version,
    opset_version,
    parse_version,
    version_text,
)
from graphmill.engine.runtime.sessions import Mode, import_runtime, open_session
from graphmill.engine.runtime.timing import FEWEST_ROUNDS, Action, cpu_clock, time_rounds
from graphmill.engine.settings import Settings

if TYPE_CHECKING:
    import onnx_ir as ir
    from onnxruntime import InferenceSession

    from graphmill.engine.runtime.values import Feeds, Run

DEFAULT_VERSION: Version = (1, 20)
"""The oldest onnxruntime that a result must load in, unless the user names one."""

_LARGE_BYTES = 32 << 20
_STANDARD_DOMAINS = ("", "ai.onnx.ml")


class _HasTargets(Protocol):
    def targets(self) -> Mapping[str, type[Target]]: ...


@dataclass(frozen=True)
class Target:
    """Says which operators a result may use, and runs and times models as they will be served.

    This class is onnxruntime on the CPU. Another runtime overrides `domains`, `load`, `profile`
    and `runtime`, and `clock` if CPU time does not measure it.
    """

    name: str = "standard"
    """The name that `--target` takes."""
    threads: int = 1
    """The CPUs for one session."""
    libraries: tuple[str, ...] = ()
    """Shared libraries of custom operators."""
    version: Version = DEFAULT_VERSION
    """The oldest onnxruntime that must load the result."""
    is_pinned: bool = False
    """Whether the user named that version. Otherwise it rises to what a source needs."""
    remembers: bool = True
    """Whether what is measured here is kept for later models, and taken from earlier ones."""
    _source_needs: frozenset[str] = frozenset()

    domains: ClassVar[tuple[str, ...]] = (*_STANDARD_DOMAINS, MICROSOFT)
    """The domains of the operators that the runtime has."""

    @staticmethod
    def of(settings: Settings, registry: _HasTargets | None = None) -> Target:
        """The target that `settings` name. A plugin's target is found in `registry`."""
        name, _, version = (settings.target or GOALS[settings.goal].target).partition("==")
        kinds = {**(registry.targets() if registry else {}), **BUILT_IN_TARGETS}
        if name not in kinds:
            raise unknown_name("target", name, kinds)
        if version and name not in BUILT_IN_TARGETS:
            raise ConfigError(f"the target {name} takes no version; the installed one is used")
        oldest = parse_version(version) if version else DEFAULT_VERSION
        if (
            version
            and settings.opset
            and (since := opset_version(settings.opset)) > max(oldest, OLDEST_KNOWN)
        ):
            raise ConfigError(f"opset {settings.opset} needs onnxruntime {version_text(since)}")
        libraries, is_pinned = settings.verify.libraries, bool(version)
        target = kinds[name](
            name, settings.threads, libraries, oldest, is_pinned, settings.remember
        )
        if name not in BUILT_IN_TARGETS:
            target.runtime()  # which raises if it is not installed
        return target

    def allows(self, domain: str = "", since: str | None = None) -> bool:
        """Whether a pass may add operators of `domain` that need onnxruntime `since`."""
        is_standard = self.name == "standard" or self.version < OLDEST_KNOWN
        has_domain = domain in (_STANDARD_DOMAINS if is_standard else self.domains)
        return has_domain and (since is None or parse_version(since) <= self.version)

    def open(self, model: Path | bytes | ir.Model, mode: Mode = "literal") -> InferenceSession:
        """A session on onnxruntime's CPU, which is the reference whatever the target is."""
        with self.saved(model) as saved:
            return open_session(saved, self.threads, self.libraries, mode)

    def load(self, model: Path | bytes | ir.Model, mode: Mode = "optimized") -> Run:
        """The model in the target's own runtime. To time it, give the mode `serving`."""
        from graphmill.engine.runtime.values import runner

        return runner(self.open(model, mode))

    def profile(self, model: Path | bytes | ir.Model, calls: Sequence[Feeds]) -> list[Profile]:
        """For each call, the time of each node of the graph that the runtime makes of `model`."""
        with self.saved(model) as saved, tempfile.TemporaryDirectory(prefix="graphmill-") as folder:
            # A form is first opened here, and onnxruntime's optimizer aborts on some valid graphs.
            work = partial(
                profile_session, saved, self.threads, self.libraries, calls, Path(folder)
            )
            with closing(Isolated(work)) as isolated:
                profiles: list[Profile] = isolated()
        return profiles

    def clock(self) -> float:
        """Seconds of work so far, from which all timings are taken."""
        return cpu_clock(self.threads)()

    def time_rounds(
        self,
        actions: Sequence[Action],
        *,
        budget_s: float = 2.0,
        fewest_rounds: int = FEWEST_ROUNDS,
        warm: bool = True,
    ) -> list[list[float]]:
        """For each action, the seconds of one run in each round, by the target's clock."""
        return time_rounds(
            actions, budget_s=budget_s, fewest_rounds=fewest_rounds, warm=warm, clock=self.clock
        )

    def runtime(self) -> tuple[str, str]:
        """The name and the version of the installed runtime."""
        return "onnxruntime", import_runtime().__version__

    def machine(self) -> dict[str, str]:
        """What a timing depends on: the CPU with its instructions for int8, and the runtime."""
        return dict([("cpu", _cpu()), self.runtime()])

    @property
    def fingerprint(self) -> str:
        """The target's part of a cache key. A goal that measures time also adds `threads`."""
        # A cache key has onnxruntime's version anyway, and a scheduler need not import it.
        runtime = () if self.name in BUILT_IN_TARGETS else self.runtime()
        oldest = f"{'==' if self.is_pinned else '>='}{version_text(self.version)}"
        return " ".join([self.name, oldest, *runtime])

    @staticmethod
    @contextmanager
    def saved(model: Path | bytes | ir.Model) -> Iterator[Path | bytes]:
        """The model as a file or as bytes, for as long as a runtime takes to read it."""
        if isinstance(model, Path | bytes):
            if isinstance(model, Path) and model.stat().st_size > _LARGE_BYTES:
                release_memory()
            yield model
            return
        from graphmill.engine.model.save import write_model

        with tempfile.TemporaryDirectory(prefix="graphmill-") as folder:  # weights stream there
            path = write_model(model, Path(folder, "model.onnx"))[-1]
            with Target.saved(path) as saved:
                yield saved


BUILT_IN_TARGETS: Mapping[str, type[Target]] = dict.fromkeys(["standard", "onnxruntime"], Target)


def for_source(target: Target, needs: Needs) -> Target:
    """Raise the target's version to what the source needs, since its server must have that."""
    version = target.version if target.is_pinned else max(target.version, minimum_version(needs))
    return replace(target, version=version, _source_needs=frozenset(needs))


def unmet_needs(target: Target, needs: Needs) -> Needs:
    """Those of `needs` that the target's version lacks, and that the source did not have."""
    late = {name: since for name, since in needs.items() if since > target.version}
    return {name: since for name, since in late.items() if name not in target._source_needs}


def machine() -> dict[str, str]:
    """The CPU with its instructions for int8, and onnxruntime's version."""
    return Target().machine()


@cache
def _cpu() -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        if name := re.search(r"^model name\s*: (.+)", text, re.MULTILINE):
            cpu = name[1].strip()
        flags = ("amx_int8", "avx512_vnni", "avx_vnni", "avx512bw", "avx2", "i8mm", "asimddp")
        cpu += next((f" ({flag})" for flag in flags if flag in text.split()), "")
    return cpu
