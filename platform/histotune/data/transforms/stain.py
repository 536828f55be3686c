"""Scales the stain intensities of tiles by color deconvolution."""

from typing import TYPE_CHECKING

import numpy as np

from histotune.core.metrics import Array

if TYPE_CHECKING:  # The demo tiles are generated without torch.
    from torch import Tensor

VECTORS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
"""Ruifrok and Johnston's optical densities in red, green and blue: of haematoxylin, eosin, and DAB for the rest."""


def build_stain_matrices(gains: Array) -> Array:
    """From `gains` (tiles, stains), return each tile's flattened 3 × 3 map of optical densities."""
    matrices: Array = np.einsum("os,ts,sn->ton", np.linalg.inv(VECTORS), gains, VECTORS).reshape(-1, 9)
    return matrices


def apply_stain_matrices(pixels: "Tensor", matrices: "Tensor") -> "Tensor":
    """Transform each tile by its row from `build_stain_matrices`. White pixels stay white."""
    log_input = pixels.clamp(min=1 / 255).log_().split(1, dim=1)
    weights = matrices.reshape(-1, 3, 3, 1, 1).unbind(1)
    # Not a matrix product, which may round differently at another batch size.
    log_output: Tensor = log_input[0] * weights[0] + log_input[1] * weights[1] + log_input[2] * weights[2]
    return log_output.exp_().clamp_(max=1)
