import textwrap

import pytest

from tests.deployment import Deployment
from tests.worker.libraries import LIBRARIES


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """A folder of installed packages. Each notes in `LOADED_IN` which process imported it."""
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    folder.mkdir()
    for name, source in LIBRARIES.items():
        head = "import os, time\ntime.sleep(0.05)\nLOADED_IN = str(os.getpid())\n"
        (folder / f"{name}.py").write_text(head + textwrap.dedent(source))
    return folder


@pytest.fixture(scope="module")
def rayflow(packages, tmp_path_factory):
    # Each test makes a template, and none must find the node full of those of the last half minute.
    settings = {"core__executor": "LocalExecutor", "core__max_templates": 100, "ray__num_cpus": 1}
    deployment = Deployment(tmp_path_factory.mktemp("templates"), **settings)
    deployment.environ |= {"PYTHONPATH": str(packages), "PYTHONDONTWRITEBYTECODE": "1"}
    with deployment:
        deployment.call("POST", "/variables", {"key": "library_stage", "value": "same"})
        yield deployment
    assert not deployment.processes()
