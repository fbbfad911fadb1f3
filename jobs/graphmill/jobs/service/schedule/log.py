"""The scheduler's log: a line for each thing done, and none for a model that has not changed."""

import time
from collections import Counter

from graphmill.jobs.redaction import redact
from graphmill.jobs.state.observer import Observer
from graphmill.jobs.state.runs import ModelResult, Run
from graphmill.jobs.wording import outcome_text, say, warnings_of


def time_text(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))


class Log(Observer):
    def __init__(self, name: str) -> None:
        self._name = name

    def noted(self, message: str) -> None:
        say(redact(f"{time_text(time.time())} {self._name}: {message}"))

    def planned(self, models: int, to_do: int) -> None:
        self.noted(f"{models} model(s), {to_do} to optimize")

    def retried(self, name: str, cause: str, error: str) -> None:
        self.noted(f"{name}: trying again ({cause}): {error}")

    def finished(self, result: ModelResult) -> None:
        if result.attempts:
            for line in (*warnings_of(result), outcome_text(result)):
                self.noted(f"{result.name}: {line}")

    def ended(self, run: Run) -> None:
        counts = sorted(Counter(model.status for model in run.models).items())
        summary = ", ".join(f"{count} {status}" for status, count in counts)
        self.noted(f"{'stopped' if run.stopped else 'finished'}: {summary}")
