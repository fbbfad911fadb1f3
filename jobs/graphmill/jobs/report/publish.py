"""Writing the report to a file or a bucket, on request or after each run."""

from graphmill.jobs.redaction import redact
from graphmill.jobs.report.fleet import Fleet, read_fleet
from graphmill.jobs.report.page import as_html_text
from graphmill.jobs.report.tables import as_csv_text, as_json_text
from graphmill.jobs.scratch import scratch_folder
from graphmill.jobs.spec.outlets import format_of
from graphmill.jobs.state.runs import Observer, Run
from graphmill.jobs.stores import normalize, open_store

_WRITERS = {"html": as_html_text, "json": as_json_text, "csv": as_csv_text}


def write_report(fleet: Fleet, location: str) -> None:
    """Replace the file in one step, in the format that its name gives."""
    folder, _, name = normalize(location).rpartition("/")
    with scratch_folder() as scratch:
        (scratch / "report").write_bytes(_WRITERS[format_of(name)](fleet).encode())
        open_store(folder or "/").put(name, scratch / "report")


class ReportWriter(Observer):
    def __init__(self, location: str, name: str, state: str) -> None:
        self._location, self._name, self._state = location, name, state
        self.error: OSError | None = None

    def ended(self, run: Run) -> None:
        if run.stopped:
            return
        try:
            write_report(read_fleet(self._state, self._name, [run.job]), self._location)
        except Exception as error:  # an observer's error would only be logged
            self.error = OSError(redact(f"the report {self._location} was not written: {error}"))
