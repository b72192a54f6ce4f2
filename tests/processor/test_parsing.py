import pytest

from tests.server.site import dag_source, on_one_database

pytestmark = on_one_database

HEAD = "import ctypes, os, sys, time\nfrom rayflow import *  # dag\n"
# Each fault is on line 3 of its file.
FAULTS = {
    "syntax": ("def broken(:", "SyntaxError"),
    "raises": ("1 / 0", "ZeroDivisionError"),
    "missing_module": ("import no_such_module", "no_such_module"),
    "cycle": ("with DAG('cycle'): a, b = EmptyOperator(task_id='a'), EmptyOperator(task_id='b'); a >> b >> a", "ycle"),
    "same_task": ("with DAG('same_task'): EmptyOperator(task_id='a'), EmptyOperator(task_id='a')", "'a'"),
    "same_dag": ("a, b = DAG('same'), DAG('same')", "'same'"),
    "bad_cron": ("d = DAG('bad_cron', schedule='61 * * * *')", "Invalid cron expression"),
    "sleeps": ("time.sleep(600)", "timed out after 3 s"),
    "stuck_in_c": ("ctypes.PyDLL(None).pause()", "timed out after 3 s"),
    "floods": (
        "while True: print('x' * 100_000); print('x' * 100_000, file=sys.stderr); time.sleep(0.01)",
        "timed out",
    ),
    "exits": ("os._exit(7)", "exit code 7"),
    "sys_exits": ("sys.exit(0)", "SystemExit"),
    "segfaults": ("ctypes.string_at(0)", "Segmentation fault"),
    "kills_itself": ("os.kill(os.getpid(), 9)", "signal 9"),
    "kills_its_group": ("os.killpg(0, 15)", "signal 15"),
    "reads_input": ("input()", "EOFError"),
    "unstorable_message": ("raise ValueError('nul \\0 half \\ud800' + 'x' * 5_000_000)", "nul"),
}


@pytest.fixture(scope="module")
def faults(site):
    site.add_dag("bystander")
    for name, (source, _) in FAULTS.items():
        site.write(f"faults/{name}.py", HEAD + source)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_an_import_error_with_file_and_line_and_harms_no_other(site, faults, name):
    error = site.error_in(f"faults/{name}.py")
    assert f'faults/{name}.py", line 3' in error
    assert FAULTS[name][1] in error
    assert len(error) < 25_000
    assert site.dag("bystander")


@pytest.mark.parametrize(
    ("name", "arguments", "task", "cause"),
    [
        ("long_tag", "tags=[__import__('os').urandom(9000).hex()]", "", "tag"),
        ("long_owner", "", "owner=__import__('os').urandom(9000).hex()", "owner"),
        ("nul_owner", "", "owner='a\\0b'", "owner"),
    ],
)
def test_value_that_no_database_can_hold_is_an_import_error(site, name, arguments, task, cause):
    site.write(f"{name}.py", dag_source(name, arguments, f"EmptyOperator(task_id='a', {task})"))
    assert cause in site.error_in(f"{name}.py").replace(name, "")
    site.add_dag(f"after_{name}")


def test_noisy_file_loads_and_its_output_goes_nowhere(site):
    noise = "import sys\nfor out in sys.stdout, sys.stderr: print('chatter ' * 2_000_000, file=out)\n"
    site.write("noisy.py", noise + dag_source("noisy"))
    site.until(lambda: site.dag("noisy"))
    assert "chatter" not in site.output("dag-processor")


def test_files_are_parsed_at_the_same_time(site):
    meeting = site.folder / "meeting"
    meeting.mkdir()
    for number in range(4):
        waiting = (
            f"import os, time\nopen('{meeting}/{number}', 'w')\n"
            f"while len(os.listdir('{meeting}')) < 4: time.sleep(0.01)\n"
        )
        site.write(f"meets_{number}.py", waiting + dag_source(f"meets_{number}"))
    site.until(lambda: all(site.dag(f"meets_{number}") for number in range(4)))


def test_second_file_with_an_id_gets_the_error_until_the_first_gives_it_up(site):
    site.add_dag("wanted")
    site.write("a_copy.py", dag_source("wanted"))
    assert "already used by dags/wanted.py" in site.error_in("a_copy.py")
    assert site.dag("wanted")["relative_fileloc"] == "wanted.py"

    (site.dags / "wanted.py").unlink()
    site.until(lambda: "a_copy.py" not in site.errors())
    assert site.dag("wanted")["relative_fileloc"] == "a_copy.py"


def test_variables_and_connections_are_readable_at_import_but_no_credentials(site):
    site.call("POST", "/variables", {"key": "team", "value": "growth"})
    site.call("POST", "/connections", {"connection_id": "dw", "conn_type": "postgres", "password": "hunter22"})
    description = (
        "f\"{Variable.get('team')} {len(BaseHook.get_connection('dw').password)} "
        "{[name for name in __import__('os').environ if name.endswith(('_CONN', 'ADMIN_PASSWORD'))]}\""
    )
    assert site.add_dag("reads_store", f"description={description}")["description"] == "growth 8 []"


def test_secrets_are_masked_in_import_errors(site):
    site.call("POST", "/variables", {"key": "api_token", "value": "tok-123456"})
    connection = {
        "connection_id": "crm",
        "conn_type": "http",
        "password": "pw-123456",
        "extra": '{"secret": "x-123456"}',
    }
    site.call("POST", "/connections", connection)
    site.write(
        "leaks.py", HEAD + "c = Connection.get('crm')\nraise OSError(Variable.get('api_token'), c.password + c.extra)"
    )
    assert "***" in site.error_in("leaks.py")
    assert "123456" not in site.error_in("leaks.py") + site.output("dag-processor")
