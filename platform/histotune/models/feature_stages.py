"""Features from several stages of a backbone. Tissue is mostly texture, which the middle stages represent best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from histotune.models.backbones import Backbone

MAX_STAGES = 5


@dataclass(frozen=True)
class FeatureStages:
    """The stages of a backbone whose feature maps a pooled head uses."""

    indices: tuple[int, ...]
    """timm's stage indices: the resolutions of a convolutional network, or the blocks of a transformer."""
    channel_count: int
    """The total over all selected stages."""

    def compute_feature_maps(self, backbone: Backbone, tiles: Tensor) -> list[Tensor]:
        """Return a tensor (B, channels, height, width) for each stage."""
        feature_maps: list[Tensor] = backbone.forward_intermediates(
            tiles, indices=list(self.indices), stop_early=True, intermediates_only=True
        )
        return feature_maps


def pool_feature_maps(feature_maps: Sequence[Tensor]) -> Tensor:
    """Return the concatenated global averages of `feature_maps`, in fp32."""
    return torch.cat([x.sum((2, 3), dtype=torch.float32) / (x.shape[2] * x.shape[3]) for x in feature_maps], 1)


def select_feature_stages(backbone: Backbone, image_size: int, reach: float) -> FeatureStages | None:
    """Select up to `MAX_STAGES` stages within the first `reach` of `backbone`, and remove all later layers from it.

    Return None if timm does not expose this backbone's intermediate features.
    """
    if not hasattr(backbone, "forward_intermediates") or not hasattr(backbone, "prune_intermediate_layers"):
        return None
    tile = torch.zeros(1, 3, image_size, image_size, device=next(backbone.parameters()).device)
    with torch.no_grad():
        channel_counts = [x.shape[1] for x in backbone.forward_intermediates(tile, intermediates_only=True)]
    last_index = max(1, math.ceil(reach * len(channel_counts))) - 1
    # Stage 0 detects only edges, so it is used only if it is the last.
    indices = sorted(range(last_index, 0, -math.ceil(last_index / MAX_STAGES))) if last_index else [0]
    backbone.prune_intermediate_layers(indices, prune_norm=True, prune_head=True)
    return FeatureStages(tuple(indices), sum(channel_counts[index] for index in indices))
