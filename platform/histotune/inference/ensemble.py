"""Ensembles: a weighted sum of the members' logits, with optional test-time augmentation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from histotune.models.network import Network


def _make_dihedral_views(pixels: Tensor) -> list[Tensor]:
    """Return the eight flips and 90° rotations of `pixels`."""
    return [view for x in (pixels, pixels.transpose(2, 3)) for view in (x, x.flip(2), x.flip(3), x.flip(2, 3))]


def combine_logits(
    members: Sequence[Callable[[Tensor], Tensor]], weights: Sequence[float], view_count: int, pixels: Tensor
) -> Tensor:
    """Return the weighted sum of logits, averaged over all flips and 90° rotations if `view_count` is 8."""

    def sum_logits(view: Tensor) -> Tensor:
        return torch.stack([weight * member(view) for weight, member in zip(weights, members, strict=True)]).sum(0)

    if view_count == 1:
        return sum_logits(pixels)
    views = _make_dihedral_views(pixels)
    if torch.compiler.is_compiling():  # With a loop, an exported graph would contain every network eight times.
        return sum_logits(torch.cat(views)).reshape(view_count, pixels.shape[0], -1).mean(0)
    return torch.stack([sum_logits(view) for view in views]).mean(0)


class Ensemble(nn.Module):
    """A weighted sum of networks. `weights` include the calibration, so the softmax of the output is calibrated."""

    def __init__(self, networks: Sequence[Network], weights: Sequence[float], view_count: int) -> None:
        super().__init__()
        if view_count not in (1, 8):
            raise ValueError(f"view_count must be 1 or 8, not {view_count!r}")
        self.members = nn.ModuleList(networks)
        self.networks, self.weights, self.view_count = tuple(networks), tuple(map(float, weights)), view_count

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the result of `combine_logits`."""
        return combine_logits(list(self.members), self.weights, self.view_count, pixels)
