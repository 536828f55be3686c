"""Small trained networks and saved models for the tests of heads, probes and inference."""

from dataclasses import replace

import numpy as np
import torch

from histotune.core.recipes import Recipe
from histotune.data.transforms.augment import to_float_tensor
from histotune.inference.saved_model import serialize_model
from histotune.models.network import build_network
from histotune.training.batches import SplitArrays, TrainingData
from histotune.training.loop import fit
from support.training import CPU

POOLED_RECIPE = Recipe(model="test_efficientnet", pretrained=False, image_size=32, head="pooled", batch_size=8, lr=3e-3)


def make_low_contrast_split(tile_count, seed):
    """Return noise tiles of three classes with a weak signal, so that predicted probabilities do not saturate."""
    labels = np.arange(tile_count) % 3
    pixels = np.random.default_rng(seed).integers(0, 200, (tile_count, 32, 32, 3), dtype=np.uint8)
    pixels[np.arange(tile_count), :, :, labels] += 20
    return SplitArrays(pixels, labels)


LOW_CONTRAST_DATA = TrainingData(make_low_contrast_split(48, 0), make_low_contrast_split(12, 1), 3)
VAL_TILES = to_float_tensor(torch.from_numpy(LOW_CONTRAST_DATA.val.pixels))


def train_network(recipe, data=LOW_CONTRAST_DATA, class_count=3):
    """Return the trained network in eval mode, and the metrics of its epochs."""
    *_, final_state = fit(recipe, data, CPU)
    network = build_network(recipe, class_count)
    network.load_learned_state(final_state.tensors)
    return network.eval(), final_state.epochs


def save_model(directory, network, classes="abc", field_of_view=None):
    """Write the files of a saved model into `directory`."""
    for name, content in serialize_model(network, classes, field_of_view).items():
        (directory / name).write_bytes(content)


def make_smooth_tiles(tile_count):
    """Return uint8 tiles (tiles, 32, 32, 3) that differ in color and pattern."""
    coarse = torch.rand(tile_count, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    return (
        torch.nn.functional.interpolate(coarse, 32, mode="bilinear").mul(255).byte().permute(0, 2, 3, 1).numpy().copy()
    )


@torch.no_grad()
def make_random_network(**changes):
    """Return an untrained network in eval mode whose output layer has a standard deviation of 1 on smooth tiles."""
    network = build_network(replace(POOLED_RECIPE, **{"head": "linear", "depth": 1} | changes), 3).eval()
    layer, outputs = network.head.classes, []
    layer.weight.normal_(generator=torch.Generator().manual_seed(0))
    with layer.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        network(to_float_tensor(torch.from_numpy(make_smooth_tiles(16))))
    layer.weight /= outputs[0].std(0)[:, None]
    layer.bias -= outputs[0].mean(0) / outputs[0].std(0)
    return network


@torch.no_grad()
def compute_eager_probabilities(network, tiles):
    """Return the probabilities for uint8 tiles from one plain call of a network on the CPU."""
    return network(to_float_tensor(torch.from_numpy(tiles))).softmax(1).numpy()
