"""Which nodes suit a request. A field of a request that nothing looks at would be ignored without a word."""

import json

import pytest

from rayflow.core.cluster.capacity import Capacity
from rayflow.core.cluster.matching import image_label, selects, suits, why_impossible
from rayflow.executors.ray.node_kinds import NodeKinds
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass
from rayflow.model.resources import ResourceRequest

GIB = 2**30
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


def cards(memory=None, kind=None, label=None):
    labels = {"ray.io/accelerator-type": kind, "rayflow/gpu-memory": label}
    return NodeInfo("n", {"GPU": 2}, {key: value for key, value in labels.items() if value}, gpu_memory=memory)


@pytest.mark.parametrize(
    ("node", "num_gpus", "share", "room"),
    [
        (cards(memory=80 * GIB), 0, 0.25, 8),
        (cards(memory=80 * GIB), 0.5, 0.5, 4),
        (cards(memory=80 * GIB), 2, 2, 1),
        (cards(memory=80 * GIB, kind="A100"), 0, 0.25, 8),
        (cards(kind="A100"), 0, 0.5082, 2),
        (cards(kind="A100", label="60GiB"), 0.1, 0.3334, 4),
        (cards(memory=40 * GIB, label="80GiB"), 0, 0.5, 4),
        (cards(memory=80 * GIB, label="20GiB"), 0, 1, 2),
    ],
)
def test_gpu_memory_is_a_share_of_what_the_card_surely_has(node, num_gpus, share, room):
    request, capacity = ResourceRequest(num_gpus=num_gpus, gpu_memory=20 * GIB), Capacity(node)
    assert (capacity.gpus_for(request), capacity.fits(request, 99)) == (share, room)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        (cards(memory=16 * GIB), "No node has a GPU with 20 GiB of memory. The largest has 16 GiB."),
        (cards(kind="Mine"), "The memory of the GPUs on n is not known. Give such a node a label like"),
        (cards(label="lots"), "The label rayflow/gpu-memory=lots is not a size such as 24GiB."),
        (SMALL, "No node has a GPU."),
    ],
)
def test_a_request_for_gpu_memory_says_why_no_card_suits_it(node, reason):
    assert reason in why_impossible(SchedulingClass("ray", ResourceRequest(gpu_memory=20 * GIB)), [node, SMALL])


def test_the_autoscaler_is_asked_for_the_share_of_cards_that_are_large_enough_in_order_of_preference():
    kinds = NodeKinds()

    def asked(**request):
        found = kinds.suited_to(SchedulingClass("ray", ResourceRequest(gpu_memory=20 * GIB, **request)))
        return [(dict(kind.selector), dict(kind.bundle)["GPU"]) for kind in found if len(kind.bundle) == 1]

    assert asked()[-1][0] == {}
    kinds.cards.learn([cards(16 * GIB, "T4"), cards(80 * GIB, "A100"), cards(label="48GiB")])
    kind = "ray.io/accelerator-type"
    assert asked(accelerator_type=("T4", "L4", "A100")) == [({kind: "L4"}, 1), ({kind: "A100"}, 0.25)]
    large, labelled, (unseen, _) = asked()
    assert (large, labelled) == (({kind: "A100"}, 0.25), ({"rayflow/gpu-memory": "48GiB"}, 0.5))
    assert [selects(unseen[kind], name) for name in ("H100", "V100", "T4")] == [True, False, False]


def test_long_names_of_images_give_labels_that_fit_and_differ():
    labels = {image_label(f"registry.example.com/{'team/' * 12}trainer:{tag}") for tag in (1, 2)}
    assert [len(label) for label in labels] == [63, 63]
