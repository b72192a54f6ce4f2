import json
import os

from sqlalchemy import func, select

from rayflow.store.db import schema
from tests.cli.running import as_json
from tests.server.history import add_try, add_wait, end_attempt, end_run


def test_import_is_all_or_nothing_and_export_gives_it_back(rayflow, tmp_path):
    file = tmp_path / "变量 1.json"
    file.write_text(json.dumps({"good": 1, "x" * 300: 2}))
    assert (rayflow("variables", "import", str(file)).exit_code, rayflow("variables", "get", "good").exit_code) == (
        1,
        1,
    )
    file.write_text('{"名": {"value": "v", "description": "d"},\r\n "my_secret": {"a": [1]}}', encoding="utf-16")
    assert rayflow("variables", "import", str(file)).stdout == "Imported 2 variables.\n"
    exported = as_json(rayflow("variables", "export", "-", RAYFLOW_URL=""))
    assert (exported["名"], exported["my_secret"]) == ({"value": "v", "description": "d"}, '{"a": [1]}')


def test_connections_survive_each_file_format(rayflow, tmp_path):
    (file := tmp_path / "c.env").write_text("\ufeff# ours\r\nmoved=postgres://u:p%40ss@db:5432/s?sslmode=require\r\n")
    for ending in ("yaml", "json", "env", "json"):
        assert rayflow("connections", "import", "--overwrite", str(file)).exit_code == 0
        file = tmp_path / f"c.{ending}"
        assert rayflow("connections", "export", str(file), RAYFLOW_URL="").exit_code == 0
    moved = json.loads(file.read_text())["moved"]
    assert (moved["password"], moved["port"], moved["extra"]) == ("p@ss", 5432, '{"sslmode": "require"}')


def test_token_of_a_new_user_has_that_users_rights(site, rayflow):
    assert rayflow("users", "create", "-u", "ann", "-r", "Viewer", "-p", "long enough", "-f", "Ann").exit_code == 0
    as_ann = {"RAYFLOW_URL": site.url, "RAYFLOW_TOKEN": rayflow("tokens", "create", "-u", "ann").stdout.strip()}
    assert "operator or admin" in rayflow("pools", "set", "hers", "1", **as_ann).stderr
    assert rayflow("users", "delete", "-u", "ann").exit_code == 0
    assert "revoked" in rayflow("pools", "list", **as_ann).stderr
    assert "delete_user" in rayflow("audit", "--limit", "2").stdout
    assert as_json(rayflow("config", "list", "-o", "json"))["api"]["admin_password"] == "***"


def test_task_is_shown_rendered_and_tested_with_a_real_runs_values(site, rayflow):
    if not site.dag("tried"):
        command = "test {{ ti.xcom_pull('a') }} = 7 # {{ ds }}"
        site.add_dag("tried", body=f"EmptyOperator(task_id='a') >> BashOperator(task_id='b', bash_command={command!r})")
        run = site.trigger("tried", dag_run_id="real", logical_date="2020-01-02T00:00Z")
        add_try(site, run, "a", "success", log="hello\n", values={"return_value": "7"})
    assert '"a" -> "b"' in rayflow("dags", "show", "tried").stdout
    assert rayflow("tasks", "state", "tried", "a", "2020-01-02").stdout == "success\n"
    assert rayflow("tasks", "logs", "tried", "a").stdout == "hello\n"
    assert "rayflow tasks why tried b real" in rayflow("tasks", "logs", "tried", "b").stderr
    assert "test 7 = 7 # 2020-01-02" in rayflow("tasks", "render", "tried", "b", "real").stdout
    assert [rayflow("tasks", "test", "tried", "b", day).exit_code for day in ("2020-01-02", "2020-01-03")] == [0, 1]
    assert rayflow("dags", "test", "tried", "2020-01-03").exit_code == 1


def test_clean_removes_old_runs_and_only_the_files_that_nothing_needs(site, rayflow, request):
    dag_id = "cleaned_" + request.node.callspec.id.replace("-", "_")
    site.add_dag(dag_id, body="[EmptyOperator(task_id=name) for name in 'ab']")
    old, live, storage = site.trigger(dag_id), site.trigger(dag_id), site.home / "storage"
    names = {use: f"values/1/{os.urandom(16).hex()}" for use in ("old", "long", "within", "young")}

    def refer(kind, use):
        return json.dumps({"__rayflow__": kind, "value": names[use]})

    gone = add_try(site, old, "a", "success", values={"k": refer("stored", "old")})
    kept = add_try(site, live, "a", "success", values={"k": refer("stored_json", "long")})
    end_attempt(site, add_wait(site, old, "b", question={"subject": "?"}))
    end_run(site, old)
    unused = [names["old"], f"logs/0/{gone}.log", "checkpoints/999999/a/-1/1.pickle", "cache/a.json", "code/files/a"]
    needed = [names["long"], names["within"], f"logs/0/{kept}.log", names["young"]]
    for name in unused + needed:
        (storage / name).parent.mkdir(parents=True, exist_ok=True)
        (storage / name).write_text(refer("stored", "within") if name == names["long"] else "")
    for path in set(storage.rglob("*")) - {storage / names["young"]}:
        os.utime(path, (0, 0))
    command = ("db", "clean", "--clean-before-timestamp", "2999-01-01")
    assert "1 run would be deleted" in rayflow(*command, "--dry-run").stdout
    assert rayflow(*command, typed="n").exit_code == 1 and all((storage / name).exists() for name in unused)
    assert rayflow(*command, "--yes").exit_code == 0
    assert [name for name in unused + needed if (storage / name).exists()] == needed
    assert [run.run_id for run in site.runs(dag_id)] == [live.run_id] and site.get(f"/dagSources/{dag_id}")["content"]
    with site.database.read() as conn:
        for table in (table for table in schema.metadata.tables.values() if "run" in table.c):
            assert not conn.scalar(select(func.count()).where(table.c.run.not_in(select(schema.dag_run.c.id)))), table


def test_imports_keep_the_typed_text(rayflow, tmp_path):
    (file := tmp_path / "typed.yaml").write_text("typed: {conn_type: ftp, login: NO, password: 01234, port: 21}")
    assert rayflow("connections", "import", "--overwrite", str(file)).exit_code == 0
    stored = as_json(rayflow("connections", "export", "-", RAYFLOW_URL=""))["typed"]
    assert (stored["login"], stored["password"], stored["port"]) == ("NO", "01234", 21)
    file.write_text("typed: {slots: 010, description: 1.10, include_deferred: yes}")
    assert rayflow("pools", "import", str(file)).exit_code == 0
    stored = as_json(rayflow("pools", "export", "-"))["typed"]
    assert (stored["slots"], stored["description"], stored["include_deferred"]) == (10, "1.10", True)
