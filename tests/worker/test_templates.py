"""Libraries are imported beforehand wherever an attempt cannot tell, and only there."""

import os

import psutil
import pytest

from rayflow.model.protocol.cluster import NodeConfig
from rayflow.settings import settings
from rayflow.worker import template_pool
from rayflow.worker.folders import NodeFolder
from rayflow.worker.messages import Import
from rayflow.worker.template_pool import TemplatePool
from tests.deployment import eventually
from tests.worker.libraries import FIT, UNFIT, VARYING

WAS_PRELOADED = "library.LOADED_IN != str(os.getpid())"


def values(run, task_id, count):
    assert run.wait() == "success", [one["error"] for one in run.instances()]
    return [run.value(task_id, map_index=index) for index in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FIT, *UNFIT])
def test_a_library_works_as_in_a_new_interpreter(start, name):
    run = start(f"""
        @task
        def use(number):
            import {name} as library
            return [{WAS_PRELOADED}, library.probe()]
        use.expand(number=range(3))
    """)
    preloaded, probes = zip(*values(run, "use", 3), strict=True)
    assert set(preloaded) == {name in FIT}
    assert len(set(probes)) == 3 if name in VARYING else set(probes) == {"same"}
    assert run.log("use", map_index=2) == ("loading the library" if name == "with_warning" else "")


def test_what_follows_a_refused_library_is_imported_after_it(start):
    run = start(f"""
        @task
        def use():
            import first_only
            import plain as library
            return {WAS_PRELOADED}
        use()
    """)
    assert (run.wait(), run.value("use")) == ("success", False)


@pytest.mark.parametrize("refused", ["with_thread", "crashing_alone"])
def test_a_refused_library_does_not_make_those_before_it_load_again(start, tmp_path, refused):
    run = start(f"""
        @task(runtime_env={{"env_vars": {{"FILE": str(SCRATCH / "loads")}}}})
        def use():
            import counted as library
            import {refused}
            return {WAS_PRELOADED}
        use()
    """)
    assert (run.wait(), run.value("use"), (tmp_path / "loads").read_text()) == ("success", True, ".")


def test_what_an_attempt_imported_is_there_for_the_next(start):
    run = start(
        """
        step = task(lambda seen: [*seen, helper()], task_id="step")
        step.override(task_id="last")(step(step([])))
        """,
        before=f"def helper():\n    import plain as library\n    return {WAS_PRELOADED}",
    )
    assert (run.wait(), run.value("last")) == ("success", [False, True, True])


@pytest.mark.parametrize(
    "setting", ["os.environ['COLOUR'] = colour", "os.environ.update(COLOUR=colour)", "HELPERS['set'](colour)"]
)
def test_a_variable_that_the_task_sets_is_read_by_the_import_that_follows(start, setting):
    run = start(
        f"""
        @task(max_active_tis_per_dag=1)
        def use(colour):
            if colour:
                {setting}
            import configurable
            return configurable.COLOUR or "none"
        use.expand(colour=["", "", "red", "green"])
        """,
        before="from os import environ as variables\nHELPERS = {'set': lambda name: variables.update(COLOUR=name)}",
    )
    assert values(run, "use", 4) == ["none", "none", "red", "green"]


def test_variables_from_the_request_and_from_the_file_reach_a_preloaded_library(start):
    run = start(
        f"""
        @task
        def use():
            import configurable as library
            return [library.COLOUR, {WAS_PRELOADED}]
        use(), use.override(task_id="own", runtime_env={{"env_vars": {{"COLOUR": "blue"}}}})()
        """,
        before="os.environ.setdefault('COLOUR', 'grey')",
    )
    assert (run.wait(), run.value("use"), run.value("own")) == ("success", ["grey", True], ["blue", True])


def test_a_file_that_sets_another_value_each_time_gets_its_own_import(rayflow, start):
    run = start(
        """
        @task(max_active_tis_per_dag=1)
        def use(colour):
            print(colour, file=(SCRATCH / "starts").open("a"))
            Variable.set("colour", colour)
            return configurable.COLOUR
        use.expand(colour=["red", "green", "blue"])
        """,
        before="os.environ['COLOUR'] = Variable.get('colour', 'none')\nimport configurable",
    )
    assert values(run, "use", 3) == ["none", "red", "green"]
    assert [len(run.attempts("use", index)) for index in range(3)] == [1, 1, 1]


def test_a_library_that_only_other_attempts_import_is_not_there(start):
    run = start("""
        @task(max_active_tis_per_dag=1)
        def maybe(wanted):
            import decimal
            if wanted:
                import meddling
            return decimal.getcontext().prec
        maybe.expand(wanted=[True, True, False])
    """)
    assert values(run, "maybe", 3) == [3, 3, 28]


@pytest.mark.parametrize("place", ["task", "helper", "file"])
def test_a_library_that_was_configured_before_an_import_is_not_imported_without_that(start, place):
    configure = "import configurable; configurable.COLOUR = 'red'"
    first_line = {"task": configure, "helper": "helper()", "file": ""}[place]
    run = start(
        f"""
        @task(max_active_tis_per_dag=1)
        def use(number):
            {first_line}
            import engine
            return engine.COLOUR
        use.expand(number=range(3))
        """,
        before=f"def helper(): {configure}\n{configure if place == 'file' else ''}",
    )
    assert values(run, "use", 3) == ["red"] * 3


def test_a_module_that_the_file_puts_first_on_the_path_is_the_one_that_libraries_get(start, tmp_path):
    (tmp_path / "configurable.py").write_text("COLOUR = 'own'")
    run = start(
        """
        @task
        def use(number):
            import engine
            return engine.COLOUR
        use.expand(number=range(3))
        """,
        before="sys.path.insert(0, str(SCRATCH))",
    )
    assert values(run, "use", 3) == ["own"] * 3


def test_a_library_is_imported_again_when_a_file_that_it_read_has_changed(start, tmp_path):
    (tmp_path / "settings").write_text("0")
    run = start(f"""
        @task(max_active_tis_per_dag=1, runtime_env={{"env_vars": {{"SETTINGS": str(SCRATCH / "settings")}}}})
        def use(number):
            import with_settings as library
            (SCRATCH / "settings").write_text(str(number + 1))
            return [library.TEXT, {WAS_PRELOADED}]
        use.expand(number=range(2))
    """)
    assert values(run, "use", 2) == [["0", True], ["1", True]]


@pytest.mark.parametrize(
    "imports", ["with_cache as library", "with_log as library", "reading_log as library, with_log"]
)
def test_a_library_may_write_a_file_at_its_first_import_but_is_not_preloaded_if_it_always_does(start, imports):
    run = start(f"""
        @task(runtime_env={{"env_vars": {{"FILE": str(SCRATCH / "file")}}}})
        def use():
            import {imports}
            return {WAS_PRELOADED}
        use()
    """)
    assert (run.wait(), run.value("use")) == ("success", "cache" in imports)


def test_a_task_says_that_it_waits_for_its_libraries(start, tmp_path):
    run = start("""
        @task(runtime_env={"env_vars": {"FILE": str(SCRATCH / "file")}})
        def use():
            import slow
        use()
    """)
    run.wait_for("use", "queued")
    (reason,) = run.get("/taskInstances/use/dependencies")["dependencies"]
    assert "loading its code and libraries" in reason["reason"]
    (tmp_path / "file").touch()
    assert run.wait() == "success"


def test_an_upgraded_library_is_used_at_once(rayflow, deploy, packages):
    dag_id = deploy("task(lambda: upgraded.VERSION, task_id='version')()", before="import upgraded")
    for version in (1, 2):
        run = rayflow.trigger(dag_id)
        assert (run.wait(), run.value("version")) == ("success", version)
        (packages / "upgraded.py").unlink()
        (packages / "upgraded.py").write_text("VERSION = 2")


def is_running(template):
    return any(str(template.path) in (one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"]))


@pytest.mark.parametrize("limit", ["MAX_TEMPLATES=1", "TEMPLATE_MEMORY_FRACTION=0.00001"])
def test_templates_are_bounded_and_the_one_used_longest_ago_ends(monkeypatch, request, tmp_path, limit):
    monkeypatch.setenv(*f"RAYFLOW__CORE__{limit}".split("="))
    monkeypatch.setattr("rayflow.worker.folders.scratch_folder", lambda name: tmp_path.parent / f"{os.getpid()}")
    settings.cache_clear()
    request.addfinalizer(settings.cache_clear)
    node = NodeFolder(NodeConfig("test", "", ""), limit[:3])
    request.addfinalizer(lambda: [folder.remove() for folder in node.all_templates()])
    pool = TemplatePool(node, dict(os.environ), (), os.getpid())
    first, second = (Import("json"),), (Import("csv"),)
    pool.connect("key", first).close()
    oldest = pool.find("key", first)
    eventually(lambda: oldest.read_pid() and is_running(oldest))
    assert pool.connect("key", second) is None

    monkeypatch.setattr(template_pool, "KEPT_SECONDS", 0)
    pool.connect("key", second).close()
    eventually(lambda: not is_running(oldest))
    (only,) = node.all_templates()

    eventually(only.read_pid)
    os.utime(only.path, (0, 0))  # It has been idle for long.
    eventually(lambda: not (is_running(only) or only.path.exists()))
