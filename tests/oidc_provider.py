"""A real OpenID Connect provider on loopback: the certified npm package oidc-provider."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deployment import eventually
from tests.nginx import is_listening

# npm puts it here, if it is given the virtual environment as its prefix.
PACKAGE = Path(sys.prefix, "node_modules/oidc-provider/lib/index.js")
needs_provider = pytest.mark.skipif(not (PACKAGE.exists() or os.environ.get("CI")), reason="No oidc-provider")
CLIENT_ID, CLIENT_SECRET = "rayflow", "the-secret-of-the-client"

# Its own pages for development take any password, and the name that is typed is the subject.
PROGRAM = """
import { readFileSync } from "node:fs";
const [library, port, people, client] = process.argv.slice(1);
const { default: Provider } = await import(library);
new Provider(`http://127.0.0.1:${port}`, {
  clients: [JSON.parse(client)],
  pkce: { required: () => true },
  claims: { openid: ["sub"], profile: ["preferred_username", "groups"], email: ["email"] },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...JSON.parse(readFileSync(people))[sub] }) }),
}).listen(Number(port), "127.0.0.1");
"""


class Provider:
    def __init__(self, folder, port):
        self.url, self._port, self._folder = f"http://127.0.0.1:{port}", port, folder
        self._people = {}

    def says(self, subject, name, *groups):
        self._people[subject] = {"preferred_username": name, "groups": groups}
        (self._folder / "people.json").write_text(json.dumps(self._people))

    @contextlib.contextmanager
    def running(self, redirect_uri):
        client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "redirect_uris": [redirect_uri]}
        arguments = [PACKAGE.as_uri(), str(self._port), self._folder / "people.json", json.dumps(client)]
        log = self._folder / "provider.log"
        with (
            log.open("w") as output,
            subprocess.Popen(
                ["node", "--input-type=module", "-e", PROGRAM, *arguments], stdout=output, stderr=output
            ) as node,
        ):
            try:
                eventually(lambda: is_listening(self._port) or node.poll() is not None)
                assert node.poll() is None, log.read_text()
                yield self
            finally:
                node.kill()


def sign_in(page, subject):
    """Fill in the provider's pages, once a browser with no session there is on its way to them."""
    page.locator("[name=login]").fill(subject)
    page.locator("[name=password]").fill("any")
    page.get_by_role("button", name="Sign-in").click()
    page.get_by_role("button", name="Continue").click()
