"""One run directory through a series of extensions, with real training."""

import csv
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from mlflow import MlflowClient
from PIL import Image

import histotune
from histotune import cli
from support.loopback import kill_process_tree
from support.waiting import wait_until

pytestmark = pytest.mark.slow

STUDY = """
from histotune import Recipe, Settings, loguniform, main

def study(run, args):
    recipes = [Recipe(model=model, pretrained=False, image_size=32, epochs=2) for model in args.models]
    tuned = run.search("search", recipes, {"lr": loguniform(1e-4, 1e-1)}, trials=5)
    run.test(tuned)
    run.compare("The best against the others", tuned)

main(study, Settings(data="tiles", models="test_resnet", out="run"))
"""
LARGER = ("--trials", "10", "--models", "test_resnet,test_efficientnet")


def write_tiles(directory, seed, tile_count):
    rng = np.random.default_rng(seed)
    for index in range(tile_count):
        (class_directory := directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 200, (32, 32, 3), np.uint8) + np.uint8(10 * (index % 2))
        Image.fromarray(pixels).save(class_directory / f"{index}.png")


def read_summary(run):
    return json.loads((run / "summary.json").read_bytes())


def read_files(directory, *patterns):
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_extensions_train_only_new_trials_and_keep_earlier_results(tmp_path, private_home, capsys):
    (tmp_path / "study.py").write_text(STUDY)
    write_tiles(tmp_path / "tiles", 0, 60)
    write_tiles(tmp_path / "cohort", 1, 20)
    run, options = tmp_path / "run", {"cwd": tmp_path, "env": os.environ | {"RAY_ADDRESS": "local"}, "text": True}
    result_patterns = ("models/*/*", "predictions/*", "trials/*/record.json", "report.html", "summary.json")

    def run_study(*flags):
        result = subprocess.run([sys.executable, "study.py", *flags], capture_output=True, timeout=600, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def read_status():
        assert cli.main(["status", str(run), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run_study()
    first_results = read_files(run, *result_patterns)
    first_records = read_files(run, "trials/*/record.json")
    assert len(first_records) == 5 and "The test set has been used once." in (run / "report.html").read_text("utf-8")

    driver = subprocess.Popen([sys.executable, "study.py", *LARGER], stdout=subprocess.DEVNULL, **options)
    try:
        wait_until(lambda: read_summary(run)["revision"] == 2, "the second revision", 300)
        assert read_status().items() >= {"status": "running", "driver_alive": True, "planned_trial_count": 20}.items()
        wait_until(lambda: len(list(run.glob("trials/*/record.json"))) > 6, "a new trial", 300)
    finally:
        kill_process_tree(driver)
    assert read_status().items() >= {"status": "interrupted", "driver_alive": False, "running_trials": []}.items()
    assert histotune.load(run).classes == ("a", "b")

    assert "resuming" in run_study(*LARGER)
    records = read_files(run, "trials/*/record.json")
    assert len(records) == 20 and records.items() >= first_records.items()
    assert read_files(run / "revisions/1", *result_patterns) == first_results
    assert "The test set has been used 2 times." in (run / "report.html").read_text("utf-8")
    assert not list(run.glob("trials/*/*.safetensors"))

    second_results = read_files(run, "models/*/*", "predictions/*", "trials/*/record.json")
    output = run_study(*LARGER, "--external", "cohort")
    assert output.count(", reused") == 20 and "trained again" not in output
    assert read_files(run, *result_patterns).items() >= second_results.items()
    summary = read_summary(run)
    assert (summary["revision"], len(summary["test_set_uses"])) == (3, 2)
    for model in summary["models"]:
        with (run / f"predictions/{model['name']}@cohort.csv").open(encoding="utf-8-sig") as stream:
            rows = list(csv.DictReader(stream))
        expected = histotune.load(run / "models" / model["name"]).predict(tmp_path / "cohort" / r["path"] for r in rows)
        np.testing.assert_allclose([float(row["p_b"]) for row in rows], expected[:, 1], atol=1e-2)

    client = MlflowClient(f"sqlite:///{next(private_home.rglob('mlflow.db'))}")
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    assert cli.main(["sync", str(run)]) == 0
    mlflow_runs = client.search_runs(experiment_ids)
    studies = {r.data.params["trials"]: r for r in mlflow_runs if r.data.tags["kind"] == "study"}
    assert sorted(studies) == ["10", "null"] and "external/cohort/accuracy" in studies["10"].data.metrics
    for key, expected_count in (("null", 5), ("10", 20)):
        tags = [r.data.tags for r in mlflow_runs if r.data.tags["kind"] == "trial"]
        tags = [tag for tag in tags if tag["histotune.folder"] == studies[key].data.tags["histotune.folder"]]
        assert (len(tags), sum("best" in tag for tag in tags)) == (expected_count, 1)

    # Trial 1 wins a search of one trial. Unless a revision has saved it, its weights are gone.
    saved_ids = {json.loads(text)["trial"] for text in read_files(run, "revisions/*/evaluations/*.json").values()}
    output = run_study("--trials", "1", *LARGER[2:])
    models = read_summary(run)["models"]
    retrained_count = sum(model["trial"] not in saved_ids for model in models)
    assert len(re.findall("#1 is trained again", output)) == retrained_count > 0
    assert read_files(run, "trials/*/record.json") == records and not list(run.glob("predictions/*@cohort.csv"))
