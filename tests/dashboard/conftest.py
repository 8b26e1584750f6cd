import shutil
from contextlib import ExitStack

import pytest

from tests.dashboard.support import Site

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


# Playwright keeps an event loop running on this thread, so it must not outlast these tests.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    """Fails its test on a script error, a breach of the content policy or a second origin."""
    with browser.new_context() as context:
        page, faults, origins = context.new_page(), [], set()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
    assert faults == []
    assert len(origins) == 1


@pytest.fixture
def host():
    """Serves an ASGI app until the test ends, and gives its address."""
    with ExitStack() as running:
        yield lambda app: running.enter_context(Site(app)).url
