import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import histotune
from histotune.core import records
from histotune.core.errors import HistotuneError
from histotune.core.recipes import Recipe
from histotune.inference.saved_model import serialize_model
from histotune.models.network import build_network
from histotune.tracking import server
from histotune.tracking.mirror import Mirror, sync_run

TILES = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8).repeat(10, 1).repeat(10, 2)


def save_model(study, row, name, mcc, **changes):
    """Save weights that depend on the trial of `row` as `models/NAME`, and return the tested model."""
    network = build_network(Recipe(model="test_efficientnet", pretrained=False, image_size=32, depth=1), 2)
    generator = torch.Generator().manual_seed(int(row.trial, 16) % 2**32)
    torch.nn.init.normal_(network.head.classes.weight, std=0.1, generator=generator)
    for file_name, content in serialize_model(network, ("a", "b"), 20.0).items():
        study.directory.write_file(f"models/{name}/{file_name}", content)
    fields = {field: getattr(row, field) for field in ("dataset", "stage", "model", "trial", "hyperparameters")}
    fields |= {"validation": {"mcc": 0.5}, "test": {"mcc": mcc, "accuracy": 0.875}, "contender": True, "best": False}
    fields |= {"ms_per_tile": 2, "parameters": 9, "trainable_parameters": 9}
    return records.TestedModel(name=name, label=name, **fields | changes)


def finish_with_two_models(study):
    winner = save_model(study, study.add_trial("#1"), "winner", 0.75, best=True, external={"7k": {"mcc": 0.5}})
    worse = save_model(study, study.add_trial("#2"), "lr0.1", 0.25)
    study.finish(models=(worse, winner))
    return winner, worse


def get_logged_models():
    client = server.create_client()
    models = client.search_logged_models([experiment.experiment_id for experiment in client.search_experiments()])
    by_trial = {bytes.fromhex(model.tags["histotune.trial"]).decode(): model for model in models}
    assert len(by_trial) == len(models), "duplicate logged models"
    return by_trial


def get_output_ids(run):
    return [output.model_id for output in server.create_client().get_run(run.info.run_id).outputs.model_outputs]


@pytest.fixture
def load_pyfunc(study, monkeypatch):
    """A function that loads a model URI from the embedded database."""
    server.initialize_mlflow()
    import mlflow.pyfunc

    def load_model(uri):
        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", server.get_tracking_uri())
            return mlflow.pyfunc.load_model(uri)

    return load_model


@pytest.fixture
def uploaded_weights(study, monkeypatch):
    """A list that records the id of a logged model whenever its weights are uploaded."""
    model_ids, client_class = [], type(server.create_client())
    upload = client_class.log_model_artifacts

    def record_upload(client, model_id, directory):
        model_ids.extend(model_id for _ in Path(directory).glob("*.safetensors"))
        upload(client, model_id, directory)

    monkeypatch.setattr(client_class, "log_model_artifacts", record_upload)
    return model_ids


def test_saved_models_are_logged_with_signature_requirements_and_trial(study, load_pyfunc, private_home, tmp_path):
    winner, worse = finish_with_two_models(study)
    alias = replace(winner, name="alias", label="alias", best=False)
    pooled = replace(worse, name="pooled", folds=(worse.name,))
    study.finish(models=(alias, pooled, worse, winner))
    sync_run(study.directory)
    runs, models = study.get_mlflow_runs(), get_logged_models()
    assert {trial: (m.name, m.status, m.tags["tested_as"], m.tags.get("best")) for trial, m in models.items()} == {
        "#1": ("winner", "READY", "winner, alias", "true"),
        "#2": ("lr0_1", "READY", "lr0.1", None),
    }
    assert len(list(private_home.rglob("*.safetensors"))) == 2
    model, trial = models["#1"], runs["[best] search: #1"]
    assert (model.source_run_id, get_output_ids(trial)) == (trial.info.run_id, [model.model_id])
    assert {m.key: m.value for m in model.metrics}["test_mcc"] == 0.75 and model.params["lr"] == "0.0001"
    assert {(m.dataset_name, m.dataset_digest) for m in model.metrics if m.key == "test_mcc"} == {("demo", "f0")}
    assert runs["run"].data.tags["best_model_uri"] == model.model_uri
    for key in ("val_mcc", "test_mcc"):
        assert len(server.create_client().get_metric_history(trial.info.run_id, key)) == 1

    expected, loaded = histotune.load(study.directory.location), load_pyfunc(model.model_uri)
    table = loaded.predict(TILES)
    assert loaded.metadata.get_output_schema().input_names() == list(table.columns) == ["predicted", "p_a", "p_b"]
    assert loaded.metadata.get_input_schema().inputs[0].shape == (-1, -1, -1, 3)
    np.testing.assert_allclose(table[["p_a", "p_b"]], expected.predict(TILES), atol=1e-6)
    matched = expected.predict(TILES, mpp=1.0)
    assert abs(matched - expected.predict(TILES)).max() > 1e-3
    np.testing.assert_allclose(loaded.predict(TILES, {"mpp": 1.0})[["p_a", "p_b"]], matched, atol=1e-6)
    ragged = np.array([TILES[0], TILES[1, :32]], dtype=object)
    np.testing.assert_allclose(loaded.predict(ragged)[["p_a", "p_b"]], expected.predict(list(ragged)), atol=1e-6)

    (directory,) = private_home.rglob(f"{model.model_id}/artifacts")
    *pins, wheel = (directory / "requirements.txt").read_text().split()
    assert f"torch=={torch.__version__.partition('+')[0]}" in pins
    with zipfile.ZipFile(directory / wheel) as archive:
        package = Path(histotune.__file__).parent
        files = {path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}
        assert {f"histotune/{path.relative_to(package)}" for path in files} <= set(archive.namelist())
        assert b"Requires-Dist: safetensors" in archive.read(f"histotune-{histotune.__version__}.dist-info/METADATA")


@pytest.mark.parametrize("method", ["create_logged_model", "finalize_logged_model", "log_outputs"])
def test_sync_resumes_after_a_lost_response_without_duplicates(study, uploaded_weights, monkeypatch, method):
    finish_with_two_models(study)
    client_class, mirror = type(server.create_client()), Mirror(study.directory)
    original = getattr(client_class, method)

    def lose_response(*args, **kwargs):
        if method != "finalize_logged_model":  # That request is lost instead, so the model stays pending.
            original(*args, **kwargs)
        raise TimeoutError

    with monkeypatch.context() as patch, pytest.raises(HistotuneError):
        patch.setattr(client_class, method, lose_response)
        mirror.send_updates(driver_exited=True)
    mirror.send_updates(driver_exited=True)
    models = get_logged_models()
    assert sorted(uploaded_weights) == sorted(model.model_id for model in models.values())
    assert [model.status for model in models.values()] == ["READY"] * 2
    assert get_output_ids(study.get_mlflow_runs()["[best] search: #1"]) == [models["#1"].model_id]


def test_names_tags_and_scores_follow_an_extended_study(study, uploaded_weights, load_pyfunc):
    _, worse = finish_with_two_models(study)
    sync_run(study.directory)
    first_predictions = histotune.load(study.directory.location).predict(TILES)

    study.update_summary(status="running", ended=None, settings={"seed": 42, "models": ["a", "b", "c"]})
    winner = save_model(study, study.add_trial("#3"), "winner", 0.625, best=True)
    Mirror(study.directory).send_updates(driver_exited=False)
    study.finish(models=(worse, winner))
    sync_run(study.directory)
    runs, models = study.get_mlflow_runs(), get_logged_models()
    assert set(runs) == {"run", "search: #1", "search: #2", "[best] search: #3"}
    assert [name for name, run in runs.items() if "best" in run.data.tags] == ["[best] search: #3"]
    assert {trial: (m.tags.get("best"), m.tags.get("superseded")) for trial, m in models.items()} == {
        "#1": (None, "true"),
        "#2": (None, None),
        "#3": ("true", None),
    }
    data = runs["run"].data
    assert data.metrics["test_mcc"] == 0.625 and np.isnan(data.metrics["external/7k/mcc"])
    assert (data.tags["best_model_uri"], data.tags["current.models"]) == (models["#3"].model_uri, '["a", "b", "c"]')
    assert len(uploaded_weights) == 3
    second_predictions = histotune.load(study.directory.location).predict(TILES)
    assert abs(first_predictions - second_predictions).max() > 1e-3
    for trial, expected in (("#1", first_predictions), ("#3", second_predictions)):
        np.testing.assert_allclose(
            load_pyfunc(models[trial].model_uri).predict(TILES)[["p_a", "p_b"]], expected, atol=1e-6
        )


def test_replaced_row_loses_its_best_mark_and_regains_it(study):
    for trial in ("aa", "bb", "aa"):
        study.finish(models=(save_model(study, study.add_trial("x", trial=trial), "x", 0.5, best=True),))
        sync_run(study.directory)
    runs = study.get_mlflow_runs()
    assert {name: tuple(map(run.data.tags.get, ("trial", "best", "superseded"))) for name, run in runs.items()} == {
        "run": (None, None, None),
        "[best] search: x": ("aa", "true", None),
        "search: x (superseded)": ("bb", None, "true"),
    }


def test_files_that_another_trial_has_replaced_are_not_logged(study):
    winner, _ = finish_with_two_models(study)
    fields = {"test": {}, "ms_per_tile": 1, "parameters": 1, "trainable_parameters": 1}
    study.directory.write_evaluation(winner.name, records.Evaluation(trial="other", **fields))
    sync_run(study.directory)
    assert set(get_logged_models()) == {"#2"}


def follow_link(tab, name):
    """Click a link that MLflow opens in a new tab, and return that tab."""
    with tab.context.expect_page() as opened:
        tab.get_by_role("link", name=name, exact=True).first.click()
    return opened.value


def test_browser_leads_from_the_study_to_its_best_model_and_registers_it(study, browser, load_pyfunc):
    finish_with_two_models(study)
    sync_run(study.directory)
    command = [sys.executable, "-m", "histotune", "ui", "--port", "0"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui,
        browser.new_context(viewport={"width": 1900, "height": 1000}) as context,
    ):
        try:
            context.set_default_timeout(120_000)
            tab = context.new_page()
            tab.goto(re.search(r"http://\S+", ui.stdout.readline())[0])
            tab.get_by_role("gridcell", name="0.75", exact=True).wait_for()
            tab.get_by_role("link", name="run", exact=True).click()
            tab.get_by_text("Test scores: MCC 0.7500, accuracy 0.8750").wait_for()
            tab = follow_link(tab, "Best trial")
            tab.get_by_role("heading", name="[best] search: #1").wait_for()
            tab = follow_link(tab, "winner")
            tab.get_by_role("button", name="Register model").click()
            dialog = tab.get_by_role("dialog")
            dialog.get_by_role("combobox").click()
            tab.get_by_text("Create New Model", exact=True).click()
            dialog.get_by_placeholder("Input a model name").fill("tissue")
            with tab.expect_response("**/model-versions/create") as response:
                dialog.get_by_role("button", name="Register", exact=True).click()
            assert response.value.ok
        finally:
            ui.kill()
    table = load_pyfunc("models:/tissue/1").predict(TILES)
    np.testing.assert_allclose(
        table[["p_a", "p_b"]], histotune.load(study.directory.location).predict(TILES), atol=1e-6
    )
