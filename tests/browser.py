"""A real Chromium, for tests and benchmarks."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.deployment import PASSWORD

CHROMIUM = shutil.which("chromium")
NO_CHROMIUM = "Chromium is not installed, so the web UI is not tested in a browser"


@contextlib.contextmanager
def chromium(*arguments):
    with sync_playwright() as playwright:
        # Chromium's own services would look up their hosts.
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *arguments]
        )


def log_in(page, url="/"):
    page.goto(url)
    page.get_by_label("User name").fill("admin")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Log in").click()
    page.wait_for_selector("#page")
