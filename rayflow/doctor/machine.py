"""The checks that a machine makes of what its tasks will need."""

from rayflow.client.execution_api import ExecutionApi
from rayflow.doctor.findings import Finding
from rayflow.model.errors import RayflowError, UnauthorizedError
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.settings import adopt_environment, settings
from rayflow.storage.files import Storage
from rayflow.worker.agent.spot_notices import SpotNotices
from rayflow.worker.reachability import storage_problem

API_ADVICE = "Start it, and set [api] host and [core] execution_api_server_url so that every machine reaches it."
API_SECONDS = 2


def check_node(name: str, config: NodeConfig, has_storage: bool) -> list[Finding]:
    adopt_environment(config.environment)
    found = [api_finding(f"{name}: API server", config)]
    if has_storage:
        found.append(_storage_finding(f"{name}: storage", config))
    if settings().spot.clouds:
        found.append(_spot_finding(f"{name}: spot notices"))
    return found


def api_finding(subject: str, config: NodeConfig) -> Finding:
    """Make a call as a task does, but with no token. To be refused for that, it has come all the way."""
    try:
        ExecutionApi(config.api_url, API_SECONDS).get_variable("any")
    except UnauthorizedError:
        return Finding("ok", subject, f"It answers at {config.api_url}.")
    except RayflowError as error:
        return Finding("problem", subject, f"{str(error).rstrip('.')}. {API_ADVICE}")
    return Finding("problem", subject, f"{config.api_url} asks for no token, so it is not Rayflow. {API_ADVICE}")


def _storage_finding(subject: str, config: NodeConfig) -> Finding:
    if problem := storage_problem(config):
        return Finding("problem", subject, f"I{problem[1:]}.")
    try:
        Storage(config.storage_url).check()
    except RayflowError as error:
        return Finding("problem", subject, f"{error}. Give this node the right to write there.")
    return Finding("ok", subject, "It is the scheduler's, and can be written.")


def _spot_finding(subject: str) -> Finding:
    try:
        notice = SpotNotices(settings().spot).read()
    except RayflowError as error:
        advice = "Set [spot] notices to this machine's cloud. On AWS, a pod needs a metadata hop limit of 2."
        return Finding("note", subject, f"{error}. {advice}")
    return Finding("note", subject, f"{notice.text}.") if notice else Finding("ok", subject, "They can be read.")
