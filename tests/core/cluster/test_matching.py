"""Which nodes suit a request. A field of a request that nothing looks at would be ignored without a word."""

import json

import pytest

from rayflow.core.cluster.matching import image_label, suits, why_impossible
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass
from rayflow.model.resources import ResourceRequest

SMALL = NodeInfo("small", {"CPU": 1})
LARGE = NodeInfo(
    "large",
    {"CPU": 8, "GPU": 2, "memory": 2**34, "tape": 1, "accelerator_type:H100": 1},
    labels={"zone": "a"},
    gpu_memory=2**35,
)
# By field: a value that only the large node satisfies.
USED_UP = {"num_cpus": 2, "num_gpus": 1, "memory": 2**30, "resources": (("tape", 1),), "gpu_memory": 2**34}
NODE_FILTERS = {"accelerator_type": "H100", "label_selector": (("zone", "a"),)}
ABOUT_PROCESSES = {"runtime_env", "isolated", "lend", "num_workers", "placement_strategy", "replicas"}


def test_each_field_of_a_request_is_used_up_or_filters_nodes_or_is_about_processes():
    assert {*USED_UP, *NODE_FILTERS, *ABOUT_PROCESSES} == set(ResourceRequest.__struct_fields__)


@pytest.mark.parametrize(("name", "value"), (USED_UP | NODE_FILTERS).items())
def test_a_node_that_lacks_what_is_asked_for_does_not_suit(name, value):
    sched_class = SchedulingClass("ray", ResourceRequest(**{name: value}))
    assert (suits(SMALL, sched_class), suits(LARGE, sched_class)) == (False, True)
    assert why_impossible(sched_class, [SMALL]).startswith("No node has")
    assert bool(sched_class.request.amounts) == (name in USED_UP)


@pytest.mark.parametrize(
    ("labels", "runs_containers", "takes"),
    [
        ({}, True, {None, "team/a:1", "team/b:1"}),
        ({}, False, {None}),
        ({"rayflow/image": "team-a-1"}, True, {"team/a:1"}),
        ({"rayflow/image": "team-a-1", "rayflow/default-image": "true"}, False, {None, "team/a:1"}),
    ],
)
def test_a_node_takes_the_images_that_it_has_or_can_run(labels, runs_containers, takes):
    def wanting(image):
        return SchedulingClass("ray", ResourceRequest(runtime_env=image and json.dumps({"image_uri": image})))

    node = NodeInfo("a", {"CPU": 1}, labels, runs_containers=runs_containers)
    assert {image for image in (None, "team/a:1", "team/b:1") if suits(node, wanting(image))} == takes


def test_long_names_of_images_give_labels_that_fit_and_differ():
    labels = {image_label(f"registry.example.com/{'team/' * 12}trainer:{tag}") for tag in (1, 2)}
    assert [len(label) for label in labels] == [63, 63]
