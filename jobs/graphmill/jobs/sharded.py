"""Running a sharded model from Python: the layout plugin's ranks, on Ray's workers."""

from functools import partial

from graphmill.jobs.executors.ray.workers import start_workers
from graphmill.plugins.layout import ShardedModel, serve_sharded

__all__ = ["ShardedModel", "open_sharded"]

open_sharded = partial(serve_sharded, start_workers)
