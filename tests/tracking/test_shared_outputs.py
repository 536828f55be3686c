"""Plants a patient identifier and a directory name in a run, and searches everything that is meant to be shared."""

import csv
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image

import histotune
from histotune.cli import main
from histotune.core.paths import make_portable_name
from histotune.core.recipes import Recipe
from histotune.data.audit import audit_dataset, render_contact_sheet
from histotune.data.dataset import load_datasets
from histotune.data.options import Reading
from histotune.inference.saved_model import load_classifier, serialize_model
from histotune.models.network import build_network
from histotune.reports.results import RunResults
from histotune.stats.model_comparison import score_model
from histotune.storage.pseudonyms import SECRET_FILE, TABLE_FILE, Pseudonymizer
from histotune.storage.run_directory import RunDirectory
from histotune.tracking import server
from histotune.tracking.sanitize import compute_digest
from support.leaks import find_leaks, read_mlflow_content, read_model_files, read_report_files
from support.run_builder import RunBuilder

PATIENT, DIRECTORY = "Quimby", "oncology_ward"
JPEG_PREFIX = b"data:image/jpeg"


def write_dataset(root):
    """Write a manifest's tiles with one unreadable file, whose name an audit quotes."""
    lines = ["path,label,patient", f"{PATIENT} Jo broken.png,a,{PATIENT} 0"]
    for index in range(48):
        path = f"{PATIENT} {index // 4}/{index}.png"
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(index).integers(0, 255, (32, 32, 3), np.uint8)).save(root / path)
        lines.append(f"{path},{'ab'[index % 2]},{PATIENT} {index // 4}")
    (root / f"{PATIENT} Jo broken.png").write_bytes(b"no image")
    (root / "tiles.csv").write_text("\n".join(lines))
    return str(root / "tiles.csv")


def write_backbone(path):
    path.mkdir(parents=True)
    config = {"architecture": "test_resnet", "pretrained_cfg": timm.get_pretrained_cfg("test_resnet").to_dict()}
    (path / "config.json").write_text(json.dumps(config))
    return f"local-dir:{path}"


def rename_model(run, old_name, new_name):
    for path in list(run.path.glob(f"*/{old_name}*")):
        path.rename(path.with_name(path.name.replace(old_name, new_name)))
    run.update_summary(models=tuple(replace(m, name=new_name) if m.name == old_name else m for m in run.summary.models))


@pytest.fixture(scope="module")
def planted_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab") / DIRECTORY
    source, external_name = write_dataset(root / "data"), f"{PATIENT} 3"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HISTOTUNE_HOME", str(root / "home"))
        (dataset,), _ = load_datasets([source], [], Reading(skip_unreadable=True), 42)
        audit, contact_sheet = audit_dataset(dataset), render_contact_sheet(dataset)
    assert PATIENT in " ".join(audit.notes)
    models = [write_backbone(root / parent / "uni") for parent in ("old", "new")]
    settings = {"seed": 42, "models": models, "weights": dict.fromkeys(models, "random"), "table": source}
    run = RunBuilder(root / "run", "ab", settings=settings, group_prefix=f"{PATIENT} ")
    run.add_dataset(external_name, summary_field="external", split="external")
    run.add_dataset("tiles", source=source, groups=12, split="group").directory.write_audit(audit, contact_sheet)
    names = [make_portable_name(model) for model in models]
    for model, name, error_count in zip(models, names, (5, 30), strict=True):
        rename_model(run, run.add_model(model, "tiles", error_count), name)
    error = f"Cannot read {root}/data/{PATIENT} 1/4.png: I/O error. It belongs to {PATIENT} 1."
    run.add_trial(f"{models[0]} #1", "tiles", "failed", point={"model": models[0]}, error=error)
    run.directory.write_file("trials.csv", f"model,name,table\n{models[0]},{models[0]} #1,{source}\n".encode())
    run.add_comparisons(tuple(names)).update_summary(status="failed", ended=1.8e9, error=error)
    network = build_network(Recipe(model=models[0], pretrained=False, image_size=32), 2)
    for file_name, content in serialize_model(network, "ab", None).items():
        run.directory.write_file(f"models/{names[0]}/{file_name}", content)
    assert main(["report", str(run.path)]) == 0
    return run


def sync_and_read(run_path):
    assert main(["sync", str(run_path)]) == 0
    return read_mlflow_content(server.create_client())


def get_artifact(content, file_name):
    (artifact,) = (value for name, value in content.items() if name.endswith(f"/{file_name}"))
    return artifact


def test_report_has_no_identifier_or_directory(planted_run):
    content = read_report_files(planted_run.path)
    assert find_leaks(content, PATIENT, DIRECTORY) == []
    page = content["report.html"].decode()
    for expected in ("local-dir:uni+2", "Skipped 1 unreadable file (listed in", "&lt;path&gt;: I/O error", "dataset-"):
        assert expected in page


def test_saved_model_has_no_directory_and_loads(planted_run):
    files = {name.rpartition("/")[2]: content for name, content in read_model_files(planted_run.path).items()}
    assert find_leaks(files, PATIENT, DIRECTORY) == []
    assert load_classifier(planted_run.path).recipe.model.endswith("uni")


def test_mlflow_has_no_identifier_directory_or_secret(planted_run, make_study):
    content = sync_and_read(planted_run.path)
    assert find_leaks(content, PATIENT, DIRECTORY, (planted_run.path / SECRET_FILE).read_text()) == []
    assert get_artifact(content, "report.html") == (planted_run.path / "report.html").read_bytes()
    assert get_artifact(content, "model.safetensors") and b"local-dir:uni #1" in get_artifact(content, "trials.csv")
    assert b"/" not in get_artifact(content, "requirements.txt") and b"signature" in get_artifact(content, "MLmodel")
    assert any(b"dataset-" in value for name, value in content.items() if name.endswith("/datasets"))
    assert find_leaks(content, str(Path.home()), str(Path(histotune.__file__).parent), sys.prefix) == []


def test_pseudonym_table_joins_the_report_to_the_predictions(planted_run):
    identifiers = dict(csv.reader((planted_run.path / TABLE_FILE).read_text().splitlines()))
    rows = list(csv.reader((planted_run.path / "tables/groups-tiles.csv").read_text().splitlines()))[1:]
    stored = score_model(planted_run.directory.read_predictions(planted_run.summary.models[0].name), "stored")
    assert {identifiers[row[0]]: float(row[2]) for row in rows} == {s.group: s.accuracy for s in stored.groups}
    assert rows == sorted(rows)
    results = RunResults(planted_run.directory, planted_run.summary)
    assert results.compute_scores(results.summary.models[0].name).mcc_ci == stored.mcc_ci
    assert identifiers[results.summary.models[0].examples[0].path] == planted_run.summary.models[0].examples[0].path


def test_pseudonyms_depend_on_the_secret_of_the_run(tmp_path):
    first, again, other = (Pseudonymizer(RunDirectory(tmp_path / name)).make_pseudonym("group", "P1") for name in "aab")
    assert first == again != other


@pytest.mark.parametrize(("requested", "expected"), [("", False), ("0", False), ("1", True)])
def test_remote_server_gets_tile_images_only_on_request(planted_run, make_study, monkeypatch, requested, expected):
    monkeypatch.setattr(server, "is_local_store", lambda: False)
    monkeypatch.setenv("HISTOTUNE_MLFLOW_TILE_IMAGES", requested)
    report = get_artifact(sync_and_read(planted_run.path), "report.html")
    assert (JPEG_PREFIX in report) == expected and b"data:image/svg" in report


@pytest.mark.parametrize(
    ("uri", "expected"),
    [("", True), ("sqlite:///own.db", True), ("http://127.0.0.1:5000", False), ("postgresql://db/mlflow", False)],
)
def test_only_sqlite_is_a_local_store(monkeypatch, uri, expected):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert server.is_local_store() == expected


def test_sync_redacts_the_files_and_the_tag_of_histotune_0_2(planted_run, make_study, tmp_path):
    path = shutil.copytree(planted_run.path, tmp_path / DIRECTORY / "run")
    (path / "report.html").write_text(f"<p>{PATIENT}")
    next(path.glob("models/*/model.json")).write_text(
        json.dumps({"classes": ["a", "b"], "recipe": {"model": f"local-dir:{path}/uni"}})
    )
    client, digest = server.create_client(), compute_digest(planted_run.summary.id)
    tags = {"histotune.folder": digest, "histotune.key": compute_digest((digest, "study")), "run_folder": str(path)}
    experiment_id = client.create_experiment(planted_run.summary.study, server.get_artifact_root())
    run_id = client.create_run(experiment_id, tags=tags).info.run_id
    for _ in range(2):  # The second sync must find the run without `run_folder`.
        content = sync_and_read(path)
        assert find_leaks(content, PATIENT, DIRECTORY) == []
        assert get_artifact(content, "report.html") == content[f"{run_id}/report.html"]
