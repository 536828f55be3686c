"""A small recipe and learnable synthetic tiles for the trainer's tests."""

import numpy as np
import torch

from histotune.core.recipes import Augment, Recipe
from histotune.models.hardware import Hardware
from histotune.training.batches import SplitArrays, TrainingData
from histotune.training.loop import fit

CPU = Hardware(torch.device("cpu"), "fp32", "test")
RECIPE = Recipe(
    model="test_efficientnet",
    pretrained=False,
    image_size=32,
    head="dense",
    lr=3e-3,
    batch_size=8,
    epochs=3,
    augment=Augment(flips="both", rotate=15, color=0.1),
)


def make_split(tile_count, seed, size=32):
    """Return noise tiles of three classes, in which the class's colour channel is brighter."""
    labels = np.arange(tile_count) % 3
    pixels = np.random.default_rng(seed).integers(0, 150, (tile_count, size, size, 3), dtype=np.uint8)
    pixels[np.arange(tile_count), :, :, labels] += 100
    return SplitArrays(pixels, labels)


def make_stained_tiles(tile_count, size=32):
    """Return uint8 tiles of two stains, whose colours and strengths differ between tiles."""
    generator = np.random.default_rng(0)
    stains = np.array([[0.65, 0.70, 0.29], [0.2, 0.9, 0.4]]) + generator.uniform(-0.1, 0.1, (tile_count, 1, 2, 3))
    amounts = generator.gamma(2, 0.2, (tile_count, size, size, 2)) * generator.uniform(0.5, 1.5, (tile_count, 1, 1, 2))
    return (240 * np.exp(-amounts @ stains)).astype(np.uint8)


def make_data(train_count, val_count, size=32):
    return TrainingData(make_split(train_count, 0, size), make_split(val_count, 1, size), 3)


DATA = make_data(41, 12)


def train_to_end(recipe, data, hardware, **options):
    """Return the best epoch's weights with each epoch's losses, and the status of the CUDA graphs."""
    *_, last = fit(recipe, data, hardware, **options)
    losses = torch.tensor([(epoch.train_loss, epoch.val_loss) for epoch in last.epochs])
    return last.tensors | {"losses": losses}, last.cuda_graphs


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class EmulatedGraph:
    """Like a CUDA graph, it runs nothing at capture and reads only the static inputs at replay."""

    def __init__(self, function, inputs, sibling):
        self.function, self.inputs = function, inputs
        self.is_training_step = function.__name__ == "_run_step"

    def replay(self):
        return self.function(*self.inputs)
