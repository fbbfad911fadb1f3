"""Showing a run: a bar on a terminal, plain lines in a log, and a closing table in both."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from graphmill.jobs.state.runs import ModelResult, Run
from graphmill.jobs.tasks.observer import Observer
from graphmill.jobs.wording import outcome_text, printable, say, size_text, warnings_of

_MOST_ROWS = 30
_LOG_EVERY_S = 60.0


class Display(Observer):
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting Ray")
        self._total = self._count = 0
        self._logged_at = time.monotonic()

    def planned(self, models: int, to_do: int) -> None:
        self._total = models
        self.noted(f"{models} model(s), {to_do} to optimize")
        self._bar.update(self._task, total=models)
        if to_do and self._console.is_terminal:
            self._bar.start()

    def queue_changed(self, waiting: int, running: int, oldest_wait_s: float) -> None:
        text = f"{running} running, {waiting} waiting"
        self._bar.update(self._task, description=text)
        quiet_s = time.monotonic() - self._logged_at
        if waiting + running and not self._console.is_terminal and quiet_s > _LOG_EVERY_S:
            self.noted(text)

    def retried(self, name: str, cause: str, error: str) -> None:
        self.noted(f"{name}: trying again ({cause}): {error}")

    def finished(self, result: ModelResult) -> None:
        self._count += 1
        if self._console.is_terminal:
            self._bar.advance(self._task)
        if not result.attempts:
            return
        for warning in warnings_of(result):
            self.noted(f"{result.name}: {warning}")
        if not self._console.is_terminal:
            self.noted(f"[{self._count}/{self._total}] {result.name}: {outcome_text(result)}")

    def noted(self, message: str) -> None:
        self._logged_at = time.monotonic()
        if self._bar.live.is_started:
            self._console.print(Text(printable(message)), soft_wrap=True)
        else:
            say(message)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def ended(self, run: Run) -> None:
        self.close()
        done = [model for model in run.models if model.status == "done"]
        done.sort(key=lambda model: -(model.bytes_before or 0))
        if done:
            print_table(
                ("model", "nodes", "size", "verification", "time"),
                map(_row, sorted(done[:_MOST_ROWS], key=lambda model: model.name)),
                err=True,
            )
        if len(done) > _MOST_ROWS:
            say(f"... and {len(done) - _MOST_ROWS} smaller models")
        for model in sorted(run.failures(), key=lambda model: not model.known):
            say(f"{'known' if model.known else 'NEW'}: {model.name} {outcome_text(model)}")
        for name in run.orphans:
            action = "removed" if run.pruned else "--prune removes it"
            say(f"{name}: its source is gone or no longer included; {action}")
        say(_summary(run))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], err: bool = False) -> None:
    table = Table(*(Column(h, overflow="fold") for h in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(stderr=err)
    (console if console.is_terminal else Console(stderr=err, width=1000)).print(table)


def _row(model: ModelResult) -> tuple[str, ...]:
    return (
        model.name,
        f"{model.nodes_before} -> {model.nodes_after}",
        f"{size_text(model.bytes_before or 0)} -> {size_text(model.bytes_after or 0)}",
        model.verification,
        f"{model.seconds:.1f} s",
    )


def _summary(run: Run) -> str:
    counts = Counter(model.status for model in run.models)
    parts = [f"{count} {status}" for status, count in sorted(counts.items())]
    published = [model for model in run.models if model.status in ("done", "cached")]
    verified = sum(model.verification == "verified" for model in published)
    ending = "Stopped" if run.stopped else "Finished"
    return (
        f"{ending} in {run.finished_at - run.started_at:.1f} s: {', '.join(parts)}; "
        f"{verified} of {len(published)} verified; output in {run.output}"
    )
