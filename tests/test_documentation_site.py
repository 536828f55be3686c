"""The documentation site builds in strict mode, works without a network, and can be searched for standard terms."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import histotune

ROOT = Path(__file__).parents[1]
ORIGIN = "http://site.test/"


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("documentation")
    for name in ("docs", "platform"):
        shutil.copytree(ROOT / name, directory / name)
    shutil.copy(ROOT / "zensical.toml", directory)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return directory / "site"


@pytest.fixture
def site_page(browser, site_directory):
    """Yield a browser page that loads `ORIGIN` from the built site, and fail on a request for anything else."""
    unexpected_urls = []

    def serve_file(route):
        url = route.request.url
        file = site_directory / url.removeprefix(ORIGIN).partition("?")[0]
        file = file / "index.html" if file.is_dir() else file
        if url.startswith(ORIGIN) and file.is_file():
            route.fulfill(path=file)
        else:
            unexpected_urls.append(url)
            route.abort()

    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.route("**/*", serve_file)
        yield context.new_page()
    assert unexpected_urls == []


def test_every_page_is_in_the_navigation_and_loads_offline(site_page):
    for file in sorted((ROOT / "docs").glob("*.md")):
        assert f'"{file.name}"' in (ROOT / "zensical.toml").read_text("utf-8")
        site_page.goto(ORIGIN + ("" if file.stem == "index" else f"{file.stem}/"), wait_until="networkidle")


def test_reference_has_every_public_name(site_directory):
    html = (site_directory / "reference/index.html").read_text("utf-8")
    names = [*histotune.__all__, "Run.search", "Stage.best", "Classifier.predict"]
    assert [name for name in names if f'.{name}"' not in html] == []


@pytest.mark.parametrize(
    "term", ["learning rate", "test-time augmentation", "successive halving", "warm-up", "nested cross-validation"]
)
def test_standard_term_has_a_section(term):
    lines = [line.lower() for file in (ROOT / "docs").glob("*.md") for line in file.read_text("utf-8").splitlines()]
    assert any(line.startswith("##") and term in line for line in lines)
