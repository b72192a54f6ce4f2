import pytest

from rayflow import DagBag
from rayflow.bundles.airflow_evidence import evidence_in
from rayflow.sdk.serialization import serialize_dag
from rayflow.settings import Core

PLAIN = "from airflow import DAG\n"
SDK = "from airflow.sdk import DAG\n"
STANDARD = "from airflow.providers.standard.operators.bash import BashOperator\n"
OLD_ARGUMENT = PLAIN + "DAG('old', schedule_interval=None)\n"
FOR_BOTH = "try:\n    from airflow.sdk import DAG\nexcept ImportError:\n    from airflow.operators.dummy import X\n"


def folder_with(tmp_path, files):
    for name, text in files.items():
        (path := tmp_path / "dags" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "dags"


@pytest.mark.parametrize(
    ("files", "version", "why"),
    [
        ({"a.py": PLAIN, "b.py": SDK}, 3, "dags/b.py imports airflow.sdk.DAG"),
        ({"a.py": PLAIN, "../plugins/p.py": "import airflow.sdk"}, 3, "plugins/p.py"),
        ({"a.py": PLAIN, "lib/b.py": "from airflow.utils.dates import days_ago"}, 2, "days_ago"),
        ({"a.py": PLAIN + "from airflow.operators import bash_operator"}, 2, "bash_operator"),
        ({"a.py": STANDARD}, 3, "standard"),
        ({"a.py": STANDARD, "b.py": OLD_ARGUMENT}, 2, "schedule_interval"),
        ({"a.py": PLAIN + "command = 'echo {{ next_ds }}'"}, 2, "next_ds"),
        ({"a.py": SDK + "command = 'echo {{ next_ds }}'"}, 3, "airflow.sdk"),
        ({"a.py": SDK, "old/b.py": OLD_ARGUMENT, ".airflowignore": "old/"}, 3, "airflow.sdk"),
        ({"a.py": SDK, "b.py": OLD_ARGUMENT}, None, "for both: dags/b.py gives a DAG schedule_interval"),
        ({"a.py": FOR_BOTH, "broken.py": SDK + "def ("}, None, "No file shows"),
        ({"a.py": PLAIN + '"""{{ next_ds }}"""\n# import airflow.sdk\nf(schedule_interval=1)'}, None, "No file shows"),
    ],
)
def test_a_folder_shows_its_release_only_by_what_the_other_would_not_take(tmp_path, files, version, why):
    found = evidence_in(folder_with(tmp_path, files), Core())
    assert found.version == version and why in found.why


def test_a_native_folder_has_nothing_to_decide(tmp_path):
    folder = folder_with(tmp_path, {"a.py": "from rayflow import DAG"})
    assert evidence_in(folder, Core()).as_options().undecided is None


@pytest.mark.parametrize(
    ("arguments", "difference"),
    [
        ("schedule='@daily', catchup=False", "one interval earlier"),
        ("schedule=timedelta(hours=1)", "one interval earlier"),
        ("start_date=START", "runs it daily"),
        ("default_args={'start_date': START}", "runs it daily"),
        ("schedule=CronTriggerTimetable('@daily', timezone='UTC'), start_date=START", "catches up"),
        ("schedule=CronTriggerTimetable('@daily', timezone='UTC'), start_date=START, catchup=False", None),
        ("schedule='@once', start_date=START", None),
        ("schedule=None, start_date=START", None),
        ("schedule=[Dataset('a')], start_date=START", None),
        ("", None),
    ],
)
def test_an_undecided_folder_holds_only_the_dags_whose_dates_would_differ(tmp_path, arguments, difference):
    source = (
        "from datetime import *\nfrom airflow import DAG, Dataset\n"
        "from airflow.timetables.trigger import CronTriggerTimetable\n"
        f"START = datetime(2026, 1, 1)\nmade = DAG('d', {arguments})"
    )
    bag = DagBag(folder_with(tmp_path, {"d.py": source}))
    why = serialize_dag(bag.dags["d"], "d.py").header.undecided
    assert (difference in why and "airflow_version" in why) if difference else why is None


def test_a_bare_word_is_ignored_as_the_folders_release_would(tmp_path):
    files = {"my_tests.py": PLAIN + "made = DAG('ignored_by_2')", ".airflowignore": "tests\n*.bak"}
    assert DagBag(folder_with(tmp_path, files | {"a.py": OLD_ARGUMENT})).dag_ids == []
    assert DagBag(folder_with(tmp_path, files | {"a.py": SDK})).dag_ids == ["ignored_by_2"]
