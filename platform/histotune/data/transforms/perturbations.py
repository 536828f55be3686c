"""Simulated differences between labs, for robustness tests. Each is one function and one row of `PERTURBATIONS`.

A function takes a batch in [0, 1], a level, and a seeded generator for each tile.
"""

import io
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from histotune.data.transforms import stain
from histotune.data.transforms.augment import to_float_tensor

type Generators = Sequence[np.random.Generator]


def _add_noise(pixels: Tensor, sigma: float, generators: Generators) -> Tensor:
    noise = np.stack([generator.standard_normal(pixels.shape[1:], dtype=np.float32) for generator in generators])
    return pixels.add(torch.from_numpy(noise).to(pixels.device), alpha=sigma).clamp_(0, 1)


def _shift_stain(pixels: Tensor, change: float, generators: Generators) -> Tensor:
    """Multiply the haematoxylin and eosin densities independently by `1 + change` or `1 - change`."""
    gains = np.array([[*1 + change * generator.choice([-1, 1], 2), 1] for generator in generators])
    return stain.apply_stain_matrices(pixels, pixels.new_tensor(stain.build_stain_matrices(gains)))


def _apply_blur(pixels: Tensor, sigma: float, generators: Generators) -> Tensor:
    blurred: Tensor = gaussian_blur(pixels, [2 * math.ceil(3 * sigma) + 1] * 2, [sigma] * 2)
    return blurred


def _compress_jpeg(pixels: Tensor, quality: float, generators: Generators) -> Tensor:
    def encode_and_decode(tile: Tensor) -> Image.Image:
        Image.fromarray(tile.numpy()).save(file := io.BytesIO(), "JPEG", quality=int(quality))
        return Image.open(file)

    tiles = pixels.mul(255).round_().byte().permute(0, 2, 3, 1).cpu()
    return to_float_tensor(
        torch.from_numpy(np.stack([np.array(encode_and_decode(tile)) for tile in tiles])).to(pixels.device)
    )


PERTURBATIONS: dict[str, tuple[Callable[[Tensor, float, Generators], Tensor], tuple[float, ...]]] = {
    "noise": (_add_noise, (0.05, 0.10, 0.15, 0.20)),
    "stain": (_shift_stain, (0.25, 0.5)),
    "blur": (_apply_blur, (1, 2)),
    "jpeg": (_compress_jpeg, (70, 30)),
}
"""Maps each name to its function and its test levels, mildest first."""


def apply_perturbation(pixels: Tensor, kind: str, level: float, seed: int, first_index: int) -> Tensor:
    """Perturb a batch that starts at tile `first_index`. Seeding per tile gives every model the same inputs."""
    generators = [np.random.default_rng([seed, tile, 2]) for tile in range(first_index, first_index + len(pixels))]
    return PERTURBATIONS[kind][0](pixels, level, generators)
