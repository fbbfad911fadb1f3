"""Choose between Ray and the local executor, and open the one chosen."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from graphmill.jobs.executors.base import Executor
from graphmill.jobs.executors.local import LocalExecutor
from graphmill.jobs.executors.ray.session import CONNECT_S, has_cluster, ray_session
from graphmill.jobs.planning.recipes import Recipes
from graphmill.jobs.planning.task import Task
from graphmill.jobs.spec.job import Job

# Starting Ray takes about as much CPU time as optimizing this much. The number of models does
# not count, because Ray adds about as much to each as a tiny model costs.
_WORTH_RAY_BYTES = 256 << 20


def uses_ray(job: Job, tasks: Sequence[Task]) -> bool:
    if job.executor != "auto":
        return job.executor == "ray"
    return (
        has_cluster(job.address)
        or any(task.recipe.terms.resources or task.recipe.terms.labels for task in tasks)
        or sum(task.size_bytes for task in tasks) > _WORTH_RAY_BYTES
    )


@contextmanager
def open_executor(
    job: Job,
    tasks: Sequence[Task],
    recipes: Recipes,
    note: Callable[[str], None],
    stop: threading.Event,
) -> Iterator[Executor]:
    """Open the executor for a run that begins with `tasks`.

    Raises InterruptedError if `stop` is set while a cluster is awaited.
    """
    cpus = job.workers and job.workers * max(task.recipe.terms.threads for task in tasks)
    if not uses_ray(job, tasks):
        with closing(LocalExecutor(recipes.plugin_files, cpus)) as executor:
            yield executor
        return
    with ray_session(job.address, cpus, wait_s=min(job.max_wait, CONNECT_S), note=note, stop=stop):
        from graphmill.jobs.executors.ray.executor import RayExecutor  # imports Ray

        on_ray = RayExecutor(recipes.plugin_files)
        on_ray.check_nodes(recipes, note, stop)
        yield on_ray
