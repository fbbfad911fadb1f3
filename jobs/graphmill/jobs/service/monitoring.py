"""The observers that a job's `metrics` and `report` keys ask for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from graphmill.jobs.platforms import refuse_package_cache
from graphmill.jobs.spec.job import Job, identities_of
from graphmill.jobs.spec.outlets import Outlets
from graphmill.jobs.state.queue import state_location
from graphmill.jobs.state.runs import Observer
from graphmill.jobs.stores import normalize


def fleet_name(job: Job) -> str:
    return job.name or normalize(job.output).rpartition("/")[2] or "default"


@contextmanager
def monitoring(job: Job) -> Iterator[list[Observer]]:
    """Run the job inside this block, with the observers that it yields.

    A report that could not be written raises OSError at the end.
    """
    observers: list[Observer] = []
    state = state_location(job.output, job.state)
    for location in filter(None, (job.metrics.file, job.report)):
        refuse_package_cache(normalize(location))
    with ExitStack() as stack:
        if job.metrics != Outlets():
            from graphmill.jobs.metrics.export import exporting

            recording = exporting(job.metrics, fleet_name(job), state, identities_of(job))
            observers.append(stack.enter_context(recording))
        if job.report:
            from graphmill.jobs.report.publish import ReportWriter

            observers.append(writer := ReportWriter(job.report, fleet_name(job), state))
        yield observers
        if job.report and writer.error:
            raise writer.error
