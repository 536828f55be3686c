"""Remote sources in an in-memory object store. tests/benchmarks/three_nodes.py covers S3."""

import fcntl
import io
import os
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from histotune.core.errors import InputError
from histotune.data import cache, dataset, pixel_cache
from histotune.data.options import Reading
from histotune.data.readers.formats.containers import unpack_source
from histotune.storage import remote
from histotune.storage.files import Directory


def encode_tile(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


TILES = {f"set/{'ab'[index % 2]}/{index}.png": encode_tile(index) for index in range(14)}


def write_sources(directory):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in TILES.items():
            directory.write_file(name, content)
            archive.writestr(name, content)
    directory.write_file("set.zip", buffer.getvalue())
    manifest_lines = ["path,label\n", *(f"../{name},{name[4]}\n" for name in TILES)]
    directory.write_file("lists/set.csv", "".join(manifest_lines).encode())


def load_source(source):
    return remote.load_datasets([source], [], Reading(), 0)[0][0]


@pytest.mark.parametrize("name", ["set", "set/", "set.zip", "lists/set.csv"])
def test_remote_source_equals_local_source_without_shared_disk(name, bucket, tmp_path, monkeypatch):
    write_sources(bucket)
    write_sources(Directory(tmp_path))
    (local_dataset,), _ = dataset.load_datasets([str(tmp_path / name)], [], Reading(), 0)
    remote_dataset = load_source(bucket.get_path(name))
    assert (remote_dataset.name, remote_dataset.to_record().fingerprint) == (
        "set",
        local_dataset.to_record().fingerprint,
    )
    expected = np.array(pixel_cache.load_pixels(local_dataset.train, 8))
    monkeypatch.setenv("HISTOTUNE_CACHE", str(tmp_path / "node"))
    node_tiles = remote.ensure_local_copy(remote_dataset.train)
    assert Path(node_tiles.root).is_relative_to(tmp_path / "node")
    assert np.array_equal(pixel_cache.load_pixels(node_tiles, 8), expected)


def test_sync_mirrors_the_store_and_downloads_only_changed_objects(bucket):
    write_sources(bucket)
    bucket.write_file("set/c/gone.png", encode_tile(98))
    root = remote.sync_remote_source(bucket.get_path("set"))
    unchanged_ctime = (root / "a/2.png").stat().st_ctime_ns
    bucket.remove_file("set/c/gone.png")
    # The in-memory store has no ETag, and an overwrite keeps the creation time, which is its only version marker.
    bucket.remove_file("set/a/0.png")
    bucket.write_file("set/a/0.png", encode_tile(99))
    os.truncate(root / "b/1.png", 5)
    assert load_source(bucket.get_path("set")).classes == ("a", "b")
    assert ((root / "a/0.png").read_bytes(), (root / "b/1.png").read_bytes()) == (encode_tile(99), encode_tile(1))
    assert (root / "a/2.png").stat().st_ctime_ns == unchanged_ctime


def test_missing_source_and_absolute_manifest_path_are_rejected(bucket):
    bucket.write_file("absolute.csv", b"path,label\n/tiles/1.png,a\n")
    with pytest.raises(InputError, match=r"There is nothing at memory://.*missing"):
        load_source(bucket.get_path("missing"))
    with pytest.raises(InputError, match="must be relative to its directory"):
        load_source(bucket.get_path("absolute.csv"))


@pytest.mark.parametrize("kind", ["remote", "extracted"])
def test_the_least_recently_used_copy_that_no_process_reads_is_evicted(kind, bucket, tmp_path, monkeypatch):
    def read_copy(name):
        if kind == "remote":
            return remote.sync_remote_source(bucket.get_path(name)).parents[-len(private_root.parts) - 2]
        return unpack_source(tmp_path / f"{name}.zip")

    private_root = tmp_path / "node"
    monkeypatch.setenv("HISTOTUNE_CACHE", str(private_root))
    monkeypatch.setenv("HISTOTUNE_SOURCE_CACHE_GB", str(35_000 / 1e9))
    for name in "abcde":
        bucket.write_file(f"{name}/x/1.png", bytes(10_000))
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr("x/1.png", bytes(10_000))
    copies = {}
    for name in "abcb":
        copies[name] = read_copy(name)
        cache.release_source_copies()
        time.sleep(0.02)  # Longer than the resolution of file times.
    with cache.lock_file(copies["a"].with_name(f".{copies['a'].name}.users"), fcntl.LOCK_SH):  # As another process.
        copies["d"] = read_copy("d")
    assert [name for name, path in copies.items() if path.exists()] == list("abd")

    monkeypatch.setenv("HISTOTUNE_SOURCE_CACHE_GB", "0")
    copies["e"] = read_copy("e")
    assert [name for name, path in copies.items() if path.exists()] == list("de")
    assert list(read_copy("c").rglob("1.png"))
