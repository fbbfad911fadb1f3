"""Making the files of a pipeline one piece of work, which is done again only as a whole."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from graphmill.engine.pipeline.parts import ENCODER
from graphmill.engine.result import Result
from graphmill.jobs.planning.samples import Samples
from graphmill.jobs.planning.task import Pipeline, Task
from graphmill.jobs.state.queue import Record
from graphmill.jobs.state.stored import digest_of


def is_judged_whole(parts: Mapping[str, Task], known: Mapping[str, Record]) -> bool:
    """Whether the files share one accuracy budget: a goal is lossy, and the encoder has samples.

    A pipeline that is served stays one when its samples expire, so that it is not built again.
    """
    encoder = parts[ENCODER]
    served = known[encoder.name].holdings.current if encoder.name in known else None
    was_judged = served and served.result and served.result.pipeline
    has_samples = encoder.samples or encoder.recipe.terms.verify.inputs
    return bool(has_samples or was_judged) and any(t.recipe.is_lossy for t in parts.values())


def join_parts(
    parts: Mapping[str, Task],
    companions: Mapping[str, str],
    known: Mapping[str, Record],
    output_stamps: Mapping[str, str],
) -> list[Task]:
    """The tasks of a pipeline's files, each of which then depends on all that the others do."""
    encoder = parts[ENCODER]
    samples = replace(encoder.samples or Samples(encoder.origin.root, {}), companions=companions)
    digest = digest_of({part: task.recipe.digest for part, task in parts.items()})
    size_bytes = sum(task.size_bytes for task in parts.values())
    stamp = digest_of([samples.stamp, *(task.samples_stamp for task in parts.values())])
    joined = {
        part: replace(task, recipe=replace(task.recipe, digest=digest))
        for part, task in {**parts, ENCODER: replace(encoder, samples=samples)}.items()
    }
    records = [known.get(task.name) or Record(name=task.name) for task in joined.values()]
    done = (r.commit.result for r in records if r.commit and r.commit.result.status == "done")
    is_outdated = judged_apart(done) or any(
        task.why_again(record, output_stamps)
        for task, record in zip(joined.values(), records, strict=True)
    )
    pipeline = Pipeline(joined, stamp, is_outdated)
    return [replace(task, size_bytes=size_bytes, pipeline=pipeline) for task in joined.values()]


def judged_apart(results: Iterable[Result | None]) -> bool:
    """Whether one of these results was judged in a pipeline that another is not part of."""
    return len({result.pipeline.id if result and result.pipeline else "" for result in results}) > 1
