import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from histotune.core.errors import HistotuneError, InputError
from histotune.data import cache
from histotune.data.options import Reading
from histotune.data.pixel_cache import compute_field_of_view, load_pixels, stream_pixels


def list_store_sizes(home):
    return sorted(path.stat().st_size for path in home.glob("cache/pixels/*.u8"))


def test_cache_is_ordered_and_read_only(make_source, load_dataset, private_home):
    root = make_source()
    dataset = load_dataset(root)
    stored = load_pixels(dataset.train, 8)
    stored[0].fill(0)
    assert np.array_equal(stored, [np.asarray(Image.open(root / path)) for path in dataset.train.paths])
    assert list_store_sizes(private_home) == [len(dataset.train) * 8 * 8 * 3]
    assert load_pixels(dataset.train.select_rows([]), 8).shape == (0, 8, 8, 3)


def test_streaming_gives_the_same_pixels_and_stores_none(make_source, load_dataset, write_tile, private_home):
    root = make_source()
    write_tile(root / "a/oblong.png", (20, 11))
    tiles = load_dataset(root, mpp=("1",)).tiles
    batches = list(stream_pixels(tiles, 5, 12, batch_size=5))
    assert [len(batch) for batch in batches] == [5, 5, 3]
    assert not (private_home / "cache/pixels").exists()
    assert np.array_equal(np.concatenate(batches), load_pixels(tiles, 5, 12))
    assert not np.array_equal(load_pixels(tiles, 5), load_pixels(tiles, 5, 12))


def test_shrinking_is_antialiased(tmp_path, read_new_tiles):
    Image.fromarray((np.indices((63, 63)).sum(axis=0) % 2 * 255).astype(np.uint8)).save(tmp_path / "chequer.png")
    assert np.abs(load_pixels(read_new_tiles(str(tmp_path), Reading()), 9)[:].astype(int) - 128).max() < 8


def test_cache_is_rebuilt_only_if_truncated(make_source, load_dataset, monkeypatch, private_home):
    tiles = load_dataset(make_source()).tiles
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file, **options: opened.append(file) or open_image(file, **options))
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(lambda _: load_pixels(tiles, 6), range(3)))
    assert len(opened) == 12
    expected, file = np.array(stores[0]), next(private_home.glob("cache/pixels/*.u8"))
    del stores
    file.write_bytes(expected.tobytes()[:100])
    assert np.array_equal(load_pixels(tiles, 6), expected)


def test_file_changed_or_lost_since_the_scan_is_an_error(make_source, load_dataset, write_tile, private_home):
    root = make_source()
    tiles = load_dataset(root).tiles
    write_tile(root / "b/03.png")
    with pytest.raises(InputError, match=r"b/03.png has changed"):
        load_pixels(tiles, 8)
    (root / "b/03.png").unlink()
    with pytest.raises(InputError, match=r"b/03.png was readable .* no such file"):
        load_pixels(tiles, 8)
    assert list_store_sizes(private_home) == [0]


def test_folds_share_one_store_and_decode_only_their_own_tiles(make_source, load_dataset, private_home):
    tiles = load_dataset(make_source()).tiles
    expected = np.concatenate(list(stream_pixels(tiles, 8)))
    folds = [([0, 1, 2, 3, 0], 4), ([7, 2, 5, 1], 6), (list(range(12)), 12), ([11, 3], 12)]
    for rows, stored_count in folds:
        assert np.array_equal(load_pixels(tiles.select_rows(rows), 8), expected[rows])
        assert list_store_sizes(private_home) == [stored_count * 8 * 8 * 3]


def test_limit_evicts_the_least_recently_used_store_that_is_not_in_use(
    make_source, load_dataset, private_home, monkeypatch
):
    tiles = load_dataset(make_source()).tiles
    monkeypatch.setenv("HISTOTUNE_PIXEL_CACHE_GB", str(12 * 3 * (8**2 + 9**2 + 10**2 + 1) / 1e9))
    in_use = load_pixels(tiles, 8)
    for size in (9, 10, 9, 7):
        time.sleep(0.02)  # File times are coarse.
        load_pixels(tiles, size)
    assert list_store_sizes(private_home) == [12 * 3 * size**2 for size in (7, 8, 9)]
    assert np.array_equal(in_use, np.concatenate(list(stream_pixels(tiles, 8))))


@pytest.mark.parametrize("stored_count", [0, 5])
def test_tiles_beyond_the_limit_are_decoded_on_access(
    make_source, load_dataset, private_home, monkeypatch, stored_count
):
    tiles = load_dataset(make_source()).tiles
    monkeypatch.setenv("HISTOTUNE_PIXEL_CACHE_GB", str((stored_count * 8 * 8 * 3 + 1) / 1e9))
    pixels, expected = load_pixels(tiles, 8), np.concatenate(list(stream_pixels(tiles, 8)))
    for indices in (0, 11, slice(3, 9), np.array([11, 0, 7, 4]), []):
        assert np.array_equal(pixels[indices], expected[indices])
    assert list_store_sizes(private_home) == [stored_count * 8 * 8 * 3]
    assert any("HISTOTUNE_PIXEL_CACHE_GB" in message for message in cache.pop_warnings())


def test_insufficient_disk_space_raises_before_writing(make_source, load_dataset, private_home, monkeypatch):
    monkeypatch.setenv("HISTOTUNE_PIXEL_CACHE_GB", "inf")
    side = int(shutil.disk_usage(private_home).total ** 0.5)
    with pytest.raises(HistotuneError, match=r"Storing 12 tiles .* takes .* free.*HISTOTUNE_CACHE"):
        load_pixels(load_dataset(make_source()).tiles, side)


def test_another_field_of_view_is_cropped_or_mirrored(make_source, load_with_external, write_tile, tmp_path):
    wide, narrow = write_tile(tmp_path / "outside/a/1.png", (12, 12)), write_tile(tmp_path / "outside/b/2.png", (4, 4))
    training, external = load_with_external(make_source(), tmp_path / "outside", mpp=("0.5",))
    assert compute_field_of_view(training.train) == 4
    cropped, mirrored = load_pixels(external.as_test_for(training), 8, 4)
    assert np.array_equal(cropped, wide[2:10, 2:10])
    mirror_indices = [1, 0, 0, 1, 2, 3, 3, 2]
    assert np.array_equal(mirrored, narrow[mirror_indices][:, mirror_indices])


def test_field_of_view_applies_only_with_known_mpp(write_tile, tmp_path, read_new_tiles):
    values = write_tile(tmp_path / "new/1.png")
    coarse, unknown = (read_new_tiles(str(tmp_path / "new"), Reading(mpp=mpp)) for mpp in (("1",), ()))
    assert np.array_equal(load_pixels(coarse, 4, 4)[0], values[2:6, 2:6])
    assert compute_field_of_view(unknown) is None
    assert np.array_equal(load_pixels(unknown, 8, 4)[0], values)


def test_field_of_view_above_ratio_limit_is_rejected(make_source, load_with_external):
    with pytest.raises(InputError, match="check --mpp"):
        load_with_external(make_source(), make_source(name="outside"), mpp=("0.5", "outside:0.0005"))
