"""Reading a cloud's notice that it is about to take this machine back."""

import logging
import time
from collections.abc import Callable
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import httpx

from rayflow.model.errors import RayflowError
from rayflow.settings import Spot

log = logging.getLogger(__name__)

# The shortest notice is 30 s, and Azure asks to be polled this often.
POLL_SECONDS = 1
# Where no cloud answers, as on a machine of one's own in a mixed cluster.
UNANSWERED_POLL_SECONDS = 30
REQUEST_SECONDS = 2
GCP_PREEMPTION_SECONDS, GCP_MAINTENANCE_SECONDS = 30, 3600
# A Freeze only pauses the machine.
AZURE_ENDINGS = ("Preempt", "Terminate", "Reboot", "Redeploy")


class Notice(NamedTuple):
    text: str
    # When the machine will be gone, in seconds since the epoch.
    deadline: float


def _from_aws(http: httpx.Client) -> Notice | None:
    token = http.put("/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"}).raise_for_status()
    reply = http.get("/latest/meta-data/spot/instance-action", headers={"X-aws-ec2-metadata-token": token.text})
    if reply.status_code == httpx.codes.NOT_FOUND:
        return None
    notice = reply.raise_for_status().json()
    return Notice(f"AWS will {notice['action']} it", datetime.fromisoformat(notice["time"]).timestamp())


def _from_gcp(http: httpx.Client) -> Notice | None:
    def value(name: str) -> str:
        reply = http.get(f"/computeMetadata/v1/instance/{name}", headers={"Metadata-Flavor": "Google"})
        return reply.raise_for_status().text.strip()

    if value("preempted") == "TRUE":
        return Notice("GCP has preempted it", time.time() + GCP_PREEMPTION_SECONDS)
    # A machine with GPUs cannot be migrated while it runs.
    if value("maintenance-event") == "TERMINATE_ON_HOST_MAINTENANCE":
        return Notice("GCP will stop it for maintenance", time.time() + GCP_MAINTENANCE_SECONDS)
    return None


def _from_azure(http: httpx.Client) -> Notice | None:
    def get(path: str, **query: str) -> httpx.Response:
        query["api-version"] = "2020-07-01" if path == "scheduledevents" else "2021-02-01"
        return http.get(f"/metadata/{path}", params=query, headers={"Metadata": "true"}).raise_for_status()

    for event in get("scheduledevents").json()["Events"]:
        # Every machine of a scale set is shown the events of them all.
        kind, machines = event["EventType"], event["Resources"]
        if kind in AZURE_ENDINGS and get("instance/compute/name", format="text").text in machines:
            deadline = parsedate_to_datetime(event["NotBefore"]).timestamp() if event["NotBefore"] else time.time()
            return Notice(f"Azure has scheduled the event {kind} for it", deadline)
    return None


def _in_a_line(error: Exception) -> str:
    return f"the status {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else repr(error)


READERS = {"aws": _from_aws, "gcp": _from_gcp, "azure": _from_azure}


class SpotNotices:
    def __init__(self, spot: Spot) -> None:
        # A proxy would answer for its own machine.
        self._http = httpx.Client(base_url=spot.metadata_url, timeout=REQUEST_SECONDS, trust_env=False)
        self._clouds = spot.clouds
        self._has_answered = False

    def read(self) -> Notice | None:
        """Ask each cloud in turn, and from then on only the one that has answered."""
        problems = []
        for cloud in self._clouds:
            try:
                notice = READERS[cloud](self._http)
            except (httpx.HTTPError, ValueError, KeyError) as error:
                problems.append(f"{cloud}: {_in_a_line(error)}")
            else:
                self._clouds, self._has_answered = [cloud], True
                return notice
        raise RayflowError(f"Spot notices cannot be read at {self._http.base_url} ({'; '.join(problems)})")

    def watch(self, on_notice: Callable[[str, float], None]) -> None:
        """Look once, and wait until the next look is due."""
        try:
            if notice := self.read():
                on_notice(*notice)
        except RayflowError as error:
            log.warning("%s", error)
        time.sleep(POLL_SECONDS if self._has_answered else UNANSWERED_POLL_SECONDS)
