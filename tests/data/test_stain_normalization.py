"""Stain normalization agrees with torchstain, and is a per-tile function that is defined for every tile."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchstain.numpy.normalizers import NumpyMacenkoNormalizer, NumpyReinhardNormalizer

from histotune.data.transforms.augment import to_float_tensor
from histotune.data.transforms.stain_normalization import NORMALIZERS, ReinhardNormalizer
from support.training import make_stained_tiles

METHODS = pytest.mark.parametrize("method", ["macenko", "reinhard"])
TILES = make_stained_tiles(6, 48)


def normalize_tiles(method, tiles):
    return NORMALIZERS[method]()(to_float_tensor(torch.from_numpy(tiles)))


def assert_agrees_with_torchstain(method, tiles):
    if method == "macenko":
        expected = [NumpyMacenkoNormalizer().normalize(tile, stains=False)[0] for tile in tiles]
    else:
        reference = NumpyReinhardNormalizer()
        reference.target_means = ReinhardNormalizer.REFERENCE_MEAN
        reference.target_stds = ReinhardNormalizer.REFERENCE_STD
        expected = list(map(reference.normalize, tiles))
    actual = 255 * normalize_tiles(method, tiles).permute(0, 2, 3, 1).numpy()
    assert np.abs(actual - tiles).mean() > 5
    np.testing.assert_allclose(actual, np.stack(expected) + 0.5, atol=0.6)  # torchstain rounds down to integers.


@METHODS
def test_synthetic_tiles_agree_with_torchstain(method):
    assert_agrees_with_torchstain(method, TILES)


@METHODS
@pytest.mark.parametrize(("dataset", "pattern"), [("kather2016", "0[1-6]*/*"), ("crc-val-he-7k", "[LMNST]*/*")])
def test_real_tiles_agree_with_torchstain(method, dataset, pattern, shared):
    paths = sorted((shared / f"data/{dataset}-sample").glob(pattern))
    assert_agrees_with_torchstain(method, np.stack([np.array(Image.open(path)) for path in paths[:: len(paths) // 12]]))


@METHODS
def test_a_tile_depends_on_neither_its_batch_nor_autocast(method):
    with torch.autocast("cpu", torch.bfloat16):
        actual = torch.cat([normalize_tiles(method, tile[None]) for tile in TILES])
    torch.testing.assert_close(actual, normalize_tiles(method, TILES), rtol=0, atol=1e-5)


@METHODS
def test_blank_and_one_colour_tiles_are_unchanged(method):
    colours = np.array([(255, 255, 255), (0, 0, 0), (128, 128, 128), (200, 100, 150), (255, 0, 0)], np.uint8)
    glass = np.random.default_rng(0).integers(238, 242, (1, 48, 48, 3), dtype=np.uint8)
    tiles = np.concatenate([np.broadcast_to(colours[:, None, None], (5, 48, 48, 3)), glass])
    assert torch.equal(normalize_tiles(method, tiles), to_float_tensor(torch.from_numpy(tiles)))


@METHODS
def test_degenerate_tiles_stay_in_range(method):
    generator = np.random.default_rng(0)
    grey = TILES[..., :1].repeat(3, 3)
    two_colours = np.where(generator.random((20, 48, 48, 1)) < 0.5, *generator.integers(0, 256, (2, 20, 1, 1, 3)))
    speck = np.full((1, 48, 48, 3), 255)
    speck[0, 0, 0] = 100, 50, 120
    noise = generator.integers(0, 256, (4, 48, 48, 3))
    actual = normalize_tiles(method, np.concatenate([grey, two_colours, speck, noise]).astype(np.uint8))
    assert ((actual >= 0) & (actual <= 1)).all()
