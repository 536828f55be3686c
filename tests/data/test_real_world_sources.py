"""The layouts, file names and tables of public datasets and of common export tools."""

import json
import re
import shlex
from itertools import product

import pytest

from histotune.core.errors import InputError
from histotune.data.dataset import load_datasets
from histotune.data.options import Reading

CLASSES = ("normal", "tumor")
NUMBERS = (1043, 2210, 3187, 4877, 5120, 6091)


def expand_tiles(template, patients=range(6)):
    """Return the fields of 2 tiles in each of 2 classes for each of `patients`, with the `path` from `template`."""
    tiles = [
        {"c": label, "p": patient, "n": NUMBERS[patient], "year": 21 + patient // 2, "t": tile, "i": index}
        | {"mag": (40, 400)[tile], "x": 512 * index}
        for index, (patient, label, tile) in enumerate(product(patients, CLASSES, range(2)))
    ]
    return [tile | {"path": template.format(**tile)} for tile in tiles]


@pytest.fixture
def write_source(tmp_path, write_tile):
    """Return a function that writes the tiles of `expand_tiles` and returns their root and fields."""

    def write_source(template, name="tiles", patients=range(6)):
        tiles = expand_tiles(template, patients)
        for tile in tiles:
            write_tile(tmp_path / name / tile["path"])
        return tmp_path / name, tiles

    return write_source


def write_table(file, header, row_template, tiles):
    file.write_text("\n".join([header, *(row_template.format(**tile) for tile in tiles)]), encoding="utf-8")
    return file


def load_with_offered_flags(load_dataset, source):
    """Return the dataset that the first reading in the error for `source` gives."""
    with pytest.raises(InputError) as error:
        load_dataset(source)
    words = shlex.split(re.search(r"\n  (--.*?)  reads", str(error.value))[1])
    flags = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    return load_dataset(source, **{flag: value if flag == "group" else (value,) for flag, value in flags.items()})


def assert_groups_are_patients(dataset, tiles):
    patients = {tile["path"]: tile["p"] for tile in tiles}
    pairs = {(patients[path], group) for path, group in zip(dataset.tiles.paths, dataset.tiles.groups, strict=True)}
    assert (dataset.classes, len(dataset.tiles)) == (CLASSES, len(tiles))
    assert len(pairs) == len(set(dataset.tiles.groups)) == 6


@pytest.mark.parametrize(
    "template",
    [
        "{c}/H{year}-{n}/H{year}-{n} [d=2,x={x},y=0,w=512,h=512].png",
        "{c}/CASO {p} - 2019-03-04 09.1{p}.14.ndpi_ROI__mpp0.44_reg00{t}_crop_sk{i:05}.png",
    ],
)
def test_slides_are_read_without_flags(write_source, load_dataset, template):
    root, tiles = write_source(template)
    assert_groups_are_patients(load_dataset(root), tiles)


@pytest.mark.parametrize(
    "template",
    [
        "{c}/{mag}/GT200{n}-1-{mag}-00{t}.png",
        "{c}/{mag}X/SOB_B_A-14-2{n}-{mag}-00{t}.png",
        "{c}/H{year}-{n} [d=2,x={x},y=0,w=512,h=512].png",
        "{c}/S{p}t{t}.png",
        "{c}/10{p}0_{t}.png",
        "{c}/5359{p}0-IMG{i:03}x015.png",
    ],
)
def test_offered_flags_give_the_patients(write_source, load_dataset, template):
    root, tiles = write_source(template)
    assert_groups_are_patients(load_with_offered_flags(load_dataset, root), tiles)


@pytest.mark.parametrize(
    "template",
    ["{c}/{c}_{mag}x_{p}.png", "{c}/Screenshot 2023-05-04 at 10.1{p}.2{t}.png", "{c}/{i}_scan.svs.png"],
)
def test_names_without_patients_need_no_flag(write_source, load_dataset, template):
    assert load_dataset(write_source(template)[0]).tiles.groups is None


def test_numbered_class_in_file_names_needs_no_flag(tmp_path, write_tile, load_dataset):
    for label, index in product(("0", "1+", "2+"), range(7)):
        write_tile(tmp_path / "tiles" / label / f"{index:05}_train_{label}.png")
    assert load_dataset(tmp_path / "tiles").classes == ("0", "1+", "2+")


def test_augmented_training_copies_raise_only_with_folds(write_source, load_dataset):
    write_source("train/{c}/{c}{p}_png.rf.a{i}.png")
    write_source("valid/{c}/{c}10{i}_png.rf.b{i}.png")
    root, _ = write_source("test/{c}/{c}20{i}_png.rf.c{i}.png")
    assert load_dataset(root).kind == "given"
    with pytest.raises(InputError, match="may identify patients"):
        load_datasets([str(root)], [], Reading(), 0, folds=3)
    write_source("test/{c}/{c}{p}_png.rf.d{i}.png", patients=[0])
    with pytest.raises(InputError, match="may identify patients"):
        load_dataset(root)


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("Datei;Klasse;Patienten-ID", "{path};{c};{n}"),
        ("Fichier;Étiquette;N° patient", "{path};{c};{n}"),
        ("archivo,clase,paciente", "{path},{c},{n}"),
        ('"path"\t"label"\t"patient"', '"{i}"\t"{path}"\t"{c}"\t{n}'),
        ("path,label,slide,block_no", "{path},{c},W{n},{block}"),
    ],
)
def test_exported_manifest_is_read_without_flags(write_source, load_dataset, header, row_template):
    root, tiles = write_source("{i}.png")
    rows = [tile | {"block": tile["i"] % 3} for tile in tiles]
    assert_groups_are_patients(load_dataset(write_table(root / "list.csv", header, row_template, rows)), tiles)


@pytest.mark.parametrize(
    ("header", "row_template"),
    [("path,label,Histo", "{path},{c},{n}.21"), ("path,label,group,mouse", "{path},{c},{c}{t},m{p}")],
)
def test_unrecognized_patient_column_is_offered(write_source, load_dataset, header, row_template):
    root, tiles = write_source("{i}.png")
    manifest = write_table(root / "list.csv", header, row_template, tiles)
    assert_groups_are_patients(load_with_offered_flags(load_dataset, manifest), tiles)


def test_json_array_is_a_manifest(write_source, load_dataset):
    root, tiles = write_source("{i}.png")
    records = [{"label": tile["c"], "name": tile["path"], "patient": tile["n"]} for tile in tiles]
    (root / "train.json").write_text(json.dumps(records))
    assert_groups_are_patients(load_dataset(root / "train.json"), tiles)


def test_one_hot_columns_give_the_classes(write_source, load_dataset):
    root, tiles = write_source("{i}.png")
    rows = [tile | {"cells": ("1,0,0,0", "0,1,0,0", "0,0,1,1")[tile["i"] % 3]} for tile in tiles]
    dataset = load_dataset(write_table(root / "Train.csv", "image_name,NC,G3,G4,G4C", "{path},{cells}", rows))
    labels = {
        path: dataset.classes[label] for path, label in zip(dataset.tiles.paths, dataset.tiles.labels, strict=True)
    }
    assert labels == {tile["path"]: ("NC", "G3", "G4")[tile["i"] % 3] for tile in tiles}


@pytest.mark.parametrize("column", ["patient", "Fallnummer"])
@pytest.mark.parametrize("row_ranges", [[(0, 24)], [(0, 12), (12, 24)], [(0, 24), (0, 12)]])
def test_tables_beside_class_directories_give_the_patients(write_source, load_dataset, column, row_ranges):
    root, tiles = write_source("{c}/{i}.png")
    (root / "clinical.csv").write_text("patient,age\n1043,50\n")
    for index, (start, stop) in enumerate(row_ranges):
        write_table(root / f"list{index}.csv", f"file,{column}", "{path},{n}", tiles[start:stop])
    dataset = load_dataset(root) if column == "patient" else load_with_offered_flags(load_dataset, root)
    assert_groups_are_patients(dataset, tiles)


@pytest.mark.parametrize(
    ("training_template", "external_template"),
    [
        ("{c}/S19-{n}/{t}.png", "{c}/s19_0{n}/{t}.png"),
        ("{c}/S19-{n}/{t}.png", "{c}/S19-{n}_tile{t}.png"),
        ("{c}/S19-{n}-A1/{t}.png", "{c}/S19-{n}-B1/{t}.png"),
        ("{c}/P{p}/S19-{n}_{t}.png", "{c}/S19-{n}/{t}.png"),
    ],
)
def test_training_accession_in_external_data_raises(
    write_source, load_with_external, training_template, external_template
):
    training, _ = write_source(training_template, patients=range(4))
    load_with_external(training, write_source(external_template, "disjoint", [4, 5])[0])
    with pytest.raises(InputError, match=r"shares 1 patient or slide name .* S19-4877"):
        load_with_external(training, write_source(external_template, "overlapping", [3, 4])[0])


def test_prefixed_patient_column_declares_a_coincidence(write_source, load_with_external):
    training, _ = write_source("{c}/S19-{n}/{t}.png")
    root, tiles = write_source("{c}/S19-{n}_tile{t}.png", "external")
    manifest = write_table(root / "list.csv", "path,label,patient", "{path},{c},lab2-S19-{n}", tiles)
    assert len(load_with_external(training, manifest)[1].tiles) == len(tiles)
    write_table(manifest, "path,label,patient", "{path},{c},anonymous{p}", tiles)
    with pytest.raises(InputError, match="shares 6 patient or slide names"):
        load_with_external(training, manifest)


def test_metadata_without_paths_is_joined_by_the_numbers_in_file_names(write_source, load_dataset):
    root, tiles = write_source("patches/patient_00{p}_node_{t}/patch_patient_00{p}_node_{t}_x_{x}.png")
    header = ",patient,node,x_coord,tumor,split"
    write_table(root / "metadata.csv", header, "{i},00{p},{t},{x},{c},0", tiles[::-1])
    dataset = load_dataset(root, columns=("label=tumor,split=",))
    assert_groups_are_patients(dataset, tiles)
    labels = {tile["path"]: CLASSES.index(tile["c"]) for tile in tiles}
    assert dict(zip(dataset.tiles.paths, dataset.tiles.labels.tolist(), strict=True)) == labels
