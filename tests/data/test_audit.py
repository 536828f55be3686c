import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from histotune.cli import main
from histotune.data.audit import SHRINKAGE, audit_dataset, classify_by_color, render_contact_sheet


def paint_tiles(root, tiles, colors):
    for path, label in zip(tiles.paths, tiles.labels, strict=True):
        image = Image.new("RGB", (8, 8), colors[label])
        image.putpixel((0, 0), (int(path[2:4]), int(label), 0))
        image.save(root / path)


def test_check_reports_counts_and_duplicates(make_source, write_tile, capsys):
    root = make_source([f"{label}/s{slide}" for label in "ab" for slide in range(3)], 2)
    shutil.copy(root / "a/s0/00.png", root / "a/s0/copy.png")
    Image.open(root / "b/s1/01.png").rotate(90).save(root / "b/s1/turned.tif")
    write_tile(root / "b/s2/wide.png", (12, 8))
    (root / "a/s1/bad.png").touch()
    (root / "notes.txt").touch()
    assert main(["data", "check", str(root), "--json"]) == 2
    assert "a/s1/bad.png: empty" in capsys.readouterr().err
    assert main(["data", "check", str(root), "--json", "--skip-unreadable"]) == 0
    audit = json.loads(capsys.readouterr().out)
    expected = {
        "tiles": 15,
        "classes": {"a": 7, "b": 8},
        "groups": 3,
        "skipped": 1,
        "duplicates": 2,
        "by_group": {"s0": {"a": 3, "b": 2}, "s1": {"a": 2, "b": 3}, "s2": {"a": 2, "b": 3}},
        "sizes": {"8×8": 14, "12×8": 1},
        "formats": {"PNG RGB": 14, "TIFF RGB": 1},
        "skipped_files": {"a/s1/bad.png": "empty"},
        "ignored_files": ["notes.txt"],
        "exact_copies": [["a/s0/00.png", "a/s0/copy.png"]],
        "turned_copies": [["b/s1/01.png", "b/s1/turned.tif"]],
        "leaks": {},
    }
    assert {key: audit[key] for key in expected} == expected
    assert "mixed sizes" in audit["notes"][0] and "Non-square" in audit["notes"][1]


def test_check_prints_names_verbatim_and_does_not_overwrite(make_source, capsys, tmp_path):
    command = ["data", "check", str(make_source([":smile:", "[bold]x"])), "--sheet", str(tmp_path / "s.jpg")]
    assert main(command) == 0
    output = capsys.readouterr().out
    assert "[bold]x" in output and ":smile:" in output and "--group" in output
    assert Image.open(tmp_path / "s.jpg").format == "JPEG"
    assert main(command) == 2


def test_split_by_tile_reports_its_leaks(make_source, load_dataset):
    audit = audit_dataset(load_dataset(make_source(["a/s0", "b/s1"]), split="tile"))
    assert audit.leaks == dict.fromkeys(["s0", "s1"], ("train", "val", "test"))
    assert "2 of 2" in audit.notes[0]


def test_color_baseline_and_contact_sheet_exclude_test_tiles(make_source, load_dataset):
    root = make_source(count=20)
    dataset = load_dataset(root)
    paint_tiles(root, dataset.train, ["red", "blue"])
    paint_tiles(root, dataset.val, ["red", "blue"])
    paint_tiles(root, dataset.test, ["blue", "red"])
    dataset = load_dataset(root)
    assert (audit_dataset(dataset).colour_accuracy, audit_dataset(dataset).majority_accuracy) == (1, 0.5)
    centres = np.asarray(Image.open(io.BytesIO(render_contact_sheet(dataset))))[49::98, 49::98]
    assert centres.argmax(axis=-1).tolist() == [[0] * 10, [2] * 10]
    paint_tiles(root, dataset.val, ["blue", "red"])
    assert audit_dataset(load_dataset(root)).colour_accuracy == 0


def test_color_classifier_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    labels = random.choice(3, 3000, p=[0.6, 0.3, 0.1])
    features = (random.normal(size=(3000, 5)) * (1 + labels[:, None]) + labels[:, None]) @ random.normal(size=(5, 5))
    reference = make_pipeline(StandardScaler(), QuadraticDiscriminantAnalysis(reg_param=SHRINKAGE))
    expected = reference.fit(features[:2000], labels[:2000]).predict(features[2000:])
    assert (classify_by_color(features[:2000], labels[:2000], features[2000:], 3).argmax(1) == expected).mean() > 0.995


def test_external_data_has_no_color_baseline(make_source, load_with_external):
    _, external = load_with_external(make_source(), make_source(["b"], 2, name="outside"))
    assert (audit_dataset(external).colour_accuracy, audit_dataset(external).classes) == (None, {"b": 2})
    assert Image.open(io.BytesIO(render_contact_sheet(external))).height == 98


def test_demo_is_seeded_synthetic_and_not_solved_by_color(load_dataset, tmp_path, monkeypatch):
    dataset = load_dataset("demo")
    audit = audit_dataset(dataset)
    assert dataset.to_record().synthetic and "synthetic" in audit.notes[0]
    assert (audit.tiles, audit.duplicates) == (600, 0)
    assert audit.colour_accuracy == pytest.approx(audit.majority_accuracy, abs=0.15)
    monkeypatch.setenv("HISTOTUNE_HOME", str(tmp_path))
    assert load_dataset("demo").to_record() == dataset.to_record()
