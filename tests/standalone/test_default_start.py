import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.deployment import UNSHARE

pytestmark = pytest.mark.slow

LOOPBACK = re.compile(r"(::ffff:)?127\.\d+\.\d+\.\d+|::1")
IN_NAMESPACE = [*UNSHARE, "--net"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """One start with no settings but a port and a password: Ray, its dashboard, SQLite and the examples."""
    if not all(map(shutil.which, ("strace", "ip", "unshare"))) or subprocess.call([*IN_NAMESPACE, "true"]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs strace, ip and a network namespace")
    folder = tmp_path_factory.mktemp("default")
    # Nothing from outside may do Rayflow's work for it.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(folder)}
    command = [*IN_NAMESPACE, sys.executable, "-m", "tests.standalone.default_start", folder]
    found = json.loads(subprocess.check_output(command, env=environ).splitlines()[-1])
    return found | {"folder": folder}


def test_the_example_runs_by_itself_on_ray(seen):
    assert (seen["example"], seen["executors"]) == ("success", ["RayExecutor"])


def test_the_basic_cases_pass_on_sqlite(seen):
    assert "sqlite" in seen["output"]
    assert list(seen["basics"].values()) == [[]] * 6


def test_it_listens_and_connects_on_loopback_only(seen):
    trace = (seen["folder"] / "trace").read_text()
    contacted = re.findall(r'(?:connect|sendto)\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', trace)
    assert len(contacted) > 20 and seen["listening"]
    assert {address for address in (*contacted, *seen["listening"]) if not LOOPBACK.fullmatch(address)} == set()


def test_a_request_without_a_token_is_refused_by_the_api_and_by_ray(seen):
    assert seen["without_token"] == [401, 401]


def test_ctrl_c_leaves_no_process_and_nothing_outside_the_home(seen):
    assert seen["left"] == []
    assert sorted(path.name for path in seen["folder"].iterdir()) == ["home", "standalone.log", "trace"]
