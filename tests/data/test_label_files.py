import json
import shutil
from collections import Counter

import openpyxl
import pytest

from histotune.core.csv_io import encode_csv
from histotune.core.errors import InputError

LABELS = ("HP", "SSA")


@pytest.fixture
def write_table(tmp_path, write_tile):
    """Return a function that writes 24 tiles, `images/NNN.png`, and a table with a function of the index per column."""
    for index in range(24):
        write_tile(tmp_path / f"set/images/{index:03}.png")

    def write_table(columns, name="labels.csv"):
        file = tmp_path / "set" / name
        file.write_bytes(encode_csv(list(columns), ([make(index) for make in columns.values()] for index in range(24))))
        return file

    return write_table


def get_label(index):
    return LABELS[index % 2]


def get_patient(index):
    return f"P{index // 4}"


def assert_labels_match_files(dataset):
    assert dataset.tiles.paths == tuple(f"images/{index:03}.png" for index in range(24))
    assert [dataset.classes[label] for label in dataset.tiles.labels] == list(map(get_label, range(24)))


@pytest.mark.parametrize("template", ["{:03}.png", "{:03}", "{}", "{}.0", "images/{:03}", "images\\{:03}.png"])
@pytest.mark.parametrize("header", [("Image Name", "Majority Vote Label"), ("id", "label"), ("images", "labels")])
def test_bare_names_are_looked_up(write_table, load_dataset, template, header):
    assert_labels_match_files(load_dataset(write_table({header[0]: template.format, header[1]: get_label})))


def test_ambiguous_bare_name_raises(write_table, write_tile, load_dataset):
    file = write_table({"id": "{:03}".format, "label": get_label})
    write_tile(file.parent / "more/007.tif")
    with pytest.raises(InputError, match=r"'007', which matches 2 files: images/007.png, more/007.tif"):
        load_dataset(file)


def test_list_of_bad_files_stops_at_20(write_table, load_dataset):
    with pytest.raises(InputError, match="24 unreadable files") as raised:
        load_dataset(write_table({"path": "absent{}.png".format, "label": get_label}))
    assert str(raised.value).count("no such file") == 20 and str(raised.value).endswith("and 4 more")


def test_directory_or_zip_with_one_table_is_read_through_it(write_table, load_dataset, tmp_path):
    root = write_table({"id": "{:03}".format, "label": get_label}).parent
    assert_labels_match_files(load_dataset(root))
    assert_labels_match_files(load_dataset(shutil.make_archive(tmp_path / "download", "zip", root)))
    write_table({"id": "{:03}".format, "label": lambda _: 0}, "sample_submission.csv")
    with pytest.raises(InputError, match=r"may be manifests: labels.csv, sample_submission.csv"):
        load_dataset(root)


def test_workbook_is_read(write_table, load_dataset, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("tiles")
    for row in (["Colon tiles"], [], ["File", "Label", "Patient"]):
        sheet.append(row)
    for index in range(24):
        sheet.append([index, get_label(index), [int, float, "{:03}".format][index % 3](index // 4)])
    workbook.save(file := tmp_path / "set/labels.xlsx")
    assert_labels_match_files(load_dataset(file))
    assert load_dataset(file).to_record().groups == 6
    sheet["C9"] = "#N/A"
    workbook.save(file)
    with pytest.raises(InputError, match="line 9: `Patient` holds the missing value '#N/A'"):
        load_dataset(file)
    for row in range(4, 28):
        sheet[f"C{row}"] = f"=INT(A{row}/4)"
    workbook.save(file)
    with pytest.raises(InputError, match="formulas without values in the column `Patient`"):
        load_dataset(file)


def test_columns_option_settles_unknown_names(write_table, load_dataset):
    file = write_table({"Bild": "{:03}".format, "Befund, final": get_label, "Fall": get_patient})
    with pytest.raises(InputError, match="--columns path=NAME"):
        load_dataset(file)
    with pytest.raises(InputError, match=r"--columns 'path=Bild,label=Befund, final'  reads 2 classes \(HP, SSA\)"):
        load_dataset(file, columns="path=Bild")
    with pytest.raises(InputError, match=r"patient=Fall'  reads 2 classes .*, 6 groups"):
        load_dataset(file, columns="path=Bild,label=Befund, final")
    dataset = load_dataset(file, columns="path=Bild,label=Befund, final,patient=Fall")
    assert_labels_match_files(dataset)
    assert dataset.scanned_source.roles["patient"] == "column `Fall`"
    assert load_dataset(file, columns="path=Bild,label=Befund, final,patient=").tiles.groups is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "label=absent"}, "no such column, only path, label"),
        ({"columns": "tile=path"}, "The roles are"),
        ({"columns": "label=a,label=b"}, "both 'a' and 'b'"),
        ({"layout": "class"}, "applies to a directory"),
    ],
)
def test_invalid_declaration_raises(write_table, load_dataset, options, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_table({"path": "{:03}".format, "label": get_label}), **options)


def test_two_label_columns_raise_with_both_readings(write_table, load_dataset):
    file = write_table({"path": "{:03}".format, "tissue": lambda index: "abc"[index % 3], "diagnosis": get_label})
    with pytest.raises(InputError, match=r"label=tissue  reads 3 classes.*\n.*label=diagnosis  reads 2 classes"):
        load_dataset(file)


@pytest.mark.parametrize(("other", "name"), [("category", "true_label"), ("tissue", "tumor_label")])
def test_label_column_is_not_ignored_beside_another(write_table, load_dataset, other, name):
    file = write_table({"id": "{:03}".format, other: lambda index: "abc"[index % 3], name: get_label})
    with pytest.raises(InputError, match=f"--columns label={name}"):
        load_dataset(file)


def test_class_indices_mixed_with_names_raise(write_table, load_dataset):
    file = write_table({"path": "{:03}".format, "label": lambda index: ["0", "1", "no", "yes"][index % 4]})
    with pytest.raises(InputError, match="--class-map '0=NAME,1=NAME'"):
        load_dataset(file)
    assert load_dataset(file, class_map="0=no,1=yes").tiles.labels.tolist() == [0, 1] * 12


@pytest.mark.parametrize("spellings", [("0.0", "1.0\u200b"), ("False", "TRUE"), ('="0"', '="01"')])
def test_number_spellings_of_a_class_merge(write_table, load_dataset, spellings):
    file = write_table({"path": "{:03}".format, "label": lambda index: ["0", "1", *spellings][index % 4]})
    file.write_text(file.read_text().replace("'=", "="))
    dataset = load_dataset(file)
    assert (dataset.classes, dataset.tiles.labels.tolist()) == (("0", "1"), [0, 1] * 12)


def test_slide_under_two_patients_joins_them(write_table, load_dataset):
    columns = {"patient": lambda index: f"P{index // 2}", "slide": lambda index: f"S{index // 2 % 6}"}
    dataset = load_dataset(write_table({"path": "{:03}".format, "label": get_label, **columns}))
    assert dataset.to_record().groups == 6
    assert dataset.splits[:12] == dataset.splits[12:]


def test_split_column_is_recognized_by_its_values(write_table, load_dataset):
    file = write_table({"path": "{:03}".format, "label": get_label, "grp": lambda index: ["train", "test"][index > 19]})
    assert len(load_dataset(file).test) == 4 and load_dataset(file).kind == "given"
    assert load_dataset(file, columns="split=").kind == "tile"


@pytest.mark.parametrize(
    ("columns", "split"),
    [
        ({"is_valid": lambda index: index > 19}, "val"),
        ({"is_test": lambda index: int(index > 19)}, "test"),
        ({"Train": lambda index: "no" if index > 19 else "yes"}, "test"),
        ({"is_val": lambda index: index < 2, "is_test": lambda index: index > 19}, "test"),
    ],
)
def test_indicator_columns_give_the_split(write_table, load_dataset, columns, split):
    dataset = load_dataset(write_table({"path": "{:03}".format, "label": get_label, **columns}))
    assert (dataset.kind, dataset.get_split_indices(split).tolist()) == ("given", [20, 21, 22, 23])


def test_is_valid_column_that_marks_most_tiles_raises(write_table, load_dataset):
    file = write_table({"path": "{:03}".format, "label": get_label, "is_valid": lambda index: index > 7})
    with pytest.raises(InputError, match="--columns split=is_valid  reads 16 of 24"):
        load_dataset(file)
    assert len(load_dataset(file, columns="split=is_valid").val) == 16
    assert load_dataset(file, columns="split=").kind == "tile"


def test_split_directories_in_manifest_paths_are_kept(make_source, load_dataset):
    root = make_source(["train", "test", "extra"])
    rows = [(f"{name}/{index:02}.png", index % 2) for name in ("train", "test", "extra") for index in range(6)]
    (file := root / "labels.csv").write_bytes(encode_csv(["path", "label"], rows))
    with pytest.raises(InputError, match=r"extra/00.png is in none.*--columns split="):
        load_dataset(file)
    assert load_dataset(file, columns="split=").kind == "tile"
    file.write_bytes(encode_csv(["path", "label"], rows[:12]))
    assert load_dataset(file).test.paths == tuple(path for path, _ in rows[6:12])


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_hugging_face_metadata_is_read(make_source, load_dataset, name):
    root = make_source(["train", "test"])
    records = [{"file_name": f"{index:02}.png", "label": index % 2} for index in range(6)]
    for split in ("train", "test"):
        content = encode_csv(list(records[0]), (list(record.values()) for record in records))
        (root / split / name).write_bytes(content if ".csv" in name else "\n".join(map(json.dumps, records)).encode())
    dataset = load_dataset(root)
    assert dataset.tiles.labels.tolist() == [0, 1] * 6
    assert Counter(dataset.splits) == {"train": 4, "val": 2, "test": 6}


def test_table_beside_a_single_directory_gives_the_classes(make_source, load_dataset):
    root = make_source(["colon"])
    (root / "labels.csv").write_bytes(encode_csv(["id", "label"], [(index, index % 2) for index in range(6)]))
    assert load_dataset(root).tiles.labels.tolist() == [0, 1] * 3


@pytest.mark.parametrize("name", ["metadata.csv", "patients.csv"])
def test_table_adds_patients_to_class_directories(make_source, load_dataset, name):
    root = make_source()
    rows = [(f"{label}/{index:02}.png", index) for label in "ab" for index in range(6)]
    (root / name).write_bytes(encode_csv(["file_name", "patient"], rows))
    dataset = load_dataset(root)
    assert (dataset.classes, dataset.tiles.groups) == (("a", "b"), tuple("012345" * 2))
