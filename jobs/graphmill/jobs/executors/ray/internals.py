"""The only module that uses Ray's private names. Tests fail when one of them moves."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

HEAD_RESOURCE = "node:__internal_head__"


@contextmanager
def loopback_and_new_token() -> Iterator[None]:
    """Have Ray keep to loopback, and read its token from the environment again.

    Ray reads both settings only once, and this process may have used another Ray before.
    """
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        AuthenticationTokenLoader.instance().reset_cache()


def autoscaler_state() -> Literal["none", "idle", "launching"]:
    """Read what `ray status` shows. This has to run on a node, since Ray Client cannot ask it.

    Ray does not publish an autoscaler's node types, so whether it is launching is all we can know.
    """
    import ray
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.autoscaler.v2.sdk import get_cluster_status
    from ray.experimental.internal_kv import _internal_kv_get

    if version_1 := _internal_kv_get(DEBUG_AUTOSCALING_STATUS):
        report = json.loads(version_1).get("autoscaler_report")
        if not report or report["pending_nodes"] or any(report["pending_launches"].values()):
            return "launching"  # or still starting itself
        # On a cluster that was started by hand, each node's type is `node_` and its id.
        is_managed = any(not name.startswith("node_") for name in report["active_nodes"])
    else:
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        if status.pending_nodes or status.pending_launches:
            return "launching"
        is_managed = any(node.instance_id for node in (*status.active_nodes, *status.idle_nodes))
    return "idle" if is_managed else "none"
