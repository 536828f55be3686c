"""Each zip has a run directory of a released version, with its study file, its tiles and its model's config."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import histotune
from histotune import cli
from histotune.storage.run_directory import RunDirectory
from histotune.tracking import server
from support.leaks import find_leaks, read_mlflow_content, read_report_files

COMPARISON_TITLES = {1: "Tuned against fixed", 2: "Combined against single"}
TRIAL_COUNTS = {1: 3, 2: 9}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format*.zip")), ids=lambda file: file.stem)
def work_directory(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_released_model_reproduces_its_predictions(work_directory):
    run = RunDirectory(work_directory / "released")
    expected = run.read_predictions(next(model.name for model in run.read_summary().models if model.best))
    actual = histotune.load(work_directory / "released").predict(
        work_directory / "tiles" / path for path in expected.paths
    )
    assert np.ptp(expected.probabilities[:, 0]) > 1e-3
    np.testing.assert_allclose(actual, expected.probabilities, atol=1e-5)


def test_released_run_renders_a_report_and_syncs_to_mlflow(work_directory):
    assert cli.main(["report", str(work_directory / "released")]) == 0
    assert cli.main(["sync", str(work_directory / "released")]) == 0
    page = (work_directory / "released" / "report.html").read_text("utf-8")
    summary = RunDirectory(work_directory / "released").read_summary()
    assert COMPARISON_TITLES[summary.format] in page and "JPEG quality 30" in page
    shared = read_report_files(work_directory / "released") | read_mlflow_content(server.create_client())
    assert find_leaks(shared, str(work_directory), "~/", ".png", "dir__") == []


def test_released_run_resumes_without_training(work_directory):
    before = json.loads((work_directory / "released" / "summary.json").read_bytes())
    result = subprocess.run(
        [sys.executable, "study.py", "--out", "released"],
        cwd=work_directory,
        env=os.environ | {"HOME": str(work_directory)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(", reused") == TRIAL_COUNTS[before["format"]] and "Ray" not in result.stdout
    after = json.loads((work_directory / "released" / "summary.json").read_bytes())
    assert after["settings"] == before["settings"]  # They also determine the default run directory.
    for new, old in zip(after["models"], before["models"], strict=True):
        # Format 3 adds scores. For two classes, it gives the positive class's sensitivity and specificity.
        redefined = ("sensitivity", "specificity") if new["positive"] else ()
        assert new.pop("test").items() >= {item for item in old.pop("test").items() if item[0] not in redefined}
        for example in (*new["examples"], *old["examples"]):  # Format 3 has pseudonyms in place of these paths.
            assert example.pop("path").startswith("tile-") == any(example is other for other in new["examples"])
        assert new.items() >= old.items()


@pytest.mark.slow
def test_released_run_is_extended(work_directory):
    """Format 1 gets a second seed. Format 2 has a time budget, so it only takes external data."""
    run = RunDirectory(work_directory / "released")
    before = run.read_summary()
    for path in shutil.copytree(work_directory / "tiles", work_directory / "cohort").rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(path)) // 2).save(path)
    result = subprocess.run(
        [sys.executable, "study.py", "--out", "released", "--external", "cohort"]
        + ["--repeats", "2"] * (before.format == 1),
        cwd=work_directory,
        env=os.environ | {"HOME": str(work_directory), "RAY_ADDRESS": "local"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(", reused") >= TRIAL_COUNTS[before.format] and "trained again" not in result.stdout
    after = run.read_summary()
    assert (after.revision, len(after.test_set_uses)) == (2, 2 if before.format == 1 else 1)
    assert RunDirectory(run.get_path("revisions/1")).read_summary() == before
    new = next(model for model in after.models if model.contender)
    assert len(new.repeats) == (before.format == 1)
    actual = run.read_predictions(f"{new.name}@cohort")
    released_model = histotune.load(run.get_path(f"revisions/1/models/{new.name}"))
    expected = released_model.predict(work_directory / "cohort" / path for path in actual.paths)
    np.testing.assert_allclose(actual.probabilities, expected, atol=1e-4)
