import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter
from torchvision.transforms.v2 import functional as tv

from histotune.core.recipes import Augment
from histotune.data.transforms import augment

ALL = Augment(flips="both", rotate=20, shift=0.1, shear=5, zoom=0.1, color=0.2, stain=0.3, tint=0.1, focus=0.5)


def make_tiles(count, size=24):
    return torch.rand(count, size, size, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)


@given(st.lists(st.integers(0, 11), min_size=1, max_size=12), st.integers(0, 99))
def test_augmentation_is_independent_of_batch_composition(rows, seed):
    pixels, parameters = make_tiles(12), augment.sample_parameters(ALL, seed, 1, 12)
    assert torch.equal(
        augment.apply_augmentation(ALL, pixels[rows], parameters[rows]),
        augment.apply_augmentation(ALL, pixels, parameters)[rows],
    )


def test_parameters_differ_by_seed_and_epoch():
    assert (
        len({augment.sample_parameters(ALL, seed, epoch, 4).numpy().tobytes() for seed in (1, 2) for epoch in (1, 2)})
        == 4
    )


@pytest.mark.parametrize(("flips", "orientations"), [("horizontal", [(), (2,)]), ("both", [(), (1,), (2,), (1, 2)])])
def test_flips_move_pixels_and_nothing_else(flips, orientations):
    pixels, augmentation = make_tiles(40), Augment(flips=flips)
    changed = augment.apply_augmentation(augmentation, pixels, augment.sample_parameters(augmentation, 0, 1, 40))
    matches = [
        [orientation for orientation in orientations if torch.allclose(tile.flip(orientation), new, atol=1e-5)]
        for tile, new in zip(pixels, changed, strict=True)
    ]
    assert {orientation for (orientation,) in matches} == set(orientations)


def test_rotation_agrees_with_torchvision_and_keeps_to_its_range():
    augmentation = Augment(rotate=15)
    parameters = augment.sample_parameters(augmentation, 0, 1, 500)
    degrees = np.degrees(np.arctan2(parameters[:, 3].numpy(), parameters[:, 0].numpy()))
    assert -15 <= degrees.min() < -14 and 14 < degrees.max() <= 15
    pixels = make_tiles(1, 40)
    expected = tv.rotate(pixels, float(degrees[0]), interpolation=tv.InterpolationMode.BILINEAR)
    inner = (..., slice(8, 32), slice(8, 32))
    assert torch.allclose(
        augment.apply_augmentation(augmentation, pixels, parameters[:1])[inner], expected[inner], atol=1e-4
    )


def test_color_agrees_with_torchvision():
    augmentation, pixels = Augment(color=0.4), make_tiles(1)
    parameters = augment.sample_parameters(augmentation, 0, 1, 1)
    brightness, contrast, saturation = parameters[0, 6:9].tolist()
    expected = tv.adjust_saturation(tv.adjust_contrast(tv.adjust_brightness(pixels, brightness), contrast), saturation)
    assert torch.allclose(augment.apply_augmentation(augmentation, pixels, parameters), expected, atol=1e-3)


def test_stain_scales_each_stain_within_its_range_and_leaves_glass_white():
    # By Beer and Lambert: a pixel each of haematoxylin, eosin and DAB alone, and one of glass.
    densities = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78], [0, 0, 0]]).T.reshape(3, 2, 2)
    augmentation = Augment(stain=0.4)
    changed = augment.apply_augmentation(
        augmentation, (-densities).exp().expand(500, 3, 2, 2), augment.sample_parameters(augmentation, 0, 1, 500)
    ).flatten(2)
    gains = (-changed.log() / densities.flatten(1))[..., :3]
    assert torch.allclose(gains, gains[:, :1], atol=1e-4) and (changed[..., 3] == 1).all()
    assert 0.6 <= gains.min() < 0.61 and 1.39 < gains.max() <= 1.4
    assert torch.corrcoef(gains[:, 0].T).fill_diagonal_(0).abs().max() < 0.15


def test_all_flips_are_the_eight_symmetries_of_a_square():
    pixels, augmentation = make_tiles(80), Augment(flips="all")
    changed, seen = (
        augment.apply_augmentation(augmentation, pixels, augment.sample_parameters(augmentation, 0, 1, 80)),
        set(),
    )
    for old, new in zip(pixels.numpy(), changed.numpy(), strict=True):
        orientations = [np.rot90(side, turns, (1, 2)) for side in (old, old[:, ::-1]) for turns in range(4)]
        (orientation,) = [
            index for index, orientation in enumerate(orientations) if np.allclose(orientation, new, atol=1e-5)
        ]
        seen.add(orientation)
    assert len(seen) == 8


def test_focus_ranges_from_box_blur_to_unsharp_mask():
    pixels, augmentation = 0.4 + make_tiles(50) / 5, Augment(focus=1)
    parameters = augment.sample_parameters(augmentation, 0, 1, 50)
    detail = pixels.numpy() - uniform_filter(pixels.numpy(), (1, 1, 3, 3))
    expected = pixels.numpy() + parameters[:, -1].view(-1, 1, 1, 1).numpy() * detail
    np.testing.assert_allclose(
        augment.apply_augmentation(augmentation, pixels, parameters)[..., 1:-1, 1:-1],
        expected[..., 1:-1, 1:-1],
        atol=1e-6,
    )
    assert parameters[:, -1].min() < -0.8 < 0.8 < parameters[:, -1].max()


def test_tint_changes_the_color_of_tissue_and_leaves_glass_white():
    pixels, augmentation = torch.tensor([0.5, 1.0]).expand(20, 3, 2, 2), Augment(tint=0.2)
    changed = augment.apply_augmentation(augmentation, pixels, augment.sample_parameters(augmentation, 0, 1, 20))
    assert (changed[..., 1] == 1).all() and (changed[..., 0].std(1) > 0).all()
    assert 0.5**1.6 <= changed[..., 0].min() < changed[..., 0].max() <= 0.5**0.4
