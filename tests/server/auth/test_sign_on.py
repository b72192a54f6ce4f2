"""Single sign-on at a real provider, in Chromium, through nginx and under a prefix."""

import contextlib
import json
import re
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from rayflow import Client
from rayflow.model.errors import InvalidError, UnauthorizedError
from rayflow.model.login_codes import code_for
from rayflow.server.auth import oidc
from rayflow.settings import Oidc
from tests.browser import CHROMIUM, NO_CHROMIUM, chromium
from tests.deployment import PASSWORD, environment, free_port
from tests.nginx import needs_nginx, nginx
from tests.oidc_provider import CLIENT_ID, CLIENT_SECRET, Provider, needs_provider, sign_in
from tests.server.site import Site

pytestmark = [pytest.mark.slow, needs_provider, needs_nginx, pytest.mark.skipif(not CHROMIUM, reason=NO_CHROMIUM)]


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres):
    folder, port = tmp_path_factory.mktemp("sign_on"), free_port()
    provider, public = Provider(folder, free_port()), f"http://127.0.0.1:{port}/rayflow"
    rules = {"issuer": provider.url, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    rules |= {"admins": "platform", "submitters": "ml-vision, ml-speech", "viewers": "staff"}
    rules["teams"] = json.dumps({"ml-vision": "vision", "ml-speech": "speech"})
    settings = {f"oidc__{key}": value for key, value in rules.items()}
    with (
        provider.running(f"{public}/login/callback"),
        Site(folder, postgres.new_database(), api__base_url=public, **settings) as site,
        nginx(folder, f"server {{ listen 127.0.0.1:{port}; location /rayflow/ {{ proxy_pass {site.url}; }} }}", port),
    ):
        site.provider, site.public = provider, public
        for team in ("vision", "speech"):
            site.call("PUT", f"/teams/{team}", {"gpus": 1})
        yield site


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def new_page(browser):
    """Each page is in a browser that has no cookies."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(browser.new_context())).new_page()


def signed_in(site, page, subject, path="/"):
    page.goto(site.public + path)
    page.get_by_role("link", name="Use single sign-on").click()
    sign_in(page, subject)
    page.wait_for_url(f"{site.public}/**")
    return page


def me(site, page):
    reply = page.request.get(f"{site.public}/api/v2/auth/me")
    return tuple(reply.json().values()) if reply.ok else reply.status


def test_each_login_takes_the_role_and_the_team_from_the_claims(site, new_page):
    site.provider.says("1", "ann", "ml-speech", "ml-vision")
    first = signed_in(site, new_page(), "1", "/pools?search=def")
    assert first.url == f"{site.public}/pools?search=def"
    assert me(site, first) == ("ann", "operator", True, "vision")
    site.provider.says("1", "renamed", "staff")
    signed_in(site, new_page(), "1")
    assert me(site, first) == ("ann", "viewer", False, None)
    site.provider.says("1", "ann", "alumni")
    expect(signed_in(site, new_page(), "1").locator("#refusal")).to_contain_text("ann is in no group that may use")
    assert me(site, first) == 401
    assert "a password would let them past it" in site.http.patch("/users/ann", json={"password": PASSWORD}).text
    assert site.http.post(f"{site.url}/auth/token", json={"username": "ann", "password": ""}).status_code == 401


def test_an_identity_takes_over_no_other_account(site, new_page):
    site.call("POST", "/users", {"username": "local", "password": PASSWORD})
    for name in ("admin", "local"):
        site.provider.says("2", name, "platform")
        page = signed_in(site, new_page(), "2")
        expect(page.locator("#refusal")).to_contain_text("is that of another account")
        assert me(site, page) == 401
    assert {user["username"]: user["role"] for user in site.get("/users")["users"]}["local"] == "viewer"


def code_from(site, page, address, subject):
    """Sign in at an address of the provider, and return the query that it sends the browser back with."""
    page.goto(address)
    with page.expect_request(f"{site.public}/login/callback?*") as sent:
        sign_in(page, subject)
    return parse_qs(urlsplit(sent.value.url).query)


def test_an_answer_counts_only_in_the_browser_that_asked_and_leads_only_to_an_own_page(site, new_page):
    site.provider.says("3", "bo", "staff")
    with httpx.Client(base_url=site.public, trust_env=False) as asker:
        address = asker.get("/login/sso", params={"next": "//127.0.0.1:1/rayflow/"}).headers["location"]
        answer = code_from(site, other := new_page(), address, "3")
        expect(other.locator("#refusal")).to_contain_text("was not begun in this browser")
        assert asker.get("/login/callback", params=answer | {"state": "another"}).status_code == 401
        cookies = httpx.Cookies(asker.cookies)
        assert asker.get("/login/callback", params=answer).headers["location"] == "/rayflow/"
        asker.cookies = cookies
        assert "invalid_grant" in asker.get("/login/callback", params=answer).text


def test_a_token_with_another_nonce_is_refused(site, new_page):
    site.provider.says("3", "bo", "staff")
    rules = Oidc(site.provider.url, CLIENT_ID, CLIENT_SECRET, viewers=["staff"])
    callback, verifier = f"{site.public}/login/callback", "v" * 43
    answer = code_from(site, new_page(), oidc.authorization_url(rules, callback, "state", "one", verifier), "3")
    with pytest.raises(UnauthorizedError, match=r"ID token is not valid.*nonce"):
        oidc.verified_claims(rules, callback, answer["code"][0], "another", verifier, ())


def test_a_command_line_is_logged_in_from_a_browser_elsewhere(site, new_page, own_home):
    site.provider.says("4", "cy", "ml-speech")
    command, environ = [sys.executable, "-m", "rayflow"], environment(own_home) | {"RAYFLOW_HOME": str(own_home)}
    with subprocess.Popen(
        [*command, "login", site.public, "--no-browser"], env=environ, stderr=subprocess.PIPE, text=True
    ) as login:
        try:
            address, code = (login.stderr.readline().split()[-1] for _ in range(2))
            (page := new_page()).goto(address)
            for typed in ("0000-0000-0000", code.lower()):
                page.get_by_label("The code").fill(typed)
                page.get_by_role("button", name="Continue").click()
                if typed != code.lower():
                    expect(page.get_by_role("alert")).to_contain_text("not a code from rayflow login")
            sign_in(page, "4")
            expect(page.locator("#confirmed")).to_contain_text("cy")
            assert login.wait(30) == 0
        finally:
            login.kill()
    with Client(site.public) as client:
        assert client.request(dict, "GET", "/api/v2/auth/me")["team"] == "speech"
        subprocess.run([*command, "logout", site.public], env=environ, check=True)
        with pytest.raises(UnauthorizedError):
            client.dags()
    with pytest.raises(InvalidError, match=re.escape(f"rayflow login {site.public}")):
        Client(site.public)


def test_a_code_is_confirmed_only_from_the_servers_own_page(site):
    foreign = {"Origin": "http://127.0.0.1:1"}
    assert (
        site.http.post(f"{site.public}/login/command", json={"code": code_for("a")}, headers=foreign).status_code == 403
    )
    assert site.http.post(f"{site.public}/auth/token/command", json={"secret": "a"}).json() == {}
