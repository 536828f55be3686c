import os
import pickle
import shutil
import unicodedata
from collections import Counter

import pytest

from histotune.core.errors import InputError
from histotune.data import limits
from histotune.data.dataset import load_datasets
from histotune.data.options import Reading

SLIDES = [f"{label}/s{slide}" for label in "ab" for slide in range(4)]


def test_classes_sort_by_code_point_and_in_one_unicode_form(make_source, load_dataset):
    dataset = load_dataset(make_source(["b", "Z", unicodedata.normalize("NFD", "é"), "10", "9", "f"], 3))
    assert dataset.classes == ("10", "9", "Z", "b", "f", "é")
    for path, label in zip(dataset.tiles.paths, dataset.tiles.labels, strict=True):
        assert unicodedata.normalize("NFC", path).startswith(dataset.classes[label] + "/")


def test_listing_order_and_location_change_nothing(make_source, load_dataset, tmp_path, monkeypatch):
    root = make_source(SLIDES, 2)
    first = load_dataset(root)
    shutil.copytree(root, tmp_path / "moved")
    scandir = os.scandir

    class Reversed:
        def __init__(self, directory):
            self.entries = list(scandir(directory))[::-1]

        def __enter__(self):
            return self.entries

        def __exit__(self, *_):
            pass

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", Reversed)
        second = load_dataset(tmp_path / "moved")
    assert (second.tiles.paths, second.splits) == (first.tiles.paths, first.splits)
    assert second.to_record().fingerprint == first.to_record().fingerprint
    assert pickle.loads(pickle.dumps(second.train)).fingerprint == first.train.fingerprint


def test_subdirectory_is_one_group_across_classes(make_source, load_dataset):
    dataset = load_dataset(make_source(SLIDES, 2))
    assert dataset.tiles.groups == tuple(path.split("/")[1] for path in dataset.tiles.paths)
    assert (dataset.to_record().groups, dataset.to_record().split) == (4, "group")


def test_partial_subdirectories_raise(make_source, load_dataset):
    root = make_source(["a/s1", "b"])
    with pytest.raises(InputError, match=r"a/s1/00.png .* b/00.png has none.*--split tile"):
        load_dataset(root)
    assert load_dataset(root, split="tile").tiles.groups is None


@pytest.mark.parametrize(
    "names", [("train", "val", "test"), ("TRAIN", "Valid", "Test"), ("Train", "validation", "test")]
)
@pytest.mark.parametrize("layout", ["{split}/{label}", "{label}/{split}"])
def test_given_split_is_kept(make_source, load_dataset, names, layout):
    dataset = load_dataset(
        make_source([layout.format(split=split, label=label) for split in names for label in "ab"], 2)
    )
    assert (dataset.classes, dataset.to_record().split) == (("a", "b"), "given")
    for tiles, name in zip((dataset.train, dataset.val, dataset.test), names, strict=True):
        assert len(tiles) == 4
        assert all(name in path.split("/") for path in tiles.paths)


@pytest.mark.parametrize(("given", "expected"), [("test", (28, 6, 4)), ("val", (28, 4, 6)), (None, (24, 5, 5))])
def test_missing_split_is_taken_from_train(make_source, load_dataset, given, expected):
    root = make_source(["train/a", "train/b"], 17)
    if given:
        make_source([f"{given}/a", f"{given}/b"], 2)
    dataset = load_dataset(root)
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == expected
    assert all(
        split == given for path, split in zip(dataset.tiles.paths, dataset.splits, strict=True) if "train" not in path
    )


def test_tiles_beside_split_directorys_raise(make_source, load_dataset):
    with pytest.raises(InputError, match="outside them, in extra"):
        load_dataset(make_source(["train/a", "train/b", "extra/a"]))


def test_class_may_be_called_test(make_source, load_dataset):
    assert load_dataset(make_source(["control", "test"])).classes == ("control", "test")


@pytest.mark.parametrize("directories", [["a", "b"], SLIDES, ["train/a", "train/b", "test/a", "test/b"]])
def test_wrapper_directory_and_zip_give_same_dataset(make_source, load_dataset, tmp_path, directories):
    root = make_source(directories, 3, name="outer/inner")
    (root.parent / "README.md").write_text("tiles")
    zips = [shutil.make_archive(tmp_path / name, "zip", base) for name, base in (("w", root.parent), ("p", root))]
    clean = load_dataset(root)
    for source in (root.parent, *zips):
        dataset = load_dataset(source)
        assert (dataset.tiles.paths, dataset.tiles.groups) == (clean.tiles.paths, clean.tiles.groups)
        assert dataset.to_record().fingerprint == clean.to_record().fingerprint


@pytest.mark.parametrize(("pattern", "group"), [(r"/0(\d)\.(png)", "3"), (r"\d+", "03"), (r"x(\d)|0(\d)", "3")])
def test_group_is_the_first_capture_or_the_match(make_source, load_dataset, pattern, group):
    dataset = load_dataset(make_source(), group=pattern)
    assert dataset.tiles.groups[dataset.tiles.paths.index("b/03.png")] == group


@pytest.mark.parametrize(("pattern", "message"), [(r"a/(\d+)", "6 paths .* b/00.png"), ("(", "not one")])
def test_group_pattern_that_fails_raises(make_source, load_dataset, pattern, message):
    with pytest.raises(InputError, match=message):
        load_dataset(make_source(), group=pattern)


def test_system_files_are_ignored(make_source, load_dataset, write_tile, tmp_path):
    root = make_source()
    clean = load_dataset(root).to_record().fingerprint
    for name in (".DS_Store", "a/._00.png", "a/Thumbs.db", "README", "b/README.txt"):
        (root / name).write_bytes(b"\0\5\26\7")
    for name in ("__MACOSX/a/00.png", ".ipynb_checkpoints/00.png", "a/.ipynb_checkpoints/00-checkpoint.png"):
        write_tile(root / name)
    assert load_dataset(root).to_record().fingerprint == clean
    assert load_dataset(shutil.make_archive(tmp_path / "z", "zip", root)).to_record().fingerprint == clean


def test_links_are_followed_and_loops_end(make_source, load_dataset, tmp_path):
    root, linked = make_source(), tmp_path / "linked"
    (linked / "b").mkdir(parents=True)
    (linked / "a").symlink_to(root / "a")
    for file in (root / "b").iterdir():
        (linked / "b" / file.name).symlink_to(file)
    (linked / "b" / "up").symlink_to(linked)
    assert load_dataset(linked).to_record().fingerprint == load_dataset(root).to_record().fingerprint
    (linked / "c").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="c is broken"):
        load_dataset(linked)


def test_special_characters_in_names_are_preserved(make_source, load_dataset):
    names = sorted(["=SUM(A1)", "<b>x", "50% [é]", "two words", "a:b"])
    root = make_source(names, 3, name="my [tiles] 100%")
    dataset = load_dataset(root)
    assert dataset.classes == tuple(names)
    assert dataset.name == "my-tiles-100"
    assert "<b>x/00.png" in dataset.tiles.paths
    assert load_dataset(root, class_map=("=SUM(A1)=,a:b=c",)).classes == ("50% [é]", "<b>x", "c", "two words")


def test_names_are_distinct(make_source):
    sources = [str(make_source(name=name)) for name in ("lab1/tiles", "lab2/tiles", "x/lab2/tiles")]
    assert [dataset.name for dataset in load_datasets(sources, [], Reading(), 0)[0]] == [
        "lab1-tiles",
        "lab2-tiles",
        "lab2-tiles-2",
    ]


def test_invalid_source_raises(make_source, load_dataset, write_tile, tmp_path):
    (tmp_path / "nothing").mkdir()
    (tmp_path / "labels.xlsx").write_text("x")
    write_tile(make_source() / "overview.png")
    for name, message in {
        "absent": "no directory or file",
        "nothing": "holds no tiles",
        "labels.xlsx": "as CSV",
        "tiles": "outside any class directory: overview.png",
    }.items():
        with pytest.raises(InputError, match=message):
            load_dataset(tmp_path / name)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_FILE_COUNT", "may hold 2 files"), ("MAX_CLASS_COUNT", "may have 2 classes")]
)
def test_file_and_class_limits_are_enforced(make_source, load_dataset, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match=message):
        load_dataset(make_source("abc", 3))


def test_new_tiles_need_no_labels_and_no_minimum(make_source, tmp_path, read_new_tiles):
    flat = make_source(["."], 2, name="wrap/flat")
    for source in (flat, flat.parent, shutil.make_archive(tmp_path / "z", "zip", flat.parent)):
        tiles = read_new_tiles(str(source), Reading())
        assert (tiles.paths, tiles.labels.tolist(), tiles.classes) == (("00.png", "01.png"), [-1, -1], ())
    assert read_new_tiles(str(flat / "01.png"), Reading()).digests == tiles.digests[1:]
    assert read_new_tiles(str(flat.parent), Reading(), ["flat"]).classes == ("flat",)
    mixed = read_new_tiles(str(make_source(["b", "."], 1)), Reading(), ["b"]).align_classes(["a", "b"])
    assert Counter(mixed.labels.tolist()) == {-1: 1, 1: 1}
