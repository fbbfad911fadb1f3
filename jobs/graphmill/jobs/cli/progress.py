"""Showing a run: a bar on a terminal, plain lines in a log, and a closing table in both."""

import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from graphmill.jobs.cli.summary import print_summary
from graphmill.jobs.state.runs import ModelResult, Observer, Run
from graphmill.jobs.wording import (
    PROGRESS_EVERY_S,
    count_text,
    evidence_lines,
    outcome_text,
    printable,
    say,
    warnings_of,
)

_LOG_EVERY_S = 60.0


class Display(Observer):
    def __init__(self, is_verbose: bool = False) -> None:
        self._is_verbose = is_verbose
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
        self._task = self._bar.add_task("starting")
        self._total = self._count = 0
        self._logged_at = time.monotonic()

    def planned(self, models: int, to_do: int) -> None:
        self._total = models
        self.noted(f"{count_text(models)}, {to_do} to optimize")
        self._bar.update(self._task, total=models)
        if to_do and self._console.is_terminal:
            self._bar.start()

    def queue_changed(self, waiting: int, running: int, oldest_wait_s: float) -> None:
        text = f"{running} running, {waiting} waiting"
        self._bar.update(self._task, description=text)
        quiet_s = time.monotonic() - self._logged_at
        if waiting + running and not self._console.is_terminal and quiet_s > _LOG_EVERY_S:
            self.noted(text)

    def progressed(self, name: str, text: str) -> None:
        if time.monotonic() - self._logged_at > PROGRESS_EVERY_S:
            self.noted(f"{name}: {text}")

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
        if self._is_verbose or not self._console.is_terminal:
            self.noted(f"[{self._count}/{self._total}] {result.name}: {outcome_text(result)}")
        for line in evidence_lines(result) if self._is_verbose else ():
            self.noted(line)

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
        print_summary(run, [model for model in run.models if model.status == "done"], err=True)
