from dataclasses import replace

import numpy as np
import pytest
import torch

from histotune.core.recipes import Recipe
from histotune.data.transforms.augment import to_float_tensor
from histotune.inference.gradcam import compute_gradcam
from histotune.models.network import build_network
from histotune.training.batches import SplitArrays, TrainingData
from support.networks import POOLED_RECIPE, train_network


def make_network(model, depth, image_size=64):
    network = build_network(Recipe(model=model, pretrained=False, image_size=image_size, depth=depth), 2)
    network.head.classes.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    return network


@pytest.mark.parametrize("depth", [None, 0, 1])
def test_linear_head_heatmap_equals_class_activation_map(depth):
    """Selvaraju et al. prove that Grad-CAM equals CAM for a linear head on pooled features."""
    network, pixels, classes = make_network("test_resnet", depth).eval(), torch.rand(2, 3, 64, 64), torch.tensor([1, 0])
    weights = network.head.classes.weight.detach()
    maps = network.backbone.forward_features(network.normalize_pixels(pixels)).detach()
    cam = torch.einsum("bc,bchw->bhw", (weights - weights.mean(0))[classes], maps).relu()
    cam = torch.nn.functional.interpolate(cam[:, None], 64, mode="bilinear")[:, 0]
    expected = (cam / cam.amax((1, 2), keepdim=True)).nan_to_num()
    assert expected.max() == 1
    torch.testing.assert_close(compute_gradcam(network, pixels, classes), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["test_efficientnet", "test_vit", "test_vit3", "test_mambaout", "pit_ti_224"])
def test_backbone_gets_heatmap_and_is_not_modified(model):
    network = make_network(model, depth=0)
    with torch.inference_mode():
        pixels = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)).repeat(2, 1, 1, 1)
        maps = compute_gradcam(network, pixels, torch.tensor([0, 1]))
    assert (maps.shape, maps.max()) == ((2, 64, 64), 1)
    assert maps.min() >= 0
    assert maps.std((1, 2)).max() > 0.01
    assert not torch.equal(maps[0], maps[1])
    assert network.training
    assert all(parameter.grad is None for parameter in network.parameters())


def test_untrained_network_gives_zero_heatmap():
    untrained = build_network(Recipe(model="test_resnet", pretrained=False, image_size=32), 2)
    assert not compute_gradcam(untrained, torch.rand(1, 3, 32, 32), torch.tensor([0])).ne(0).any()


def test_pooled_head_heatmap_localizes_discriminative_patch():
    labels, pixels = np.arange(64) % 2, np.random.default_rng(0).integers(100, 140, (64, 64, 64, 3), dtype=np.uint8)
    pixels[labels == 1, :24, 40:] = 255, 0, 0
    recipe = replace(POOLED_RECIPE, model="test_resnet", image_size=64, head="probe", reach=0.6)
    network, _ = train_network(recipe, TrainingData(*[SplitArrays(pixels, labels)] * 2, 2), class_count=2)
    heatmap = compute_gradcam(network, to_float_tensor(torch.from_numpy(pixels[1:2])), torch.tensor([1]))[0]
    assert heatmap.max() == 1 and heatmap[:24, 40:].mean() > 5 * heatmap[32:].mean()
