"""Opening a page in headless Chromium. Import the `browser` fixture, and call `visit`."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest

from tests.db.postgres import skip_or_fail

PHONE, DESKTOP = 360, 1280

# With these, Chromium itself asks nothing of the network.
_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def chromium():
    """Skips the test where there is none."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        skip_or_fail("Chromium is not on PATH; install the package `chromium`")
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=list(_FLAGS))
        try:
            yield launched
        finally:
            launched.close()


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, which other modules must not meet."""
    with chromium() as launched:
        yield launched


@dataclass
class Visit:
    page: Any
    requests: list[str] = field(default_factory=list)  # the page's own included
    complaints: list[str] = field(default_factory=list)  # console errors, exceptions and dialogs

    def overflow_px(self, width):
        """How far the page would scroll sideways in a window of that width."""
        self.page.set_viewport_size({"width": width, "height": 800})
        return self.page.evaluate("document.documentElement.scrollWidth - window.innerWidth")


@contextmanager
def visit(browser, url, **options):
    """`options` are Playwright's for a context, such as `extra_http_headers`."""
    context = browser.new_context(**{"viewport": {"width": DESKTOP, "height": 800}} | options)
    try:
        seen = Visit(context.new_page())

        def on_console(message):
            if message.type in ("error", "warning"):
                seen.complaints.append(message.text)

        def on_dialog(dialog):
            seen.complaints.append(f"a dialog: {dialog.message}")
            dialog.dismiss()

        seen.page.on("request", lambda request: seen.requests.append(request.url))
        seen.page.on("pageerror", lambda error: seen.complaints.append(str(error)))
        seen.page.on("console", on_console)
        seen.page.on("dialog", on_dialog)
        seen.page.goto(url)
        yield seen
    finally:
        context.close()
