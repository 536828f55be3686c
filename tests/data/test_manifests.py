import pytest

from histotune.core.errors import InputError
from histotune.data.options import Reading

ROWS = [(f"{label}/{index:02}.png", label, f"p{index}") for label in "ab" for index in range(6)]
CLEAN = "path,label,patient\n" + "".join(",".join(row) + "\n" for row in ROWS)


@pytest.fixture
def write_manifest(make_source):
    file = make_source() / "tiles.csv"

    def write_manifest(text):
        file.write_bytes(text.encode())
        return file

    return write_manifest


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("path,label,patient", "filename,class,slide"),
        CLEAN.replace("path,label,patient", "Image Path,TISSUE_TYPE,Patient ID"),
        CLEAN.replace("path,label,patient", "file,category,group"),
        "path,label,Patient.ID,Slide,patient_age\n" + "".join(",".join(row) + ",one,70\n" for row in ROWS),
        CLEAN.replace("patient", "Patient #"),
        CLEAN.replace("patient", "patient_barcode"),
        "\ufeff" + CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n,,\n\n"),
        "Tiles of 2024, second batch\n" + CLEAN,
        "Image,,\n" + CLEAN,
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\na/", "\n./a/"),
        CLEAN.replace("b,p1", "b,P1"),
        "path,label,patient\n" + "".join(",".join(row) + "\n" for row in ROWS[::-1] + ROWS[:1]),
    ],
    ids=range(19),
)
def test_manifest_in_any_form_equals_the_directory(write_manifest, load_dataset, text):
    file = write_manifest(text)
    dataset, directory = load_dataset(file), load_dataset(file.parent, group=r"0(\d)")
    assert dataset.tiles.paths == directory.tiles.paths
    assert [group.lower() for group in dataset.tiles.groups] == [row[2] for row in ROWS]
    assert dataset.to_record().groups == 6
    assert (dataset.tiles.fingerprint, dataset.splits) == (directory.tiles.fingerprint, directory.splits)


def test_patient_wins_and_text_stays_text(write_manifest, load_dataset):
    patients = ["001", "02", "3", "NA", "1e3", "4.50"]
    rows = [f"s,g,{path},{'NA' if label == 'a' else '001'},{patients[int(p[1])]}\n" for path, label, p in ROWS]
    dataset = load_dataset(write_manifest("slide,group,path,label,patient\n" + "".join(rows)))
    assert dataset.classes == ("001", "NA")
    assert dataset.tiles.groups == tuple(patients * 2)


def test_split_column_is_kept(write_manifest, load_dataset):
    words = ["train", "Train", "TRAIN", "train", "Validation", "test"]
    dataset = load_dataset(
        write_manifest("path,label,split\n" + "".join(f"{a},{b},{words[int(p[1])]}\n" for a, b, p in ROWS))
    )
    assert dataset.splits == ("train", "train", "train", "train", "val", "test") * 2


def test_paths_are_relative_to_manifest_or_absolute(make_source, load_dataset, tmp_path, monkeypatch):
    root = make_source()
    (tmp_path / "lists").mkdir()
    monkeypatch.chdir(root)
    for prefix in ("../tiles", root):
        (tmp_path / "lists/m.csv").write_text("path,label\n" + "".join(f"{prefix}/{a},{b}\n" for a, b, _ in ROWS))
        assert load_dataset("../lists/m.csv").to_record().fingerprint == load_dataset(root).to_record().fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("label", "stain"), "no label column, only path, stain, patient"),
        (CLEAN.replace("path", "where").replace(".png", ""), "no path column"),
        (CLEAN.replace("a,p1", ",p1"), "line 3: `label` is empty"),
        (CLEAN.replace("a,p1", "a,"), "line 3: `patient` is empty"),
        (CLEAN.replace("patient", "split"), "line 2: the split must be train, val or test, not 'p0'"),
        (CLEAN + "a/00.png,b,p0\n", r"lines 2 and 14: a/00.png is listed as \(a, p0\) and as \(b, p0\)"),
        (CLEAN + "a/99.png,a,p0\n", "a/99.png: no such file"),
        (CLEAN.replace("a,p1", "A,p1"), "typed twice.*--class-map 'a=A'"),
        (CLEAN.replace("a,p1", "a.,p1"), "typed twice"),
        (CLEAN.replace("a,p1", "ａ,p1"), "typed twice"),
        ("path,label\n", "holds no tiles"),
    ],
    ids=range(11),
)
def test_invalid_manifest_error_names_cause(write_manifest, load_dataset, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_manifest(text))


def test_new_tiles_need_a_path_column_only(write_manifest, read_new_tiles):
    assert read_new_tiles(str(write_manifest("path\nb/01.png\na/00.png\n")), Reading()).labels.tolist() == [-1, -1]
    assert read_new_tiles(str(write_manifest("path,label\nb/01.png,b\na/00.png,\n")), Reading()).labels.tolist() == [
        -1,
        0,
    ]


@pytest.mark.parametrize(("listed", "stored"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_accents_match_in_either_encoding(write_manifest, load_dataset, listed, stored):
    file = write_manifest(CLEAN.replace("a/", f"{listed}/"))
    (file.parent / "a").rename(file.parent / stored)
    assert len(load_dataset(file).tiles) == 12


def test_signs_distinguish_classes(write_manifest, load_dataset):
    assert load_dataset(write_manifest(CLEAN.replace(",a,", ",CD8+,").replace(",b,", ",CD8-,"))).classes == (
        "CD8+",
        "CD8-",
    )


def test_possible_patient_column_is_never_ignored(write_manifest, load_dataset):
    with pytest.raises(InputError, match=r"--columns 'patient=patient pseudonym'  reads 2 classes .* 6 groups"):
        load_dataset(write_manifest(CLEAN.replace("patient", "patient pseudonym")))


def test_coordinate_column_is_not_a_label(write_manifest, load_dataset, read_new_tiles):
    file = write_manifest("path,x,y\n" + "".join(f"{row[0]},0,{224 * (index % 2)}\n" for index, row in enumerate(ROWS)))
    assert read_new_tiles(str(file), Reading()).classes == ()
    with pytest.raises(InputError, match="has no label column"):
        load_dataset(file)
