"""With CI=true, tests/conftest.py turns skips into failures."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_call(): pytest.skip("needs the program chromium")
def test_import(): pytest.importorskip("a_missing_module")
@pytest.mark.skipif(True, reason="x86 only")
def test_marker(): pass
@pytest.mark.skipif(True, reason="needs a GPU")
def test_gpu(): pass
def test_shared(shared): pass
"""


@pytest.mark.parametrize(
    ("ci", "expected"), [("true", {"test_call", "test_import", "test_marker", "test_module.py"}), ("", set())]
)
def test_only_ci_fails_on_skips_other_than_gpu_and_shared(tmp_path, ci, expected):
    directory = tmp_path / "checkout" / "tests"
    directory.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("conftest.py"), directory)
    (directory / "test_functions.py").write_text(TESTS)
    (directory / "test_module.py").write_text("import pytest\npytest.importorskip('a_missing_module')")
    command = [sys.executable, "-m", "pytest", "-rfE", "--continue-on-collection-errors"]
    result = subprocess.run(command, cwd=directory, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    assert set(re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?(\S+)", result.stdout, re.MULTILINE)) == expected
    assert result.returncode == bool(expected)
    assert f"{6 - len(expected)} skipped" in result.stdout
