import contextlib
import shutil

import pytest

from transformer.tracing.render import render_page

DESKTOP = (1280, 800)
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright  # The other tests must run without it.

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.fail("The browser tests need chromium on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def browse(chromium, tmp_path):
    """Opens a trace's page. The test fails if the page logs or throws anything, or asks for anything but itself."""
    complaints = []

    def open_page(trace, size=DESKTOP):
        path = tmp_path / "trace.html"
        path.write_text(render_page(trace), encoding="utf-8")
        viewport = {"width": size[0], "height": size[1]}
        tab = tabs.enter_context(chromium.new_context(viewport=viewport, offline=True)).new_page()
        tab.set_default_timeout(10_000)
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", complaints.append)
        tab.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
        tab.goto(path.as_uri())
        return tab

    with contextlib.ExitStack() as tabs:
        yield open_page
    assert not complaints
