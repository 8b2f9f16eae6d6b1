"""A real Chromium. CHROMIUM names its program, and REQUIRE_CHROMIUM makes its absence a failure."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from replaysvc_client import connect

PROGRAMS = ["chromium", "chromium-browser", "google-chrome"]
# Without these it tries to reach its makers' servers.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


# Not for the session: Playwright runs an event loop in this thread, which other tests would meet.
@pytest.fixture(scope="module")
def browser():
    names = [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else PROGRAMS
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_CHROMIUM") else pytest.skip
        give_up(f"the viewer's tests need Chromium, and PATH has none of: {', '.join(names)}")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def page(browser, server):
    """A tab that may raise no error and break no rule of the security policy."""
    problems = []

    def check(message):
        # Chromium logs each refused request, and the page deals with those itself.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    with browser.new_context(base_url=server.url, color_scheme="light") as context:
        tab = context.new_page()
        tab.on("pageerror", problems.append)
        tab.on("console", check)
        yield tab
    assert problems == []


@pytest.fixture
def client(server):
    with connect(server.url) as opened:
        yield opened
