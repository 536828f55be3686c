import gzip
import io
import json
import shutil
import tarfile

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from histotune.core.csv_io import encode_csv
from histotune.core.errors import InputError
from histotune.data.options import Reading
from histotune.data.pixel_cache import load_pixels
from histotune.storage import remote
from histotune.storage.files import Directory

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)
LABELS = np.arange(24) % 2
ROWS = {"train": range(16), "valid": range(16, 20), "test": range(20, 24)}


def encode_png(row):
    Image.fromarray(PIXELS[row]).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_tar(file, members):
    with tarfile.open(file, "w:gz" if file.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file


def write_patch_camelyon(directory):
    for split, rows in ROWS.items():
        prefix = f"{directory}/camelyonpatch_level_2_split_{split}"
        for name, array in (("x", PIXELS[rows]), ("y", LABELS[rows].reshape(-1, 1, 1, 1)), ("mask", PIXELS[rows])):
            with h5py.File(content := io.BytesIO(), "w") as file:
                file[name] = array
            with gzip.open(f"{prefix}_{name}.h5.gz", "wb") as stream:
                stream.write(content.getvalue())
        table = encode_csv(["", "coord_y", "wsi"], [(row, row, f"camelyon16_{split}_{row // 2}") for row in rows])
        (directory / f"{prefix}_meta.csv").write_bytes(table)
    return directory


def write_medmnist(directory):
    arrays = {f"{split}_images": PIXELS[rows] for split, rows in ROWS.items()}
    arrays |= {f"{split}_labels": LABELS[rows, None] for split, rows in ROWS.items()}
    np.savez_compressed(directory / "pathmnist.npz", **arrays)
    return directory / "pathmnist.npz"


def write_parquet(directory):
    features = {"image": {"_type": "Image"}, "label": {"names": ["tumor", "normal"], "_type": "ClassLabel"}}
    (directory / "data").mkdir()
    for split, rows in ROWS.items():
        images = [{"bytes": encode_png(row), "path": f"TCGA-AA-{row // 2:04}-01Z_{row}.png"} for row in rows]
        table = pyarrow.table({"image": images, "label": 1 - LABELS[rows]})
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        pyarrow.parquet.write_table(table, directory / f"data/{split}-00000-of-00001.parquet")
    return directory


def write_webdataset(directory):
    for split, rows in ROWS.items():
        members = {}
        for index, row in enumerate(rows):
            members[f"{index:04}.png"], members[f"{index:04}.cls"] = encode_png(row), str(LABELS[row]).encode()
            members[f"{index:04}.json"] = json.dumps({"patient_id": row // 2}).encode()
        write_tar(directory / f"{split}-000000.tar", members)
    return directory


def write_plain_tar(directory):
    members = {f"./set/{split}/{LABELS[row]}/{row}.png": encode_png(row) for split in ROWS for row in ROWS[split]}
    return write_tar(directory / "set.tar.gz", members)


def write_zipped_npz(directory):
    return shutil.make_archive(directory.parent / "download", "zip", write_medmnist(directory).parent)


WRITERS = {write_patch_camelyon: 12, write_medmnist: 0, write_parquet: 12, write_webdataset: 12, write_plain_tar: 0}


@pytest.mark.parametrize("write", [*WRITERS, write_zipped_npz])
def test_container_gives_its_pixels_labels_splits_and_groups(tmp_path, load_dataset, write):
    (tmp_path / "set").mkdir()
    dataset = load_dataset(write(tmp_path / "set"))
    for tiles, rows in zip((dataset.train, dataset.val, dataset.test), ROWS.values(), strict=True):
        actual = {pixels.tobytes(): label for pixels, label in zip(load_pixels(tiles, 8), tiles.labels, strict=True)}
        assert actual == {PIXELS[row].tobytes(): LABELS[row] for row in rows}
    assert dataset.to_record().groups == WRITERS.get(write, 0)
    assert dataset.classes == (("normal", "tumor") if write is write_parquet else ("0", "1"))


def write_bare_name_manifest(directory):
    (directory / "images").mkdir()
    for row in range(24):
        (directory / f"images/t{row}.png").write_bytes(encode_png(row))
    (directory / "labels.csv").write_bytes(encode_csv(["id", "label"], [(f"t{row}", row % 2) for row in range(24)]))
    return directory / "labels.csv"


@pytest.mark.parametrize("write", [*WRITERS, write_bare_name_manifest])
def test_remote_container_equals_local_one(tmp_path, load_dataset, monkeypatch, write):
    (tmp_path / "set").mkdir()
    source, bucket = write(tmp_path / "set"), Directory(f"memory://{tmp_path.name}")
    for file in filter(lambda path: path.is_file(), (tmp_path / "set").rglob("*")):
        bucket.write_file(str(file.relative_to(tmp_path)), file.read_bytes())
    (dataset,), _ = remote.load_datasets([bucket.get_path(str(source.relative_to(tmp_path)))], [], Reading(), 0)
    assert dataset.to_record().fingerprint == load_dataset(source).to_record().fingerprint
    monkeypatch.setenv("HISTOTUNE_CACHE", str(tmp_path / "node"))
    tiles = remote.ensure_local_copy(dataset.test)
    assert tiles.root.startswith(str(tmp_path / "node")) and len(load_pixels(tiles, 8)) == len(tiles)


def test_channels_first_images_and_one_hot_labels_are_read(tmp_path, load_dataset):
    with h5py.File(tmp_path / "tiles.h5", "w") as file:
        file.update(images=PIXELS.transpose(0, 3, 1, 2), labels=np.eye(2)[LABELS], patient=np.arange(24) // 4)
    tiles = load_dataset(tmp_path / "tiles.h5").tiles
    assert np.array_equal(load_pixels(tiles, 8), PIXELS) and np.array_equal(tiles.labels, LABELS)
    assert len(set(tiles.groups)) == 6


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS / 255, "y": LABELS}, "float64 with the shape"),
        ({"x": np.zeros((24, 8, 8, 8), np.uint8), "y": LABELS}, r"shape \(24, 8, 8, 8\)"),
        ({"x": PIXELS, "y": np.ones((24, 3))}, "a tile must have one class"),
        ({"x": PIXELS, "y": LABELS[:-1]}, "24 images in `x`, but 23 values"),
        ({"x": PIXELS, "x2": PIXELS, "y": LABELS}, "several image arrays"),
        ({"x": PIXELS}, "no label column"),
        ({"y": LABELS}, "holds no tiles"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "array of Python objects"),
    ],
)
def test_invalid_arrays_raise(tmp_path, load_dataset, arrays, message):
    np.savez(tmp_path / "tiles.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "tiles.npz")


@pytest.mark.parametrize("name", ["t.npz", "t.h5", "t.h5.gz", "t.parquet", "t.tar", "t.xlsx", "t.jsonl"])
def test_damaged_container_raises(tmp_path, load_dataset, name):
    (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=f"Cannot (extract|read) .*{name}"):
        load_dataset(tmp_path / name)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["../out.png"], "leaves its directory"), (["0.png", "0.mask.png", "0.cls"], "two images for one sample")],
)
def test_invalid_tar_members_raise(tmp_path, load_dataset, names, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_tar(tmp_path / "t.tar", dict.fromkeys(names, b"1")))


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS, "train_idx": np.arange(20), "test_idx": np.arange(20, 24)},
        {"images": PIXELS, "labels": LABELS, "is_test": np.arange(24) >= 20},
        {"Xtrain": PIXELS[:20], "ytrain": LABELS[:20], "Xtest": PIXELS[20:], "ytest": LABELS[20:]},
    ],
)
def test_split_arrays_are_kept(tmp_path, load_dataset, arrays):
    np.savez(tmp_path / "set.npz", **arrays)
    assert (load_pixels(load_dataset(tmp_path / "set.npz").test, 8)[:] == PIXELS[20:]).all()


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_original_file_names_give_patients(tmp_path, load_dataset, suffix):
    columns = {"label": LABELS, "path": [f"slides/patient_{row // 4}/{row}.tif" for row in range(24)]}
    np.savez(tmp_path / "set.npz", images=PIXELS, **columns)
    table = pyarrow.table({"image": list(map(encode_png, range(24))), **columns})
    pyarrow.parquet.write_table(table, tmp_path / "set.parquet")
    assert load_dataset(tmp_path / f"set.{suffix}").tiles.groups == tuple(f"patient_{row // 4}" for row in range(24))


def test_partition_directories_and_nested_fields_are_columns(tmp_path, load_dataset):
    details = [{"patient_id": row // 4, "x": row} for row in range(24)]
    table = pyarrow.table({"image": list(map(encode_png, range(24))), "label": LABELS, "meta": details})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "set", partition_cols=["label"])
    dataset = load_dataset(tmp_path / "set")
    assert (dataset.tiles.labels.tolist(), dataset.to_record().groups) == ([0] * 12 + [1] * 12, 6)


def test_hdf5_attributes_are_columns(tmp_path, load_dataset):
    (tmp_path / "set").mkdir()
    for slide in range(12):
        with h5py.File(tmp_path / f"set/{slide:02}.h5", "w") as file:
            file["imgs"] = PIXELS[2 * slide : 2 * slide + 2]
            file.attrs.update(label="ab"[slide % 2], patient=slide // 2)
    dataset = load_dataset(tmp_path / "set")
    assert (dataset.tiles.labels.tolist(), dataset.to_record().groups) == ([0, 0, 1, 1] * 6, 6)
