"""Git bundles from a real `git http-backend`, behind nginx with TLS and a password."""

import base64
import json
import os
import queue
import re
import shutil
import signal
import subprocess
from contextlib import closing, suppress
from types import SimpleNamespace
from urllib.parse import quote

import psutil
import pytest

from rayflow.bundles.configured import Origin
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.processor.sources import git
from tests.deployment import eventually, free_port, is_alive
from tests.nginx import TRUST_VARIABLES, issue_certificate, needs_nginx, nginx
from tests.processor.test_bundles import commit
from tests.server.site import Site, dag_source

FCGIWRAP = shutil.which("fcgiwrap", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = [
    needs_nginx,
    pytest.mark.skipif(not (FCGIWRAP or os.environ.get("CI")), reason="fcgiwrap is not installed"),
]

PASSWORD, TOKEN = "s3cr3t p@ss/w'\"$(rd)%s\\n", "s3cr3t-token"
SERVERS = """
log_format credentials '$http_authorization';
ssl_certificate server.pem;
ssl_certificate_key server.key;
fastcgi_buffering off;
fastcgi_param NO_BUFFERING 1;
fastcgi_param SCRIPT_FILENAME {backend};
fastcgi_param GIT_PROJECT_ROOT {root};
fastcgi_param GIT_HTTP_EXPORT_ALL "";
fastcgi_param PATH_INFO $uri;
fastcgi_param QUERY_STRING $query_string;
fastcgi_param REQUEST_METHOD $request_method;
fastcgi_param CONTENT_TYPE $content_type;
fastcgi_param CONTENT_LENGTH $content_length;
server {{
    listen 127.0.0.1:{port} ssl;
    auth_basic git;
    auth_basic_user_file users;
    location /moved/ {{ rewrite ^/moved(.*) https://127.0.0.1:{other_port}$1 redirect; }}
    location /renamed/ {{ rewrite ^/renamed(.*) $1 permanent; }}
    location / {{ fastcgi_pass 127.0.0.1:{cgi_port}; }}
}}
server {{
    listen 127.0.0.1:{other_port} ssl;
    access_log other.log credentials;
    location / {{ fastcgi_pass 127.0.0.1:{cgi_port}; }}
}}
"""
# While the file `stall` exists, the server's pack does not come, and the client waits with its locks taken.
STALLING_HOOK = '#!/bin/sh\nwhile test -e stall; do touch stalled; sleep 0.05; done\nexec "$@"\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root, ports = tmp_path_factory.mktemp("git"), {name: free_port() for name in ("port", "other_port", "cgi_port")}
    authority = issue_certificate(root)
    (root / "users").write_text(f"ann:{{PLAIN}}{PASSWORD}\n{TOKEN}:{{PLAIN}}\n")
    (root / "hook").write_text(STALLING_HOOK)
    (root / "hook").chmod(0o755)
    (root / ".gitconfig").write_text(f"[uploadpack]\npackObjectsHook = {root / 'hook'}\n")
    backend = subprocess.check_output(["git", "--exec-path"], text=True).strip() + "/git-http-backend"
    command = [FCGIWRAP, "-c", "3", "-s", f"tcp:127.0.0.1:{ports['cgi_port']}"]
    with subprocess.Popen(command, env=os.environ | {"HOME": str(root)}, start_new_session=True) as cgi:
        try:
            with nginx(root, SERVERS.format(backend=backend, root=root, **ports), ports["port"]):
                yield SimpleNamespace(root=root, authority=authority, host=f"127.0.0.1:{ports['port']}")
        finally:
            os.killpg(cgi.pid, signal.SIGKILL)


@pytest.fixture
def repository(server, tmp_path, monkeypatch):
    """It also gives this process a home whose git saves every password, as many people's does."""
    for name in TRUST_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(server.authority))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".gitconfig").write_text("[credential]\nhelper = store\n")
    commit(folder := server.root / tmp_path.name, {"dags/x.py": dag_source("from_git", "description='one'")})
    yield folder
    (folder / ".git/stall").unlink(missing_ok=True)


class Mirror(git.GitMirror):
    def __init__(self, place, url, login="ann", password=PASSWORD, **options):
        self._refreshes, self.place = queue.Queue(), place / "mirror"
        connection = ConnectionRecord("git", "git", host=url, login=login, password=password)
        secrets = SimpleNamespace(get_connection={"git": connection}.get)
        origin = Origin(git_conn_id="git", refresh_interval=0.05, **options)
        super().__init__(origin, self.place, secrets, lambda: self._refreshes.put(self.read_error))

    def next_error(self):
        return self._refreshes.get(timeout=20)

    def has(self, text):
        return (latest := self.latest()) and text in (latest[1]["dags"] / "x.py").read_text()


def stall(repository):
    """Hold up the fetch of a new commit, and return the client's processes once it waits."""
    (repository / ".git/stall").touch()
    commit(repository, {"dags/x.py": dag_source("from_git", "description='two'")})
    eventually((repository / ".git/stalled").exists, 10)
    everyone = psutil.process_iter(["cmdline"])
    found = [one for one in everyone if any(word.endswith(f"/{repository.name}") for word in one.info["cmdline"] or ())]
    return [one for one in found if any(word.startswith("https://") for word in one.info["cmdline"])]


def leaks(text):
    return "s3cr3t" in text or base64.b64encode(f"ann:{PASSWORD}".encode()).decode() in text


def files_with_secrets(folder):
    return [file for file in folder.rglob("*") if file.is_file() and leaks(file.read_text(errors="replace"))]


@pytest.mark.parametrize(
    "before_host, login, password",
    [
        ("", "ann", PASSWORD),
        ("ann@", None, PASSWORD),
        (f"ann:{quote(PASSWORD, safe='')}@", None, None),
        (f"{TOKEN}@", None, None),
    ],
    ids=["connection", "user-in-url", "both-in-url", "token-in-url"],
)
def test_credentials_reach_the_server_and_nothing_else(server, repository, tmp_path, before_host, login, password):
    with closing(Mirror(tmp_path, f"https://{before_host}{server.host}/{repository.name}", login, password)) as mirror:
        assert (mirror.next_error(), mirror.has("'one'")) == (None, True)
        fetching = stall(repository)
        assert fetching and not [one for one in fetching if leaks(" ".join(one.info["cmdline"]))]
        assert files_with_secrets(tmp_path) == []
    eventually(lambda: not any(is_alive(one.pid) for one in fetching), 5)


@pytest.mark.parametrize(
    "before_host, password, cause",
    [
        ("", "s3cr3t, but wrong", "Authentication failed"),
        (":s3cr3t@", None, "Authentication failed"),
        ("ann:s3cr3t/unescaped@", None, "percent-encode"),
        ("ann:[s3cr3t]@", None, "percent-encode"),
        ("", None, "could not read Username"),
    ],
)
def test_wrong_credentials_give_an_error_without_them(server, repository, tmp_path, before_host, password, cause):
    with closing(Mirror(tmp_path, f"https://{before_host}{server.host}/{repository.name}", None, password)) as mirror:
        error = mirror.next_error()
    assert cause in error and not leaks(error), error


def test_an_unknown_authority_is_refused(server, repository, tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with closing(Mirror(tmp_path, f"https://{server.host}/{repository.name}")) as mirror:
        assert "certificate" in mirror.next_error()


@pytest.mark.parametrize("path", ["renamed", "moved"])
def test_a_redirect_is_followed_and_takes_the_password_to_no_other_server(server, repository, tmp_path, path):
    with closing(Mirror(tmp_path, f"https://{server.host}/{path}/{repository.name}")) as mirror:
        assert mirror.next_error() is None
    if path == "moved":
        assert set(eventually((server.root / "other.log").read_text).split()) == {"-"}


@pytest.mark.parametrize("kind", ["branch", "tag", "commit"])
def test_a_ref_of_each_kind_is_downloaded_only_once(server, repository, tmp_path, kind):
    commit(repository, {"ballast": os.urandom(30_000).hex()})
    subprocess.run(
        ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "tag", "-m", "v1", "v1"],
        cwd=repository,
        check=True,
    )
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=repository, text=True).strip()
    ref = {"branch": "main", "tag": "v1", "commit": head}[kind]
    with closing(Mirror(tmp_path, f"https://{server.host}/{repository.name}", tracking_ref=ref)) as mirror:
        assert [mirror.next_error(), mirror.next_error(), mirror.has("'one'")] == [None, None, True]
    sizes = re.findall(rf"POST /{repository.name}/\S+ \S+ 200 (\d+)", (server.root / "access.log").read_text())
    assert sum(int(size) > 20_000 for size in sizes) == 1


@pytest.mark.parametrize("fault", [pytest.param("timeout", marks=pytest.mark.slow), "kill"])
def test_the_bundle_updates_again_after_a_fetch_was_cut_short(server, repository, tmp_path, monkeypatch, fault):
    with closing(Mirror(tmp_path, f"https://{server.host}/{repository.name}")) as mirror:
        assert mirror.next_error() is None
        if fault == "timeout":
            monkeypatch.setattr(git, "GIT_SECONDS", 1.5)
        fetching = stall(repository)
        if fault == "kill":
            eventually(lambda: list(mirror.place.rglob("shallow.lock")), 5)
            (fetch,) = (one for one in fetching if one.name() == "git" and "fetch" in one.info["cmdline"])
            fetch.kill()
        error = eventually(mirror.next_error)
        eventually(lambda: not any(is_alive(one.pid) for one in fetching), 5)
        assert mirror.has("'one'")
        (repository / ".git/stall").unlink()
        eventually(lambda: mirror.has("'two'") and mirror.read_error is None, 10)
    assert {"timeout": "more than 1.5 s", "kill": "SIGKILL"}[fault] in error


@pytest.mark.slow
def test_a_killed_processor_leaves_no_git_and_an_installation_shows_no_password(server, repository, tmp_path):
    good, bad = (f"https://ann:{text}@{server.host}/{repository.name}" for text in (quote(PASSWORD, safe=""), "s3cr3t"))
    bundles = [{"name": "good", "kwargs": {"repo_url": good, "refresh_interval": 0.1}}]
    bundles.append({"name": "bad", "kwargs": {"repo_url": bad}})
    with Site(tmp_path, dag_processor__dag_bundle_config_list=json.dumps(bundles)) as site:
        site.until(lambda: site.dag("from_git") and site.errors())
        for path in ("/importErrors", "/bundles", "/config", "/dags/from_git/details", "/dags/from_git/dagVersions"):
            assert not leaks(json.dumps(site.get(path)))
        fetching = stall(repository)
        site.processor.kill()
        try:
            assert fetching and eventually(lambda: not any(is_alive(one.pid) for one in fetching), 5)
        finally:
            for one in fetching:
                with suppress(psutil.Error):
                    one.kill()
    assert files_with_secrets(tmp_path) == []
