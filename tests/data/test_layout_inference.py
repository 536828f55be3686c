import json
import re
import shlex
import shutil
from itertools import product

import pytest
from PIL import Image

from histotune.cli import main
from histotune.core.errors import InputError
from histotune.data.inference_inputs import read_inference_inputs
from histotune.data.options import Reading


def expand_template(template, labels=("normal", "tumor"), patient_count=6):
    """Return the directories of `template`, in which each patient `{p}` has the one class `{c}` or every `{all}`."""
    return sorted(
        {
            template.format(
                p=patient, c=labels[patient % len(labels)], all=label, n=index, name="abcdefghi"[patient] * 3
            )
            for patient, label, index in product(range(patient_count), labels, range(3))
        }
    )


def find_offered_layouts(error):
    return [shlex.split(option)[0] for option in re.findall(r"--layout (\S+)  reads", str(error))]


@pytest.mark.parametrize(
    ("template", "labels", "expected"),
    [
        ("case{p}/{all}", ("Benign", "Gleason 3", "Gleason 4"), ["patient/class"]),
        ("7000{p}/{all}", ("0", "1"), ["patient/class"]),
        ("X{p}/{all}", ("G1", "G2", "G3"), ["patient/class", "class/patient"]),
        ("{name}/{all}", ("0", "1"), ["patient/class", "class/*"]),
        ("{c}/batch{n}/P{p}", ("normal", "tumor"), ["class/*/patient"]),
        ("{c}/{n}0X/P{p}", ("normal", "tumor"), ["class/*/patient"]),
        ("{c}/scan{n}/B17-20{p}", ("normal", "tumor"), ["class/*/patient"]),
        ("site{n}/{c}/P{p}", ("normal", "tumor"), ["*/class/patient"]),
        ("{c}/SOB/{c}_subtype/SOB_B_14-2250{p}/{n}0X", ("benign", "malignant"), ["class/*/*/patient/*"]),
        ("P{p}/slide{n}/{all}", ("normal", "tumor"), ["patient/slide/class"]),
    ],
)
def test_unusual_layout_raises_with_candidates(make_source, load_dataset, template, labels, expected):
    root = make_source(expand_template(template, labels), 1)
    with pytest.raises(InputError, match=rf"reads {len(labels)} classes .*, 6 groups") as raised:
        load_dataset(root)
    assert find_offered_layouts(raised.value) == expected
    assert "--split tile" not in str(raised.value)
    dataset = load_dataset(root, layout=expected[0])
    assert (dataset.classes, dataset.to_record().groups) == (labels, 6)


@pytest.mark.parametrize("options", [{}, {"split": "tile"}, {"group": r"(\d+)\.png"}])
def test_organs_above_classes_are_never_read_as_classes(make_source, load_dataset, options):
    labels = ("colon_aca", "colon_n", "lung_aca", "lung_n", "lung_scc")
    root = make_source([f"{label.split('_')[0]}_image_sets/{label}" for label in labels], 3)
    with pytest.raises(InputError) as raised:
        load_dataset(root, **options)
    assert find_offered_layouts(raised.value) == ["*/class"]
    assert load_dataset(root, layout="*/class", **options).classes == labels


@pytest.mark.parametrize("template", ["tumor/slide{p}", "tumor/K{p}", "TCGA-AA-000{p}-01Z", "tumor/17-204{p}"])
def test_slides_of_one_class_are_never_read_as_classes(make_source, load_dataset, template):
    with pytest.raises(InputError, match=r"No directory level .* two or more classes") as raised:
        load_dataset(make_source(expand_template(template), 3))
    assert not find_offered_layouts(raised.value)


@pytest.mark.parametrize(
    ("template", "labels"),
    [
        *product(
            ("{c}/{p}", "{c}/P{p}/{n}", "{c}/17-20{p}/40X", "{c}/{c}_{p}", "{c}/slide{p}", "{c}/200{p}"),
            [("a", "tumor")],
        ),
        *product(
            ("{all}/s{p}", "wrapper/{all}/P{p}"),
            [("0", "1"), ("pT1", "pT2"), ("FTC", "PTC"), ("G1", "G2", "G3"), ("01_TUMOR", "02_STROMA")],
        ),
    ],
)
def test_standard_layout_needs_no_option(make_source, load_dataset, template, labels):
    dataset = load_dataset(make_source(expand_template(template, labels), 1))
    assert (dataset.classes, dataset.to_record().groups) == (labels, 6)


def test_words_below_a_single_class_are_not_read_as_classes(make_source, load_dataset):
    root = make_source(["tumor/anna", "tumor/bert", "tumor/carl"], 3)
    with pytest.raises(InputError, match=r"tumor, which may be a class .* pass --layout class"):
        load_dataset(root)
    assert load_dataset(root, layout="class").classes == ("anna", "bert", "carl")
    assert load_dataset(make_source(["cancer/benign", "cancer/malignant"], 3, "other")).kind == "tile"


@pytest.mark.parametrize("labels", [("p16", "p53", "p63"), ("Ki67", "p16", "p53"), ("background", "mask", "tumor")])
def test_classes_may_be_named_like_patients_or_masks(make_source, load_dataset, labels):
    dataset = load_dataset(make_source(labels, 3))
    assert (dataset.classes, dataset.tiles.groups) == (labels, None)


@pytest.mark.parametrize("names", [("CRC_DX_TRAIN", "CRC_DX_TEST"), ("trainset", "testset"), ("TrainData", "test_v2")])
def test_split_directories_may_have_affixes(make_source, load_dataset, names):
    dataset = load_dataset(make_source([f"{name}/{label}" for name in names for label in "ab"], 3))
    assert (dataset.classes, dataset.kind) == (("a", "b"), "given")
    assert {path.split("/")[0] for path in dataset.test.paths} == {names[1]}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("class", "has 1 level, but .* at depth 2"),
        ("*/class/patient", "has 3 levels"),
        ("patient/*", "no class level"),
        ("class/class", r"only \* may repeat"),
        ("class/tile", "The roles are"),
        ("other:class/slide", "'other' is not a source"),
        ("split/class", "outside them, in normal, tumor"),
    ],
)
def test_invalid_layout_raises(make_source, load_dataset, layout, message):
    with pytest.raises(InputError, match=message):
        load_dataset(make_source(expand_template("{c}/P{p}"), 1), layout=layout)


def test_declared_layout_skips_wrappers_and_appears_in_the_audit(make_source, capsys):
    root = make_source(expand_template("export/P{p}/{all}"), 1)
    command = ["data", "check", str(root), "--layout", "patient/class"]
    assert main([*command, "--json"]) == 0
    audit = json.loads(capsys.readouterr().out)
    assert audit["roles"] == {"layout": "patient/class", "class": "directory level 2", "patient": "directory level 1"}
    assert [counts["tumor"] for counts in audit["groups_by_split"].values()] == [4, 1, 1]
    assert main(command) == 0
    assert "class: directory level 2; patient: directory level 1" in capsys.readouterr().out


def test_known_classes_settle_the_layout_of_external_and_new_tiles(make_source, load_with_external):
    root = make_source(expand_template("batch{n}/P{p}/{all}", ("Normal", "TUMOR")), 1, "external")
    training, external = load_with_external(make_source(["normal", "tumor"]), root, layout="class")
    for tiles in (external.as_test_for(training), read_inference_inputs(str(root), Reading(), training.classes)[0]):
        assert tiles.labels.tolist() == [int("TUMOR" in path) for path in tiles.paths]
        assert tiles.groups == tuple(path.split("/")[1] for path in tiles.paths)


def test_barcodes_in_directory_and_file_names_give_patients(make_source, write_tile, load_dataset, tmp_path):
    nested = make_source(expand_template("{c}/TCGA-AA-000{p}-01Z-00-DX{n}"), 1)
    for patient, index in product(range(6), range(2)):
        write_tile(tmp_path / "flat" / "ab"[patient % 2] / f"blk-{index}-TCGA-AA-000{patient}-01Z-00-DX{index}.png")
    for dataset in (load_dataset(nested), load_dataset(tmp_path / "flat"), load_dataset(nested, group=r"TCGA.*DX\d")):
        assert sorted(set(dataset.tiles.groups)) == [f"TCGA-AA-000{patient}" for patient in range(6)]


def test_barcode_in_training_and_external_data_raises(make_source, load_with_external):
    training = make_source(expand_template("{c}/TCGA-AA-000{p}-01Z-00-DX1"), 1)
    with pytest.raises(InputError, match=r"shares 1 patient .* TCGA-AA-0003"):
        load_with_external(training, make_source(["tumor/tcga-aa-0003-01A-01-TS1"], 1, "external"))


@pytest.mark.parametrize(("name", "message"), [("nan/P9", "marks a missing label"), ("tumor/unknown", "has none")])
def test_directory_named_by_missing_value_raises(make_source, load_dataset, name, message):
    with pytest.raises(InputError, match=message):
        load_dataset(make_source([*expand_template("{c}/P{p}"), name], 1))


@pytest.mark.parametrize("mask_path", ["a/00.tif", "a/00_mask.jpg", "a/mask_7.png", "a/masks/00.png", "masks/00.png"])
def test_masks_among_tiles_raise(make_source, load_dataset, mask_path):
    root = make_source(size=(16, 16))
    (root / mask_path).parent.mkdir(exist_ok=True)
    Image.open(root / "a/00.png").convert("1").convert("L").save(root / mask_path)
    with pytest.raises(InputError, match=f"segmentation masks .* {mask_path}"):
        load_dataset(root)


def test_builtin_name_that_is_also_a_directory_raises(make_source, load_dataset, tmp_path, monkeypatch):
    make_source(name="demo")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"names both .* Write \./demo"):
        load_dataset("demo")
    assert len(load_dataset("./demo").tiles) == 12
    shutil.rmtree("demo/a")
    (tmp_path / "demo/summary.json").touch()
    assert len(load_dataset("demo").tiles) == 600


def test_exclusions_are_recorded(make_source, load_dataset):
    root = make_source(["a", "b", "c", "empty", "other"], 3)
    (root / "a/bad.png").touch()
    record = load_dataset(root, class_map="empty=,c=b", classes=("a", "b"), skip_unreadable=True).to_record()
    assert record.excluded_classes == {"empty": 3, "other": 3}
    assert (record.renamed_classes, record.skipped_count) == ({"c": "b"}, 1)
