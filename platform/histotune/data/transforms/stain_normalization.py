"""Macenko and Reinhard stain normalization of whole batches. Each tile is normalized by its own statistics.

The layers use only static shapes and elementwise arithmetic. They therefore run inside a CUDA graph, stay in fp32 under
autocast, and export to ONNX, which `torch.linalg.eigh`, boolean indexing and matrix products would prevent.
Saved models depend on the constants here, so these must not change.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

_EPSILON = 1e-12


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for a small inner dimension."""
    product = left[..., :1] * right[..., :1, :]
    for index in range(1, right.shape[-2]):
        product = product + left[..., index : index + 1] * right[..., index : index + 1, :]
    return product


def _compute_dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the dot products of vectors that lie along dimension 1, as in all the functions below."""
    return (first * second).sum(1, keepdim=True)


def _compute_cross(first: Tensor, second: Tensor) -> Tensor:
    return first.roll(2, 1) * second.roll(1, 1) - first.roll(1, 1) * second.roll(2, 1)


def _to_unit_length(vectors: Tensor) -> Tensor:
    return vectors / _compute_dot(vectors, vectors).clamp(min=_EPSILON).sqrt()


def _compute_trace(matrices: Tensor) -> Tensor:
    return (matrices[:, :1, :1] + matrices[:, 1:2, 1:2] + matrices[:, 2:, 2:]).clamp(min=_EPSILON)


def _find_smallest_eigenvector(covariance: Tensor) -> Tensor:
    """Map (B, 3, 3) to (B, 3, 1), by power iteration on the adjugate, whose eigenvalues are in reverse order."""
    covariance = covariance / _compute_trace(covariance)
    power = _compute_cross(covariance.roll(2, 2), covariance.roll(1, 2))
    for _ in range(8):  # The 256th power.
        power = power / _compute_trace(power)
        power = _multiply_matrices(power, power)
    longest_column = _compute_dot(power, power).argmax(2, keepdim=True)
    return _to_unit_length(power.gather(2, longest_column.expand(-1, 3, -1)))


def _compute_upper_percentile(values: Tensor, valid_count: Tensor, pixel_count: int) -> Tensor:
    """Return the interpolated 99th percentile of the `valid_count` largest values along dimension 2."""
    largest = values.topk(math.ceil(0.01 * pixel_count) + 2, 2).values
    position = (0.01 * (valid_count - 1)).clamp(min=0).expand_as(largest[:, :, :1])
    index = position.floor()
    upper, lower = largest.gather(2, index.long()), largest.gather(2, index.long() + 1)
    return upper + (position - index) * (lower - upper)


class MacenkoNormalizer(nn.Module):
    """Estimates a tile's two stain vectors, and replaces them and their strengths (Macenko et al., 2009).

    A tile is unchanged if it has too little tissue, or only one colour, to estimate two stains.
    """

    BACKGROUND_INTENSITY = 240
    MIN_TISSUE_DENSITY = 0.15
    MIN_TISSUE_FRACTION = 0.01
    MIN_STAIN_ANGLE_DEGREES = 1
    MIN_CONCENTRATION = 0.05
    REFERENCE_STAINS = ((0.5626, 0.2159), (0.7201, 0.8012), (0.4062, 0.5581))
    REFERENCE_CONCENTRATIONS = (1.9705, 1.0308)
    """The 99th percentiles of haematoxylin and eosin. Both references are those of torchstain."""

    reference: Tensor

    def __init__(self) -> None:
        super().__init__()
        reference = torch.tensor(self.REFERENCE_STAINS) * torch.tensor(self.REFERENCE_CONCENTRATIONS)
        self.register_buffer("reference", reference, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalize float tiles (B, 3, H, W) in [0, 1]."""
        pixel_count = int(pixels.shape[2] * pixels.shape[3])
        density = -((pixels.contiguous().flatten(2) * 255 + 1) / self.BACKGROUND_INTENSITY).log()
        is_tissue = density.amin(1, keepdim=True) >= self.MIN_TISSUE_DENSITY
        tissue_count = is_tissue.float().sum(2, keepdim=True)
        first, second = self._estimate_stains(density, is_tissue, tissue_count, pixel_count)

        # The least-squares concentrations of two unit vectors.
        cosine = _compute_dot(first, second)
        determinant, min_determinant = 1 - cosine * cosine, math.sin(math.radians(self.MIN_STAIN_ANGLE_DEGREES)) ** 2
        unmixing = torch.cat([first - cosine * second, second - cosine * first], 2).transpose(1, 2)
        concentrations = _multiply_matrices(unmixing / determinant.clamp(min=min_determinant), density)
        peaks = _compute_upper_percentile(concentrations, torch.full_like(tissue_count, pixel_count), pixel_count)

        density = _multiply_matrices(self.reference, concentrations / peaks.clamp(min=self.MIN_CONCENTRATION))
        normalized = ((-density).exp() * (self.BACKGROUND_INTENSITY / 255)).clamp(max=1)
        is_valid = (
            (tissue_count >= self.MIN_TISSUE_FRACTION * pixel_count)
            & (determinant >= min_determinant)
            & (peaks.amin(1, keepdim=True) >= self.MIN_CONCENTRATION)
        )
        return torch.where(is_valid[..., None], normalized.reshape(pixels.shape), pixels)

    def _estimate_stains(
        self, density: Tensor, is_tissue: Tensor, tissue_count: Tensor, pixel_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the unit vectors of haematoxylin and eosin: the extreme directions in the tissue's principal plane."""
        mask = is_tissue.float()
        mean = (density * mask).sum(2, keepdim=True) / tissue_count.clamp(min=1)
        centered = (density - mean) * mask
        covariance = torch.cat([(centered * channel).sum(2, keepdim=True) for channel in centered.split(1, 1)], 2)
        normal = _find_smallest_eigenvector(covariance)
        along = _to_unit_length(mean - _compute_dot(mean, normal) * normal)
        across = _compute_cross(normal, along)
        tangents = _compute_dot(density, across) / _compute_dot(density, along).clamp(min=1e-3)
        signed_tangents = torch.where(is_tissue, torch.cat([tangents, -tangents], 1), -1e4)
        highest, negated_lowest = _compute_upper_percentile(signed_tangents, tissue_count, pixel_count).split(1, 1)
        first, second = _to_unit_length(along + highest * across), _to_unit_length(along - negated_lowest * across)
        is_ordered = first[:, :1] > second[:, :1]  # Haematoxylin absorbs more red.
        return torch.where(is_ordered, first, second), torch.where(is_ordered, second, first)


class ReinhardNormalizer(nn.Module):
    """Gives each CIELAB channel of a tile a fixed mean and standard deviation (Reinhard et al., 2001).

    A blank tile, whose lightness hardly varies, is unchanged.
    """

    MIN_LIGHTNESS_STD = 1.0
    MIN_STD = 0.1
    REFERENCE_MEAN = (60.0, 25.0, -15.0)
    REFERENCE_STD = (15.0, 7.0, 6.0)
    """L*, a* and b* of a typical H&E tile."""

    to_xyz: Tensor
    from_xyz: Tensor
    to_lab: Tensor
    from_lab: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(self) -> None:
        super().__init__()
        primaries = [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
        to_xyz = np.array(primaries) / np.array([[0.95047], [1], [1.08883]])  # sRGB, relative to the D65 white point.
        to_lab = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])  # This omits the offset of L*, which is -16.
        constants = {
            "to_xyz": to_xyz,
            "from_xyz": np.linalg.inv(to_xyz),
            "to_lab": to_lab,
            "from_lab": np.linalg.inv(to_lab),
            "target_mean": np.add(self.REFERENCE_MEAN, (16, 0, 0))[:, None],
            "target_std": np.array(self.REFERENCE_STD)[:, None],
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalize float tiles (B, 3, H, W) in [0, 1]."""
        lab = self._convert_to_lab(pixels.contiguous().flatten(2))
        centered = lab - lab.mean(2, keepdim=True)
        std = (centered * centered).mean(2, keepdim=True).clamp(min=self.MIN_STD**2).sqrt()
        normalized = self._convert_to_rgb(centered * (self.target_std / std) + self.target_mean)
        return torch.where(std[:, :1, :, None] >= self.MIN_LIGHTNESS_STD, normalized.reshape(pixels.shape), pixels)

    def _convert_to_lab(self, rgb: Tensor) -> Tensor:
        linear = torch.where(rgb > 0.04045, _raise_to_power((rgb + 0.055) / 1.055, 2.4), rgb / 12.92)
        xyz = _multiply_matrices(self.to_xyz, linear)
        compressed = torch.where(xyz > 0.008856, _raise_to_power(xyz, 1 / 3), 7.787 * xyz + 16 / 116)
        return _multiply_matrices(self.to_lab, compressed)

    def _convert_to_rgb(self, lab: Tensor) -> Tensor:
        compressed = _multiply_matrices(self.from_lab, lab)
        xyz = torch.where(compressed > 0.2068966, compressed**3, (compressed - 16 / 116) / 7.787)
        linear = _multiply_matrices(self.from_xyz, xyz)
        rgb = torch.where(linear > 0.0031308, 1.055 * _raise_to_power(linear, 1 / 2.4) - 0.055, 12.92 * linear)
        return rgb.clamp(0, 1)


def _raise_to_power(values: Tensor, exponent: float) -> Tensor:
    """Like `pow` for positive values, but faster on the CPU, and finite for all others."""
    return (values.clamp(min=_EPSILON).log() * exponent).exp()


NORMALIZERS: dict[str, type[nn.Module]] = {
    "none": nn.Identity,
    "macenko": MacenkoNormalizer,
    "reinhard": ReinhardNormalizer,
}
"""The layer for each value of `Recipe.stain_normalization`."""
