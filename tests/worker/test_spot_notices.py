import pytest

from rayflow.model.errors import RayflowError
from rayflow.settings import Spot
from rayflow.worker.agent.spot_notices import SpotNotices
from tests.metadata_service import MetadataService


def notices_from(service, clouds="aws,gcp,azure"):
    return SpotNotices(Spot(clouds, service.url))


@pytest.mark.parametrize(
    ("cloud", "word", "text"),
    [
        ("aws", "terminate", "AWS will terminate it"),
        ("aws", "stop", "AWS will stop it"),
        ("gcp", "preempted", "GCP has preempted it"),
        ("gcp", "TERMINATE_ON_HOST_MAINTENANCE", "GCP will stop it for maintenance"),
        ("azure", "Preempt", "Azure has scheduled the event Preempt for it"),
    ],
)
def test_each_clouds_notice_is_read_with_no_proxy(cloud, word, text, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:9")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    with MetadataService(cloud) as service:
        notices = notices_from(service)
        assert notices.read() is None
        service.notice, service.requests = word, []
        notice = notices.read()
    assert notice.text == text
    assert cloud == "gcp" or notice.deadline == service.ends_at.timestamp()
    assert len(service.requests) <= 2, "the other clouds are asked no more"


@pytest.mark.parametrize(
    ("cloud", "word", "machines"),
    [("azure", "Preempt", ["workers_4"]), ("azure", "Freeze", None), ("gcp", "MIGRATE_ON_HOST_MAINTENANCE", None)],
)
def test_what_leaves_the_machine_running_is_no_notice(cloud, word, machines):
    with MetadataService(cloud) as service:
        service.notice, service.machines = word, machines or service.machines
        assert notices_from(service).read() is None


def test_the_wrong_cloud_is_named_as_the_problem():
    with MetadataService("gcp") as service, pytest.raises(RayflowError, match=r"aws: the status 403; azure: the"):
        notices_from(service, "aws,azure").read()
