"""An installation behind real nginx, with TLS from a private authority and a prefix."""

import base64
import email
import email.policy
import hashlib
import html
import json
import os
import queue
import re
import shutil
import ssl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urljoin, urlsplit

import httpx
import pytest
from aiosmtpd.controller import Controller
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.sync_api import expect

from rayflow import DAG, Client, task
from rayflow.client.execution_api import ExecutionApi
from rayflow.client.tls import TlsError
from rayflow.model.errors import NotFoundError, RayflowError
from tests.browser import CHROMIUM, NO_CHROMIUM, chromium, log_in
from tests.deployment import PASSWORD, Deployment, free_port
from tests.nginx import TRUST_VARIABLES, issue_certificate, needs_nginx, nginx

pytestmark = [pytest.mark.slow, needs_nginx]

PREFIX = "/rayflow"
DAGS = """
import os, pathlib, time
from rayflow import *

class Note(BaseNotifier):
    def notify(self, context):
        Variable.set("link", context["task"].generate_link_to_ui(
            task_instance=context["ti"], options="Reject", params_input={"why": "too slow", "share": 5, "sure": True}
        ))

with DAG("work", is_paused_upon_creation=False, tags=["team"], params={"gate": ""}):
    @task(outlets=[Asset("stock")])
    def make(params):
        print("hello", Variable.get("whom"))
        while params["gate"] and not os.path.exists(params["gate"]):
            time.sleep(0.02)
        pathlib.Path("made.txt").write_text("made")
        return pathlib.Path("made.txt")
    make()

with DAG("alert", is_paused_upon_creation=False):
    BashOperator(task_id="fail", bash_command="echo the cause; false", email="ann@example.com")

with DAG("ask", is_paused_upon_creation=False):
    form = {"why": "", "share": 1, "sure": False}
    ApprovalOperator(task_id="approve", subject="Ship?", params=form, notifiers=Note())

with DAG("distrust", is_paused_upon_creation=False):
    @task(runtime_env={"env_vars": {"SSL_CERT_FILE": "/no/such.pem"}})
    def read():
        return Variable.get("whom")
    read()
"""


def servers(folder, upstream, whole_port, stripping_port, redirecting_port):
    """The block in the docs, the least that a proxy which strips the prefix can be, and one that sends on to HTTPS."""
    page = (Path(__file__).parents[2] / "docs/proxy.md").read_text()
    documented = re.search(r"```nginx\n(.*?)```", page, re.DOTALL)[1].replace("/etc/nginx/tls", str(folder))
    stripping = re.sub(r" *proxy_(set_header|http_version).*\n", "", documented).replace(":8080;", ":8080/;")
    redirect = f"return 301 https://127.0.0.1:{whole_port}$request_uri;"
    return (
        documented.replace("443", f"127.0.0.1:{whole_port}", 1)
        + stripping.replace("443", f"127.0.0.1:{stripping_port}", 1)
        + f"server {{ listen 127.0.0.1:{redirecting_port}; {redirect} }}"
    ).replace("http://127.0.0.1:8080", upstream)


class Mailbox(queue.Queue):
    async def handle_DATA(self, server, session, envelope):
        self.put(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("nginx"), [free_port() for _ in range(3)]
    urls = {"whole": f"https://127.0.0.1:{ports[0]}{PREFIX}", "stripping": f"https://127.0.0.1:{ports[1]}{PREFIX}"}
    return SimpleNamespace(folder=folder, ports=ports, urls=urls, authority=issue_certificate(folder))


@pytest.fixture(scope="module")
def site(front, tmp_path_factory):
    mail = Controller(Mailbox(), "127.0.0.1", free_port())
    site = Deployment(
        tmp_path_factory.mktemp("site"),
        core__executor="LocalExecutor",
        # It is the proxy that tells the server nothing which needs the host of this.
        api__base_url=front.urls["stripping"],
        core__execution_api_server_url=f"{front.urls['whole']}/execution",
        api_auth__max_login_failures=1,
        smtp__smtp_host="127.0.0.1",
        smtp__smtp_port=mail.port,
        smtp__smtp_starttls=False,
    )
    site.environ = {name: value for name, value in site.environ.items() if name not in TRUST_VARIABLES}
    site.environ["SSL_CERT_FILE"], site.mailbox = str(front.authority), mail.handler
    site.write("dags.py", DAGS)
    mail.start()
    with nginx(front.folder, servers(front.folder, site.url, *front.ports), front.ports[0]), site.watched():
        site.call("POST", "/variables", {"key": "whom", "value": "world"})
        site.await_dag("distrust")
        yield site
    mail.stop()


@pytest.fixture(params=["whole", "stripping"])
def url(request, front, site):
    return front.urls[request.param]


@pytest.fixture
def trusting_nobody(monkeypatch, own_home):
    for name in TRUST_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def visitor(front, address="127.0.0.1"):
    trust = ssl.create_default_context(cafile=front.authority)
    return httpx.Client(transport=httpx.HTTPTransport(verify=trust, local_address=address), trust_env=False, timeout=20)


@pytest.fixture
def http(front, site):
    with visitor(front) as client:
        client.headers["Authorization"] = site.http.headers["Authorization"]
        yield client


@pytest.fixture(scope="module")
def browser(front):
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip(NO_CHROMIUM)
    key = x509.load_pem_x509_certificate((front.folder / "server.pem").read_bytes()).public_key()
    pin = base64.b64encode(hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest())
    expect.set_options(timeout=20_000)
    with chromium(f"--ignore-certificate-errors-spki-list={pin.decode()}") as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A test fails if its page logs an error, or asks for anything outside the prefix."""
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: urlsplit(request.url).path.startswith(PREFIX) or errors.append(request.url))
        yield page
        assert errors == []


def test_a_browser_logs_in_triggers_follows_and_logs_out(page, url, tmp_path):
    log_in(page, f"{url}/dags/?q=work")
    assert page.url == f"{url}/dags?q=work"
    (cookie,) = (one for one in page.context.cookies() if "session" in one["name"])
    assert (cookie["path"], cookie["secure"], cookie["httpOnly"]) == (PREFIX, True, True)
    page.get_by_role("button", name="Trigger work").click()
    page.get_by_label("gate").fill(str(tmp_path / "gate"))
    page.locator("dialog").get_by_role("button", name="Trigger", exact=True).click()
    page.locator(".node.running").click()
    expect(page.locator(".lines")).to_contain_text("hello world")
    (tmp_path / "gate").touch()
    expect(page.locator("#state")).to_have_text("success")
    page.get_by_role("button", name="Log out").click()
    page.wait_for_url(f"{url}/login")
    assert not [one for one in page.context.cookies() if "session" in one["name"]]


def test_the_links_in_an_alert_and_in_a_question_lead_to_their_pages(site, front, page):
    failing, asking = site.trigger("alert"), site.trigger("ask")
    link = html.unescape(re.search(r'href="(.*?)"', site.mailbox.get(timeout=60).get_body().get_content())[1])
    assert link.startswith(f"{front.urls['stripping']}/dags/alert/") and front.urls["stripping"] in site.output()
    log_in(page, link)
    expect(page.locator(".lines")).to_contain_text("the cause")
    asking.wait_for("approve", "awaiting_input")
    page.goto(site.get("/variables/link")["value"])
    page.locator("form.question button.primary").click()
    assert (failing.wait(), asking.wait()) == ("failed", "success")
    answer = asking.value("approve")
    assert (answer["chosen_options"], answer["params_input"]) == (
        ["Reject"],
        {"why": "too slow", "share": 5, "sure": True},
    )


def test_every_address_on_every_page_is_under_the_prefix(site, front, http):
    assert site.trigger("work").wait() == "success"
    top = front.urls["whole"]
    waiting, kinds = [f"{top}/"], set()
    for address in waiting:
        reply = http.get(address, headers={"Accept": "text/html"})
        assert reply.is_success, (address, reply.text)
        for name, text in re.findall(
            r'\b(href|src|data-(?:request|preview|also|dialog|stream|url))="([^"#]+)"', reply.text
        ):
            found = urljoin(address, html.unescape(text).rpartition(" ")[2])
            assert found.startswith(f"{top}/"), (address, found)
            # One run, and one choice of each filter, stands for all.
            kind = re.sub(r"manual__[^/?&]*|(?<!tab)=[^&]*", "", found)
            if name in ("href", "src", "data-dialog") and found.count("&") < 3 and kind not in kinds:
                kinds.add(kind)
                waiting.append(found)
    assert all(any(part in kind for kind in kinds) for part in ("/download", "/dialogs/clear", "/assets/1", "/audit"))


def test_redirects_and_the_schema_have_the_prefix(url, http):
    assert http.get(f"{url}/api/v2/dags/?limit=1", follow_redirects=True).url == f"{url}/api/v2/dags?limit=1"
    assert http.get(f"{url}/openapi.json").json()["servers"] == [{"url": PREFIX}]


def test_a_repeated_prefix_does_not_take_a_user_into_the_execution_api(site, http):
    replies = [http.post(f"{site.url}{PREFIX * n}/execution/get_variable", json={"key": "whom"}) for n in range(3)]
    assert [reply.status_code for reply in replies] == [401, 401, 404]


def test_a_wait_gives_its_first_line_while_the_run_goes_on(site, url, http, tmp_path):
    run = site.trigger("work", conf={"gate": str(tmp_path / "gate")})
    with http.stream("GET", f"{url}/api/v2{run.path}/wait?interval=60") as reply:
        lines = map(json.loads, reply.iter_lines())
        assert next(lines)["state"] in ("queued", "running")
        (tmp_path / "gate").touch()
        assert list(lines) == [{"state": "success"}]


def test_a_session_needs_the_public_origin_where_the_browser_does_not_vouch_for_it(url, front):
    def status(origin):
        with visitor(front) as client:
            login = {"username": "admin", "password": PASSWORD}
            return client.post(f"{url}/auth/token?session=true", json=login, headers={"Origin": origin}).status_code

    assert [status(origin) for origin in (url.removesuffix(PREFIX), "https://127.0.0.1:1", "null")] == [201, 403, 403]


def test_wrong_passwords_hold_up_only_the_address_that_sent_them(site, front):
    def status(address, password, **headers):
        with visitor(front, address) as client:
            login = {"username": "admin", "password": password}
            return client.post(f"{front.urls['whole']}/auth/token", json=login, headers=headers).status_code

    assert status("127.0.0.2", "wrong") == 401
    assert status("127.0.0.2", PASSWORD, **{"X-Forwarded-For": "127.0.0.9"}) == 429
    assert status("127.0.0.3", PASSWORD) == 201


def test_the_client_submits_more_than_nginx_takes_by_default(url, front, trusting_nobody, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(front.authority))
    ballast = os.urandom(2**21)
    with DAG("submitted") as dag:
        task(lambda: ballast[::-1], task_id="turn")()
    with Client(url, password=PASSWORD) as client:
        assert client.submit(dag, project=False).result("turn") == ballast[::-1]
        with pytest.raises(NotFoundError):
            client.delete("variables", "a b/c?d#e%f")


@pytest.mark.parametrize("way", ["SSL_CERT_DIR", "RAYFLOW__API__SSL_CA_FILE"])
def test_a_command_trusts_the_authority_that_it_is_given(site, front, way, tmp_path):
    shutil.copy(front.authority, tmp_path)
    subprocess.run(["openssl", "rehash", tmp_path], check=True)
    environ = site.environ | {"SSL_CERT_FILE": "", way: str(tmp_path if way == "SSL_CERT_DIR" else front.authority)}
    command = [sys.executable, "-m", "rayflow", "variables", "get", "whom", "--url", f"{front.urls['stripping']}/"]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert done.stdout == "world\n", done.stderr


def test_a_task_fails_at_once_on_a_certificate_that_it_does_not_trust(site):
    run = site.trigger("distrust")
    assert run.wait() == "failed"
    assert re.search(r"is not trusted: .* SSL_CERT_FILE names /no/such.pem", run.instance("read")["error"])


def test_a_wrong_url_is_named_as_such_and_not_waited_out(site, front, trusting_nobody, monkeypatch):
    def refuses(url, kind, cause):
        with pytest.raises(kind, match=cause):
            Client(url, password=PASSWORD)
        with pytest.raises(kind, match=cause):
            ExecutionApi(f"{url}/execution").get_variable("whom")

    refuses(front.urls["whole"], TlsError, "not trusted.*ssl_ca_file")
    monkeypatch.setenv("SSL_CERT_FILE", str(front.authority))
    refuses(front.urls["whole"].replace("127.0.0.1", "localhost"), TlsError, "mismatch")
    refuses(site.url.replace("http:", "https:"), TlsError, "plain HTTP")
    refuses(front.urls["whole"].removesuffix(PREFIX), RayflowError, "does not lead to Rayflow")
    refuses(f"http://127.0.0.1:{front.ports[2]}{PREFIX}", RayflowError, "redirects to https://")
