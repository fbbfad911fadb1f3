"""Ray's fake node provider, extended to give its nodes the memory that their type declares."""

import json
import os

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        others = {name: amount for name, amount in resources.items() if name != "memory"}
        with self.lock:
            os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"memory": resources["memory"]})
            super().create_node_with_resources_and_labels(node_config, tags, count, others, labels)
