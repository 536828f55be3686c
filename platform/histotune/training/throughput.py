"""Measures a network's throughput on this machine. Only under a time budget does a timing affect a result."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from histotune.core.recipes import Recipe
from histotune.models.hardware import Hardware
from histotune.models.network import build_network


@dataclass(frozen=True)
class SecondsPerTile:
    """The time of each phase."""

    trunk: float
    training: float
    validation: float
    test: float
    """Through the whole network, in fp32."""


def _measure_seconds(function: Callable[[], torch.Tensor], hardware: Hardware) -> float:
    for _ in range(2):  # The first call initializes the kernels.
        start = time.perf_counter()
        with hardware.autocast():
            result = function().float().sum()
        if result.requires_grad:
            result.backward()
        torch.zeros(1, device=hardware.device).item()  # Synchronizes with the device.
    return time.perf_counter() - start


@functools.cache
def measure_peak_flops(hardware: Hardware) -> float:
    """Return the operations per second of a large matrix product, an upper bound for any network."""
    size = 1024 if hardware.device.type == "cpu" else 8192
    matrix = torch.ones(size, size, device=hardware.device)
    return 2 * size**3 / _measure_seconds(lambda: matrix @ matrix, hardware)


def measure_throughput(recipe: Recipe, hardware: Hardware, cpu_tile_count: int = 16) -> SecondsPerTile:
    """Time one batch of each phase. The result is cached for all recipes with the same network."""
    return _measure_network(
        recipe.get_network_recipe(), hardware, cpu_tile_count if hardware.device.type == "cpu" else 32
    )


@functools.cache
def _measure_network(recipe: Recipe, hardware: Hardware, tile_count: int) -> SecondsPerTile:
    size = recipe.image_size
    network = build_network(recipe, 2).to(hardware.device).train()
    pixels = torch.rand(tile_count, size, size, 3, device=hardware.device).permute(0, 3, 1, 2)
    with hardware.autocast():
        features = network.forward_trunk(pixels)
    trunk = _measure_seconds(lambda: network.forward_trunk(network.stain_normalizer(pixels))[0], hardware)
    training = _measure_seconds(lambda: network.forward_tail(*features), hardware)
    with torch.no_grad():
        validation = _measure_seconds(lambda: network.eval().forward_tail(*features), hardware)
        test = _measure_seconds(lambda: network(pixels), replace(hardware, precision="fp32"))
    return SecondsPerTile(*(seconds / tile_count for seconds in (trunk, training, validation, test)))
