"""Fixtures for all tests, and the rule that CI fails on a skip."""

import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # On tiny tensors, threads only wait for each other.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ALLOWED_SKIP_REASONS = re.compile(r"^needs a GPU|\.\./shared")


def fail_skip_in_ci(report):
    """With CI=true, turn a skip into a failure, unless it is for a missing GPU or a missing ../shared."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not ALLOWED_SKIP_REASONS.search(reason):
            report.outcome, report.longrepr = "failed", f"CI=true does not allow this skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Isolate each test from the user's runs, caches, tracking server and cluster."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HISTOTUNE_HOME", str(home))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return home


@pytest.fixture(scope="session")
def shared():
    """Return the directory beside the checkout that has the papers' tables and the sample tiles."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs the directory ../shared")
    return directory


@pytest.fixture(scope="module")
def browser():
    """Yield Chromium. The scope is one module, because Playwright keeps an event loop running in this thread."""
    program = shutil.which("chromium")
    if program is None:
        pytest.skip("needs the program chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # No host resolves but that of a test's own server, so the browser cannot make requests of its own either.
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(browser):
    """Yield a function that opens an HTML file offline and returns Playwright's page.

    It fails on a console error, a request for anything but the file, a broken image or a page wider than the window.
    """
    context = browser.new_context(offline=True, viewport={"width": 1100, "height": 900})

    def open_page(path):
        url, errors, tab = Path(path).resolve().as_uri(), [], context.new_page()
        tab.on("console", lambda message: errors.append(message.text))
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("request", lambda request: request.url == url or errors.append(request.url))
        tab.goto(url)
        assert tab.evaluate("[...document.images].filter(image => !image.naturalWidth).map(image => image.alt)") == []
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert errors == []
        return tab

    yield open_page
    context.close()
