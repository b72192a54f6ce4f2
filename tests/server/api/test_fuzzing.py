import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.extras import needs
from tests.server.history import add_try
from tests.server.site import Site

# Most paths name things that exist, so that the requests get past the first lookup.
CONFIG = """
[parameters]
"path.dag_id" = "fuzzed"
"path.dag_run_id" = "one"
"path.task_id" = "only"
"""


@pytest.mark.slow
@needs("schemathesis")
def test_schemathesis_finds_no_server_error(tmp_path, postgres):
    with Site(tmp_path, postgres.new_database()) as site:
        site.add_dag("fuzzed")
        add_try(site, site.trigger("fuzzed", dag_run_id="one"), "only", "running")
        (tmp_path / "schemathesis.toml").write_text(CONFIG)
        options = "--checks not_a_server_error --phases fuzzing --seed 1 --generation-database none --no-shrink"
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{site.url}/openapi.json", *options.split()]
        command += [
            "--max-examples",
            os.environ.get("FUZZ_EXAMPLES", "3"),
            "--warnings",
            "off",
            "--suppress-health-check",
            "all",
        ]
        # Two of these never end, and the others would cut the run short or only hash passwords.
        command += ["--exclude-path-regex", "/(wait|changes|logout|token)$|/tokens/"]
        command += ["-H", f"Authorization: {site.http.headers['Authorization']}"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"})
        assert done.returncode == 0, done.stdout[-6000:] + site.output("api-server")[-2000:]
