"""Finding the pass, and the rule, that made a result wrong.

Passes are deterministic, so the chain is replayed and checked after each pass. Within a pass
of rules, halving the number of rewrites that it may make finds the first wrong one.
"""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphmill.engine.errors import ConfigError
from graphmill.engine.gates.equivalence.check import Report, Verifier
from graphmill.engine.gates.equivalence.reproducer import reproducer
from graphmill.engine.model.graphs import sort_model
from graphmill.engine.model.protos import Outline
from graphmill.engine.model.save import outline_model, write_model
from graphmill.engine.passes.chain import run_chain
from graphmill.engine.passes.context import Context
from graphmill.engine.passes.registry import Pass, Registry
from graphmill.engine.result import Blame
from graphmill.engine.runtime.network import Network
from graphmill.engine.settings import Settings


@dataclass(frozen=True)
class Fault:
    blame: Blame
    skip: str
    """The rule or pass to leave out."""
    reproducer: bytes | None


@dataclass(frozen=True)
class _State:
    """The model at some moment of a replay."""

    outline: Outline | None
    report: Report


class _Stop(BaseException):
    """Ends a replay. It is no Exception, so that the chain does not take it for a pass's."""


def find_fault(
    load: Callable[[], ir.Model], settings: Settings, registry: Registry, verifier: Verifier
) -> Fault | None:
    """The first edit after which the model is wrong; None if no pass is at fault."""
    for saves in (False, True):  # some faults show only from end to end, or in the saved file
        if fault := _Search(load, settings, registry, verifier, saves).run():
            return fault
    return None


def leave_out(name: str, settings: Settings, registry: Registry) -> Settings:
    """`settings` without a rule or pass, and without the passes that need that pass."""
    names = [name]
    for lost in names:
        names += [
            p.name for p in registry.passes.values() if lost in p.needs and p.name not in names
        ]
    return settings.model_copy(update={"skip": (*settings.skip, *names)})


def judge(check: Callable[[], Report]) -> Report:
    """The report of `check`. A result that cannot even be saved and read again has failed."""
    try:
        return check()
    except (ConfigError, MemoryError, OSError):
        raise
    except Exception as error:
        return Report("failed", f"the result is not a valid model: {error}", value="")


@dataclass
class _Search:
    load: Callable[[], ir.Model]
    settings: Settings
    registry: Registry
    verifier: Verifier
    saves: bool

    def run(self) -> Fault | None:
        if not (found := self._first_wrong_pass()):
            return None
        turn, step, rewrites, good, bad = found
        rule = rewrites[0] if len(set(rewrites)) == 1 else None
        if step.rules:
            low, high = 0, len(rewrites)
            while high - low > 1:
                state = self._after_rewrites(turn, middle := (low + high) // 2)
                if state.report.verdict == "failed":
                    high, bad = middle, state
                else:
                    low, good = middle, state
            rule = rewrites[high - 1]
        value, reason = bad.report.value or "", bad.report.reason or ""
        blame = Blame(
            pass_name=step.name, rule=rule, plugin=step.plugin, value=value, reason=reason
        )
        skip = next((known.name for known in step.rules if known.name == rule), step.name)
        if good.outline is None or bad.outline is None or not value:
            return Fault(blame, skip, None)
        before, after = (Network(o, self.verifier.source) for o in (good.outline, bad.outline))
        return Fault(blame, skip, reproducer(self.verifier, before, after, value))

    def _first_wrong_pass(self) -> tuple[int, Pass, list[str], _State, _State] | None:
        found, good = None, _State(None, Report("unverified"))

        def watch(turn: int, step: Pass, ctx: Context, options: Any) -> Any:
            nonlocal found, good
            if turn == 0 and (good := self._inspect(ctx.model)).report.verdict == "failed":
                raise _Stop
            rewrites: list[str] = []
            returned = _run_counting(step, ctx, options, rewrites.append)
            if rewrites or not step.rules:  # a pass by hand may edit without counting
                if (state := self._inspect(ctx.model)).report.verdict == "failed":
                    found = turn, step, rewrites, good, state
                    raise _Stop
                good = state
            return returned

        self._replay(watch)
        return found

    def _after_rewrites(self, last_turn: int, limit: int) -> _State:
        """The model after the first `limit` rewrites of one turn."""
        rewrites, models = list[str](), list[ir.Model]()

        def count(rule: str) -> None:
            rewrites.append(rule)
            if len(rewrites) == limit:
                raise _Stop

        def watch(turn: int, step: Pass, ctx: Context, options: Any) -> Any:
            models[:] = [ctx.model]
            if turn < last_turn:
                return step.run(ctx, options)
            _run_counting(step, ctx, options, count)
            raise _Stop

        self._replay(watch)
        return self._inspect(models[0])

    def _replay(self, watch: Callable[[int, Pass, Context, Any], Any]) -> None:
        """Run the chain with `watch` in the place of each pass, and number its turns."""
        turns = 0

        def run(step: Pass, ctx: Context, options: Any) -> Any:
            nonlocal turns
            turns += 1
            return watch(turns - 1, step, ctx, options)

        passes = {
            n: replace(step, run=partial(run, step)) for n, step in self.registry.passes.items()
        }
        try:
            run_chain(self.load, self.settings, replace(self.registry, passes=passes))
        except _Stop:
            return

    def _inspect(self, model: ir.Model) -> _State:
        outline = None

        def check() -> Report:
            nonlocal outline
            sort_model(model)
            outline = outline_model(model)
            if not self.saves:
                return self.verifier.recheck(replace(outline, proto=copy.deepcopy(outline.proto)))
            with tempfile.TemporaryDirectory() as folder:
                return self.verifier.check_file(write_model(model, Path(folder, "result.onnx"))[-1])

        report = judge(check)
        return _State(outline, report)


def _run_counting(step: Pass, ctx: Context, options: Any, counted: Callable[[str], None]) -> Any:
    """Run a pass, and call `counted` after each edit that it records."""

    def count(rule: str, times: int = 1) -> None:
        Context.count(ctx, rule, times)
        if times:
            counted(rule)

    ctx.count = count  # type: ignore[method-assign]
    try:
        return step.run(ctx, options)
    finally:
        del ctx.count
