"""Augmentation of whole batches, on their device, as a pure function of (seed, epoch, tile)."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

from histotune.core.recipes import Augment
from histotune.data.transforms import stain

_PADDING = {"mirror": "reflection", "nearest": "border"}


def sample_parameters(augment: Augment, seed: int, epoch: int, tile_count: int) -> Tensor:
    """Return one row per tile: a 2 × 3 output-to-input affine map, 3 color factors, a stain matrix, sharpening."""
    uniform = np.random.default_rng([seed, epoch, 1]).uniform(-1, 1, (tile_count, 11)).T
    angle, shear = np.radians(uniform[0] * augment.rotate), np.radians(uniform[1] * augment.shear)
    if augment.flips == "all":
        angle = angle + np.pi / 2 * np.random.default_rng([seed, epoch, 4]).integers(0, 2, tile_count)
    scale_x = (1 + uniform[2] * augment.zoom) * np.where((uniform[3] < 0) & (augment.flips != "none"), -1, 1)
    scale_y = (1 + uniform[4] * augment.zoom) * np.where((uniform[5] < 0) & (augment.flips in ("both", "all")), -1, 1)
    shift = 2 * augment.shift * uniform[6:8]  # Positions run from -1 to 1.
    rows = [
        *(np.cos(angle) * scale_x, -np.sin(angle + shear) * scale_y, shift[0]),
        *(np.sin(angle) * scale_x, np.cos(angle + shear) * scale_y, shift[1]),
        *(1 + augment.color * uniform[8:]),
    ]
    gains = 1 + augment.stain * np.random.default_rng([seed, epoch, 3]).uniform(-1, 1, (tile_count, 3))
    scanner_uniform = np.random.default_rng([seed, epoch, 5]).uniform(-1, 1, (tile_count, 10))
    matrices = stain.build_stain_matrices(gains) + augment.tint * scanner_uniform[:, :9]
    return torch.from_numpy(np.column_stack([*rows, matrices, augment.focus * scanner_uniform[:, 9]])).float()


def to_float_tensor(tiles: Tensor) -> Tensor:
    """Convert uint8 (n, size, size, 3) to floats (n, 3, size, size) in [0, 1], in channels-last memory format."""
    return tiles.permute(0, 3, 1, 2).float().div_(255)


def _apply_affine(pixels: Tensor, matrices: Tensor, fill: str) -> Tensor:
    size = pixels.shape[-1]
    centers = (2 * torch.arange(size, device=pixels.device) + 1) / size - 1
    # Not `affine_grid`: its matrix product may round differently at another batch size.
    per_x, per_y, offset = matrices.reshape(-1, 1, 1, 2, 3).unbind(-1)
    grid = per_x * centers.view(1, 1, -1, 1) + (per_y * centers.view(1, -1, 1, 1) + offset)
    return grid_sample(pixels, grid, padding_mode=_PADDING[fill], align_corners=False)


def _to_grayscale(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, dim=1)
    gray: Tensor = 0.299 * red + 0.587 * green + 0.114 * blue
    return gray


def _jitter_color(pixels: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = factors.reshape(-1, 3, 1, 1).split(1, dim=1)
    pixels = (pixels * brightness).clamp_(0, 1)
    mean = _to_grayscale(pixels).mean(3, keepdim=True).mean(2, keepdim=True)
    pixels = pixels.mul_(contrast).add_(mean * (1 - contrast)).clamp_(0, 1)
    gray = _to_grayscale(pixels)
    return pixels.mul_(saturation).add_(gray.mul_(1 - saturation)).clamp_(0, 1)


def _apply_unsharp_mask(pixels: Tensor, amounts: Tensor) -> Tensor:
    """Sharpen each tile by its amount. An amount of -1 gives a 3 × 3 box blur."""
    detail = pixels - avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    return detail.mul_(amounts.reshape(-1, 1, 1, 1)).add_(pixels).clamp_(0, 1)


def apply_augmentation(augment: Augment, pixels: Tensor, parameters: Tensor) -> Tensor:
    """Augment each tile with its row of `parameters`, from `sample_parameters`."""
    if augment.flips != "none" or augment.rotate or augment.shift or augment.shear or augment.zoom:
        pixels = _apply_affine(pixels, parameters[:, :6], augment.fill)
    if augment.stain or augment.tint:
        pixels = stain.apply_stain_matrices(pixels, parameters[:, 9:18])
    if augment.color:
        pixels = _jitter_color(pixels, parameters[:, 6:9])
    if augment.focus:
        pixels = _apply_unsharp_mask(pixels, parameters[:, 18])
    return pixels.contiguous(memory_format=torch.channels_last)
