"""Ray's provider whose nodes are local processes, with one node type that is always sold out."""

import time

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE


class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        if tags[TAG_RAY_USER_NODE_TYPE] == "sold-out":
            raise NodeLaunchException("InsufficientInstanceCapacity", "None is left in this zone.", None)
        time.sleep(node_config.get("seconds_to_start", 0))
        super().create_node_with_resources_and_labels(node_config, tags, count, resources, labels)
