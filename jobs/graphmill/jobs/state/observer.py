"""How progress bars, logs and metrics follow a run."""

import logging
from collections.abc import Callable, Iterable

from graphmill.jobs.state.runs import ModelResult, Run


class Observer:
    """Override what you need. Calls come from the thread that runs the job, and should be quick."""

    def planned(self, models: int, to_do: int) -> None:
        """The sources hold this many models, and so many of them need work."""

    def queue_changed(self, waiting: int, running: int, oldest_wait_s: float) -> None:
        """Called about once a second while there is work, and with zeros at the end."""

    def started(self, name: str) -> None:
        """An attempt has been handed to the executor."""

    def progressed(self, name: str, text: str) -> None:
        """What is being done to a model that takes long. Called about twice a minute for each."""

    def retried(self, name: str, cause: str, error: str) -> None:
        """An attempt came to nothing, and there will be another."""

    def finished(self, result: ModelResult) -> None:
        """Called once for each model. A cache hit has the status `cached`."""

    def noted(self, message: str) -> None:
        """Something that an operator would want in the log."""

    def ended(self, run: Run) -> None:
        """The run is over. Not called if it raises."""


Notify = Callable[[Callable[[Observer], None]], None]


def notifier(observers: Iterable[Observer]) -> Notify:
    """A function that tells each observer. One that raises is logged, and never fails the run."""
    listed = tuple(observers)

    def notify(tell: Callable[[Observer], None]) -> None:
        for observer in listed:
            try:
                tell(observer)
            except Exception as error:
                logging.getLogger(__name__).warning("%s: %r", type(observer).__name__, error)

    return notify
