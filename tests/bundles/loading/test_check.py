import subprocess
import sys

GOOD = "import airflow, tools\nprint('noise')\nd = airflow.DAG('sales', schedule='@daily', start_date='2024-01-01')"


def check(path):
    command = [sys.executable, "-m", "rayflow", "dags", "check", path, "--timeout=1"]
    return subprocess.run(command, capture_output=True, text=True)


def test_each_file_is_reported_whatever_the_others_do(bundle):
    bundle.write("plugins/tools.py", "")
    bundle.write("flows/a_good.py", GOOD)
    bundle.write("flows/copy.py", GOOD)
    bundle.write("flows/exits.py", "import os  # airflow dag\nos._exit(7)")
    bundle.write("flows/hangs.py", "import time  # airflow dag\ntime.sleep(600)")
    bundle.write("flows/old.py", "from airflow.operators.subdag import SubDagOperator as S\nS()")
    bundle.write("flows/ignored.py", "airflow dag")
    bundle.write("flows/.airflowignore", "ignored.py")
    result = check(bundle.root / "flows")
    for expected in (
        "sales: 0 tasks, Airflow 2 defaults",
        "CronDataIntervalTimetable, UTC), catch-up on",
        "due 2024-01-02 00:00 UTC, for 2024-01-01 00:00 to 2024-01-02 00:00",
        "also used in a_good.py",
        "with status 7",
        "still loading after 1 s",
        "Use a TaskGroup",
        "1 of 5 files load",
    ):
        assert expected in result.stdout
    assert "noise" not in result.stdout and result.returncode == 1


def test_one_good_file_passes(bundle):
    bundle.write("dags/tools.py", "")
    bundle.write("dags/team/sales.py", GOOD)
    result = check(bundle.root / "dags/team/sales.py")
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "ok team/sales.py")
