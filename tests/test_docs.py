"""The docs against the code."""

import builtins
import re
import subprocess
import symtable
import sys
import textwrap
from pathlib import Path

import msgspec
import pytest

from rayflow.settings import Settings
from tests import reference
from tests.deployment import environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
RUN_EXAMPLES = """
import pathlib, sys
from rayflow import DagBag

for file in pathlib.Path(sys.argv[1]).glob("*/example.py"):
    bag = DagBag(file.parent)
    assert bag.dags and not bag.import_errors, (file, bag.import_errors)
    if str(file) in sys.argv:
        for dag in bag.dags.values():
            assert dag.test(run_conf={"dataset": "digits"}).state == "success", (file, dag)
"""
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


def python_blocks(page):
    return [textwrap.dedent(code) for language, code in FENCE.findall(page.read_text()) if language == "python"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_setting_is_named():
    text = prose(ROOT / "docs/settings.md")
    sections = [section for section in msgspec.structs.fields(Settings) if section.name != "home"]
    names = [name for section in sections for name in (f"[{section.name}]", *section.type.__struct_fields__)]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_page_of_commands_is_current():
    assert reference.PAGE.read_text() == reference.page(), "Run: python -m tests.reference"


@each_page
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", ["architecture.md", "internals.md"])
def test_the_files_and_names_that_the_guide_to_the_code_gives_exist(page):
    mentions = re.findall(r"`([\w/]+\.py)(?::(\w+))?`", prose(ROOT / "docs" / page))
    assert mentions
    for path, name in mentions:
        source = (ROOT / "rayflow" / path).read_text()
        assert not name or re.search(rf"^( *def |class )?{name}\b", source, re.MULTILINE), (path, name)


@each_page
def test_python_blocks_compile(page):
    for code in python_blocks(page):
        compile(code, page.name, "exec")


def stand_ins(code):
    """The names that an example leaves to the reader, such as `build_model`."""
    tables, used = [top := symtable.symtable(code, "example", "exec")], set()
    for table in tables:
        tables += table.get_children()
        used |= {one.get_name() for one in table.get_symbols() if one.is_global() and one.is_referenced()}
    defined = {one.get_name() for one in top.get_symbols() if one.is_assigned() or one.is_imported()}
    return used - defined - set(dir(builtins))


def test_examples_that_are_whole_dag_files_load_and_those_without_stand_ins_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLOW_HOME", str(tmp_path / "home"))
    complete = []
    for page in PAGES:
        for number, code in enumerate(python_blocks(page)):
            if (
                code.startswith(("from ", "import ", "# dags/"))
                and re.search(r"@dag|@asset|DAG\(", code)
                and "Client(" not in code
            ):
                (file := tmp_path / f"{page.stem}_{number}" / "example.py").parent.mkdir()
                file.write_text(code)
                if not stand_ins(code):
                    complete.append(file)
    assert tmp_path / "README_0/example.py" in complete
    command = [sys.executable, "-c", RUN_EXAMPLES, tmp_path, *complete]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_example_of_a_test_passes(tmp_path):
    first, *_, last = python_blocks(ROOT / "docs/authoring.md")
    (file := tmp_path / "example.py").write_text(first + last)
    done = subprocess.run([sys.executable, file], env=environment(tmp_path), capture_output=True, text=True)
    assert "assert run.state" in last and done.returncode == 0, done.stderr
