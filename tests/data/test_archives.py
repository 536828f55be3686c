import shutil
import zipfile

import pytest

from histotune.core.errors import InputError
from histotune.data import limits


@pytest.fixture
def archive(make_source, tmp_path):
    shutil.make_archive(tmp_path / "tiles", "zip", make_source())
    return tmp_path / "tiles.zip"


@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "..\\out.png", "C:\\out.png", "{tmp}/out.png"])
def test_path_outside_target_directory_is_rejected(archive, load_dataset, tmp_path, private_home, name):
    with zipfile.ZipFile(archive, "a") as opened:
        opened.writestr(name.format(tmp=tmp_path), b"x")
    with pytest.raises(InputError, match="leaves its directory"):
        load_dataset(archive)
    assert not [*private_home.rglob("*.png"), *tmp_path.rglob("out.png")]


@pytest.mark.parametrize("limit", ["MAX_ARCHIVE_BYTES", "MAX_TILE_FILE_BYTES"])
def test_zip_above_size_limit_is_rejected_before_extraction(archive, load_dataset, monkeypatch, private_home, limit):
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(InputError, match="above the limit"):
        load_dataset(archive)
    assert not list(private_home.rglob("*.png"))


def test_zip_above_compression_ratio_is_rejected(archive, load_dataset):
    with zipfile.ZipFile(archive, "a") as opened:
        for index in range(6):
            opened.writestr(f"a/big{index}.tif", b"x")
            opened.filelist[-1].file_size = 200 * 10**6
    with pytest.raises(InputError, match=r"extracts to 1.2 GB, above the limit of 1.0 GB"):
        load_dataset(archive)


def test_truncated_zip_raises(archive, load_dataset):
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(InputError, match="Cannot extract"):
        load_dataset(archive)


@pytest.mark.parametrize("method", ["ZIP_DEFLATED", "ZIP_BZIP2", "ZIP_LZMA", "ZIP_ZSTANDARD"])
def test_damaged_compressed_data_raises_input_error(load_dataset, tmp_path, method):
    file = tmp_path / "tiles.zip"
    with zipfile.ZipFile(file, "w", getattr(zipfile, method)) as opened:
        opened.writestr("a/tile.png", bytes(range(256)) * 8)
    content = bytearray(file.read_bytes())
    start = content.index(b"a/tile.png") + len("a/tile.png") + 4
    content[start : start + 32] = b"\xff" * 32
    file.write_bytes(content)
    with pytest.raises(InputError, match="Cannot extract"):
        load_dataset(file)


def test_modified_zip_is_extracted_again(archive, load_dataset, write_tile, tmp_path):
    assert len(load_dataset(archive).tiles) == 12
    write_tile(tmp_path / "more.png")
    with zipfile.ZipFile(archive, "a") as opened:
        opened.write(tmp_path / "more.png", "a/more.png")
    assert len(load_dataset(archive).tiles) == 13


def test_windows_and_macos_member_names_are_decoded(make_source, load_dataset, tmp_path):
    root, file = make_source(["b", "XX"]), tmp_path / "t.zip"
    with zipfile.ZipFile(file, "w") as opened:
        for tile in root.rglob("*.png"):
            opened.writestr(f"{tile.parent.name}\\{tile.name}", tile.read_bytes())
    file.write_bytes(file.read_bytes().replace(b"XX\\", "é\\".encode()))
    assert load_dataset(file).classes == ("b", "é")
