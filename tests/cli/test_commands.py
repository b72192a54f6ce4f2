import json

import pytest

from tests.cli.running import as_json
from tests.deployment import free_port


@pytest.fixture(scope="module", autouse=True)
def dags(site):
    site.write("broken.py", "import rayflow  # dag\n1 / 0")
    site.add_dag("report", "schedule='@daily', params={'rows': Param(1, type='integer')}")
    site.error_in("broken.py")


def test_dags_are_listed_for_people_and_for_scripts(rayflow):
    table = rayflow("dags", "list")
    assert [line.split()[:2] for line in table.stdout.splitlines()] == [
        ["dag_id", "relative_fileloc"],
        ["report", "report.py"],
    ]
    assert "list-import-errors" in table.stderr
    assert [dag["timetable_summary"] for dag in as_json(rayflow("dags", "list", "-o", "json"))] == ["0 0 * * *"]


def test_import_errors_are_shown_and_fail_the_command(rayflow):
    result = rayflow("dags", "list-import-errors")
    assert (result.exit_code, 'broken.py", line 2' in result.stdout) == (1, True)


def test_trigger_queues_a_run_and_says_if_its_dag_is_paused(rayflow, site):
    day = f"2024-01-0{len(site.runs('report')) + 1}"
    assert as_json(rayflow("dags", "pause", "report", "-o", "json"))[0]["is_paused"]
    result = rayflow("dags", "trigger", "-e", day, "--conf", '{"rows": 5}', "report", "-o", "json")
    (run,) = as_json(result)
    assert (run["state"], run["conf"], run["logical_date"]) == ("queued", {"rows": 5}, f"{day}T00:00:00Z")
    assert "dags unpause report" in result.stderr
    assert rayflow("dags", "unpause", "report").exit_code == 0
    assert site.dag("report")["is_paused"] is False
    assert as_json(rayflow("dags", "list-runs", "report", "--limit", "1", "-o", "json")) == [run]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["dags", "trigger", "nope"], 1, "no DAG 'nope'"),
        (["dags", "trigger", "../../x"], 1, "/dags/../../x"),
        (["dags", "trigger", "report", "--conf", "{rows: 5}"], 1, "--conf must be a JSON object"),
        (["dags", "trigger", "report", "--conf", '{"rows": "many"}'], 1, "param 'rows'"),
        (["dags", "trigger", "report", "-e", "01/02/2024"], 1, "is not a date"),
        (["dags", "trigger"], 2, "DAG_ID"),
        (["variables", "get", "nope"], 1, "no variable 'nope'"),
        (["variables", "get", "caf\udce9"], 1, "UTF-8"),
        (["variables", "set", "key", "caf\udce9"], 1, "UTF-8"),
        (["connections", "add", "db", "--conn-uri", "postgres://u:hunter22@h:port"], 1, "valid URI"),
    ],
)
def test_bad_command_names_its_cause(rayflow, arguments, status, cause):
    result = rayflow(*arguments)
    assert (result.exit_code, result.stdout, cause in result.stderr) == (status, "", True), result.stderr
    assert "hunter22" not in result.stderr


def test_variables_are_kept_and_their_text_cannot_drive_the_terminal(rayflow):
    for value in ("first", "销售\n\x1b[31m"):
        assert rayflow("variables", "set", "a/b", value).exit_code == 0
    assert as_json(rayflow("variables", "get", "a/b", "-o", "json")) == value
    table = rayflow("variables", "list").stdout_bytes
    assert (len(table.splitlines()), b"\x1b" in table) == (2, False)
    assert rayflow("variables", "delete", "a/b").exit_code == 0
    assert rayflow("variables", "get", "a/b", "--default", "gone").stdout == "gone\n"


def test_connection_is_read_from_a_uri_and_shown_masked(rayflow):
    added = rayflow("connections", "add", "dw", "--conn-uri", "postgresql://me:hunter22@db:5432/sales?token=hunter22")
    (shown,) = as_json(rayflow("connections", "get", "dw", "-o", "json"))
    assert [shown[name] for name in ("conn_type", "login", "host", "port", "schema")] == [
        "postgres",
        "me",
        "db",
        5432,
        "sales",
    ]
    assert "hunter22" not in added.output + json.dumps(shown)
    assert [rayflow("connections", "delete", "dw").exit_code for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("rayflow", ["url"], indirect=True)
def test_wrong_password_or_address_is_named(rayflow):
    assert "Wrong user name or password" in rayflow("dags", "list", RAYFLOW_PASSWORD="wrong").stderr
    down = rayflow("dags", "list", "--url", f"http://127.0.0.1:{free_port()}", RAYFLOW_TOKEN="x")
    assert (down.exit_code, "Cannot reach" in down.stderr) == (1, True)


def test_a_team_keeps_what_is_not_set_again_and_outlasts_no_member(rayflow):
    def set_team(*options):
        (team,) = as_json(rayflow("teams", "set", "vision", *options, "-o", "json"))
        return team

    set_team("--gpus", "4", "--max-gpus", "8")
    set_team("--gpus", "2", "--weight", "3", "--accelerator-type", "H100")
    team = set_team("--weight", "2")
    assert (team["gpus"], team["max_gpus"], team["weight"]) == (4, 8, 2)
    assert team["by_type"] == [{"accelerator_type": "H100", "gpus": 2, "max_gpus": None, "weight": 3}]
    refusals = {
        "--max-gpus 3": "is below its share of 4",
        "--max-gpus 5": "below the sum of its shares, 6",
        "--weight 0": "above 0",
        "--gpus -1": "must be from 0 to",
        "--max-gpus 1e305": "must be from 0 to",
        "--gpus nan": "not a finite number",
    }
    for options, words in refusals.items():
        assert words in rayflow("teams", "set", "vision", *options.split()).output
    assert "A team's name" in rayflow("teams", "set", "a b").output
    create = ("users", "create", "vi", "-p", "a password", "--team")
    assert "There is no team 'visoin'" in rayflow(*create, "visoin").output
    rayflow(*create, "vision")
    listed = rayflow("teams", "list").output
    assert "H100: 2 (weight 3)" in listed
    assert "No scheduler is answering" in listed
    assert "no team 'visoin'" in rayflow("variables", "export", "-", "--team", "visoin", RAYFLOW_URL="").output
    rayflow("teams", "delete", "vision", "--accelerator-type", "H100")
    team = set_team("--no-max-gpus")
    assert (team["max_gpus"], team["by_type"], team["members"]) == (None, [], ["vi"])
    assert "still has users (vi)" in rayflow("teams", "delete", "vision").output
    rayflow("users", "edit", "-u", "vi", "--no-team")
    rayflow("teams", "delete", "vision")
    assert "name once" in rayflow("users", "delete", "vi", "-u", "admin").output
    rayflow("users", "delete", "vi")
    assert as_json(rayflow("teams", "list", "-o", "json")) == []


def test_a_run_has_the_priority_that_it_was_triggered_with(site, rayflow):
    site.add_dag("urgent")
    (run,) = as_json(rayflow("dags", "trigger", "urgent", "--priority", "-3", "-o", "json"))
    assert (run["priority"], run["team"]) == (-3, None)
    assert "whole number from" in rayflow("dags", "trigger", "urgent", "--priority", str(2**31)).output


def test_a_login_by_password_serves_later_commands_until_the_logout(site, rayflow, tmp_path):
    site.call("POST", "/users", {"username": "kim", "password": "a password"})
    elsewhere = {"RAYFLOW_HOME": str(tmp_path), "RAYFLOW_URL": site.url, "RAYFLOW__API__ADMIN_PASSWORD": None}
    assert "Wrong user name or password" in rayflow("login", typed="kim\nwrong\n", **elsewhere).output
    assert "as kim" in rayflow("login", typed="kim\na password\n", **elsewhere).output
    assert [file.stat().st_mode & 0o777 for file in (tmp_path / "logins").iterdir()] == [0o600]
    assert [one["username"] for one in as_json(rayflow("tokens", "list", "-o", "json", **elsewhere))] == ["kim"]
    assert "rayflow login" in rayflow("dags", "list", "--url", f"{site.url}/another", **elsewhere).output
    rayflow("logout", **elsewhere)
    assert "rayflow login" in rayflow("dags", "list", **elsewhere).output
    assert "kim" not in {one["username"] for one in site.get("/tokens")["tokens"]}
