"""Each file in deploy/ against its schema. Their start commands are run by tests/chaos and by pods.py."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
import yaml

from rayflow.core.cluster.matching import IMAGE_LABEL, image_label
from tests.extras import needs

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_the_launcher_file_meets_rays_schema():
    schema = json.loads((Path(find_spec("ray").origin).parent / "autoscaler/ray-schema.json").read_text())
    config = yaml.safe_load((DEPLOY / "ray-cluster.yaml").read_text())
    jsonschema.validate(config, schema)
    assert config["available_node_types"][config["head_node_type"]]["resources"]["CPU"] == 0


def test_every_machine_of_the_launcher_has_an_image_and_a_role_that_the_template_makes():
    node_types = yaml.safe_load((DEPLOY / "ray-cluster.yaml").read_text())["available_node_types"]
    resources = yaml.safe_load((DEPLOY / "aws-roles.yaml").read_text())["Resources"].values()
    profiles = {one["Properties"].get("InstanceProfileName") for one in resources} - {None}
    assert {one["node_config"]["IamInstanceProfile"]["Name"] for one in node_types.values()} == profiles
    assert all("ubuntu-24.04" in one["node_config"]["ImageId"] for one in node_types.values())


@needs("check_jsonschema")
def test_the_compose_file_meets_the_compose_specification():
    command = [
        sys.executable,
        "-m",
        "check_jsonschema",
        "--builtin-schema",
        "vendor.compose-spec",
        DEPLOY / "compose.yaml",
    ]
    assert subprocess.call(command) == 0


@needs("kubernetes_validate")
def test_the_pods_and_the_service_meet_the_schema_of_kubernetes():
    import kubernetes_validate

    cluster, service = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": group["template"]["spec"]}
        for group in groups
    ]
    for resource in (*pods, service):
        assert kubernetes_validate.validate(resource, "1.32", strict=True)


def test_each_worker_group_is_labelled_with_its_image():
    cluster, _ = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    for group in cluster["spec"]["workerGroupSpecs"]:
        assert group["labels"][IMAGE_LABEL] == image_label(group["template"]["spec"]["containers"][0]["image"])


def test_the_image_has_the_ray_that_kuberay_is_told_of_and_an_ssh_client():
    cluster, _ = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert f"ARG RAY_VERSION={cluster['spec']['rayVersion']}\n" in dockerfile
    assert " openssh-client " in dockerfile


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD names no ray.io_rayclusters.yaml of KubeRay")
def test_the_ray_cluster_meets_kuberays_definition():
    def refuse_unknown_fields(schema):
        if isinstance(schema, dict):
            if "properties" in schema and schema.get("type") == "object":
                schema.setdefault("additionalProperties", False)
            for part in schema.values():
                refuse_unknown_fields(part)

    versions = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    [schema] = (one["schema"]["openAPIV3Schema"] for one in versions if one["name"] == "v1")
    refuse_unknown_fields(schema)
    jsonschema.validate(next(yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())), schema)
