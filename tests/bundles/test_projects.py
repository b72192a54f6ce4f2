"""Which files of a project are shipped, and that only those which the server lacks travel."""

import io
import json
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayflow.bundles import projects, uploads
from rayflow.bundles.project_index import ProjectIndex
from rayflow.bundles.snapshots.archives import zipped
from rayflow.bundles.snapshots.manifests import digest_of, read_manifest
from rayflow.client.relocation import Relocation
from rayflow.model.bundles import SnapshotLimits
from rayflow.model.errors import InvalidError, TooLargeError
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from tests.projects import Project

LIMITS = SnapshotLimits(file_mib=1, total_mib=2, files=60)
KEY = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "repository" / "project")


def listed(project, index=None):
    return projects.list_project(Settings(project.root / "state"), project.root, LIMITS, index or ProjectIndex())


def names(project, index=None):
    return {name.removeprefix("project/") for name in listed(project, index)}


def test_it_leaves_out_what_git_does(project):
    repository = Project(project.root.parent, {".gitignore": "*.log\n/project/above.txt\n/anchored.txt\n"})
    repository.git("init", "-q")
    repository.write({".git/info/exclude": "private.txt"})
    rules = (
        "\ufeff# a comment\r\ndata/*\r\n!data/kept.csv\r\nbuild/\r\n!wanted.log\r\n*.py[co]\r\nc#\r\n!\r\n spaced\r\n"
    )
    files = "a.log wanted.log above.txt anchored.txt private.txt data/big.csv data/kept.csv build/x deep/build/y c# c"
    files += " x.pyc spaced deep/local.txt local.txt deep/build.py 数据.txt"
    project.write(dict.fromkeys(files.split(), "") | {".gitignore": rules, "deep/.gitignore": "/local.txt"})
    seen_by_git = project.git("ls-files", "-z", "--others", "--exclude-standard").strip("\0").split("\0")
    assert names(project) == set(seen_by_git) >= {"wanted.log", "anchored.txt", "data/kept.csv", "c", "local.txt"}


PATTERNS = [
    "*",
    "*/",
    "a",
    "a/",
    "/a",
    "b/",
    "a/b",
    "a/*",
    "a/**",
    "a/**/",
    "**/b",
    "**/a/b",
    "a/**/c",
    "*.c",
    "/*.c",
    "c",
    "b/c",
    "/*",
    "**",
    "[ab]",
    "a/*/",
    "a/b/",
]
TREE = ["c", "x.c", "a/c", "a/x.c", "a/b/c", "a/b/x.c", "a/a/b/c", "b/c", "b/a", "b/b/x.c"]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["", "!"]), st.sampled_from(PATTERNS)).map("".join), max_size=5))
def test_any_rules_leave_out_what_they_do_in_git(rules):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), dict.fromkeys(TREE, "") | {".gitignore": "\n".join(rules)})
        project.git("init", "-q", "--template=")
        assert names(project) == set(project.git("ls-files", "--others", "--exclude-standard").split())


def test_rayflowignore_has_the_last_word_except_on_credentials_and_environments(project, tmp_path):
    never = [".env", ".env.production", "prod.env", "deploy/id_ed25519", "tls.key", ".aws/config", "state/fernet-key"]
    never += ["py311/pyvenv.cfg", "py311/lib/x.py", "conda/conda-meta/history", "node_modules/x.js"]
    kept = {".env.example": "", "secrets.py": "", "keys.py": f"SAMPLE = {KEY!r}", "table.csv": "", "my.env/x.txt": ""}
    rules = {".gitignore": "*.csv", ".rayflowignore": "!*\nnotes/\n"}
    project.write(dict.fromkeys([*never, "notes/a.md"], "") | kept | rules | {"gcp.json": json.dumps({"key": KEY})})
    (project.root / "settings").symlink_to(".env")
    (project.root / "latest-run").symlink_to(tmp_path / "gone")
    assert names(project) == {*kept, *rules, "pyproject.toml"}


def test_a_project_that_its_repository_ignores_goes_by_its_own_rules(project):
    Project(project.root.parent, {".gitignore": "*"}).git("init", "-q")
    assert names(project) == {"pyproject.toml"}


def test_the_index_hides_no_change(project, monkeypatch):
    monkeypatch.setattr("rayflow.bundles.snapshots.manifests.SETTLED_AFTER_NS", 0)
    project.write({"a.txt": "one", "deep/b.txt": "", ".gitignore": "c.txt", "deep/c.txt": ""})
    listed(project, index := ProjectIndex())
    project.write({"a.txt": "three", ".gitignore": "b.txt", "deep/d.txt": ""})
    assert listed(project, index) == listed(project)
    assert names(project, index) == {"pyproject.toml", ".gitignore", "a.txt", "deep/c.txt", "deep/d.txt"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.pt": "x" * (3 << 19)}, r"max_file_mib.*largest files are model.pt \(1.5 MiB\)"),
        ({f"{n}.bin": "x" * (700_000 + n) for n in range(4)}, "max_snapshot_mib.*largest files are 3.bin .*2.bin"),
        ({f"images/{n}.png": "" for n in range(70)}, r"max_snapshot_files.*images/ \(70\)"),
    ],
)
def test_a_project_past_the_limits_is_refused_with_its_largest_files(project, files, message):
    project.write(files)
    with pytest.raises(TooLargeError, match=message):
        listed(project)


def test_the_nearest_mark_makes_the_project_but_never_the_home(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in (tmp_path / ".git", tmp_path / "loose", project.root.parent / ".git", project.root / "scripts"):
        folder.mkdir()
    find = partial(projects.find_project, project.root / "scripts")
    assert (find(None), find(False), find(tmp_path)) == (project.root, None, tmp_path)
    assert projects.find_project(project.root.parent, None) == project.root.parent
    assert projects.find_project(tmp_path / "loose", None) is None


def test_only_paths_that_mean_the_project_move_with_it(project):
    root = project.root
    project.write({"venv/pyvenv.cfg": "", "database": ""})
    given = f"DATA = '{root}/data'\nCONFIG = '{root}/a.yaml'"
    relocation = Relocation(root, lambda path: path not in (root, root / "a.yaml"), given)
    moved = ["{}", "{}/outputs/x", "{}/a.yaml", "python {0}/train.py --out={0}/database", "cd '{}' && ls"]
    kept = ["{}/data", "{}/data/x.csv", "{}/venv/bin/python", "{}-other/x", "{}2", "file://{}/x", "/mnt{}/x"]
    for text in moved + kept:
        assert "/copy".join(relocation.split(text.format(root))) == text.format("/copy" if text in moved else root)
    assert relocation.left_behind == {root / "database"}


def test_a_worktree_goes_by_its_repositorys_rules_and_its_users(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    Project(tmp_path / "git", {"ignore": "mine.txt"})
    for command in ("init -q", "add .", "commit -qm First", f"worktree add -q {tmp_path}/branch"):
        project.git(*command.split())
    project.write({".git/info/exclude": "private.txt"})
    branch = Project(tmp_path / "branch", dict.fromkeys(("mine.txt", "private.txt", "kept.txt"), ""))
    assert names(branch) == {"pyproject.toml", "kept.txt"}


def test_an_included_folder_goes_without_its_credentials(project):
    project.write({".aws/credentials": "", "account.json": KEY, ".env": "", ".gitignore": "*"})
    assert projects.files_at("x", project.root).keys() == {"x/pyproject.toml", "x/.gitignore"}


def test_only_files_that_the_server_lacks_travel(project, tmp_path):
    storage = Storage(str(tmp_path / "storage"))

    def send(base):
        files = listed(project)
        lacking = uploads.accept(storage, io.BytesIO(uploads.offer(files, ())), base, LIMITS).lacking
        sent = uploads.offer(files, lacking)
        return uploads.accept(storage, io.BytesIO(sent), base, LIMITS).snapshot_id, len(
            zipfile.ZipFile(io.BytesIO(sent)).filelist
        ) - 1

    project.write({f"{n}.txt": str(n) for n in range(9)} | {"twin.txt": "0"})
    first, count = send(None)
    project.write({"3.txt": "edited"})
    assert [count, send(first)[1], send(None)[1], send("0" * 32)[1]] == [10, 1, 0, 0]
    assert read_manifest(storage, send(first)[0])["project/3.txt"].digest == digest_of(b"edited")


EMPTY = [digest_of(b""), False, 0]


@pytest.mark.parametrize(
    ("manifest", "contents"),
    [
        *(({name: EMPTY}, {}) for name in ("../a", "/a", "a/../../b", "a//b", "a/", "", ".", "a\0", "a" * 300)),
        ({"a": EMPTY, "a/b/c": EMPTY}, {}),
        ({"a": ["../" + "0" * 29, False, 0]}, {}),
        ({"a": [EMPTY[0], False, 1]}, {EMPTY[0]: b"x"}),
        ({"a": EMPTY}, {digest_of(b"x"): b"x"}),
        ([], {}),
    ],
)
def test_an_upload_that_is_wrong_stores_nothing(tmp_path, manifest, contents):
    with pytest.raises(InvalidError):
        content = zipped(contents | {"manifest.json": json.dumps(manifest).encode()})
        uploads.accept(Storage(str(tmp_path)), io.BytesIO(content), None, LIMITS)
    assert not any(tmp_path.iterdir())
