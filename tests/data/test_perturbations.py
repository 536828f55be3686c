import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from histotune.data.transforms.perturbations import PERTURBATIONS, apply_perturbation


@pytest.fixture
def tiles():
    coarse = torch.rand(6, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(0.3 + 0.6 * coarse, 32, mode="bilinear")


@pytest.mark.parametrize("kind", PERTURBATIONS)
def test_perturbation_is_monotonic_and_independent_of_batch(kind, tiles):
    before, distances = tiles.clone(), [0]
    for level in PERTURBATIONS[kind][1]:
        changed = apply_perturbation(tiles, kind, level, 0, 0)
        assert changed.shape == tiles.shape and 0 <= changed.min() <= changed.max() <= 1
        assert torch.allclose(changed[4:], apply_perturbation(tiles[4:], kind, level, 0, 4), atol=1e-6)
        distances.append((changed - tiles).abs().mean())
        assert distances[-1] > distances[-2]
    assert torch.equal(tiles, before) and distances[1] < 0.1


def test_noise_level_is_standard_deviation():
    grey = torch.full((4, 3, 64, 64), 0.5)
    assert (apply_perturbation(grey, "noise", 0.1, 0, 0) - grey).std().item() == pytest.approx(0.1, rel=0.02)


def test_blur_agrees_with_scipy(tiles):
    expected = gaussian_filter(tiles.numpy(), 2, mode="mirror", truncate=3, axes=(2, 3))
    np.testing.assert_allclose(apply_perturbation(tiles, "blur", 2, 0, 0), expected, atol=1e-5)


def test_stain_shift_moves_both_stains_by_its_level_in_every_direction():
    densities = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]]).T.reshape(3, 1, 2)
    gains = -apply_perturbation((-densities).exp().expand(40, 3, 1, 2), "stain", 0.25, 0, 0).log() / densities
    actual = {tuple(pair) for pair in gains.reshape(-1, 2).double().round(decimals=3).tolist()}
    assert actual == {(0.75, 0.75), (0.75, 1.25), (1.25, 0.75), (1.25, 1.25)}
