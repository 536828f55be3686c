from dataclasses import replace

import timm
import torch

from histotune.models.network import build_network
from support.networks import POOLED_RECIPE, VAL_TILES


def test_pooled_embeddings_match_timm_feature_maps():
    network = build_network(replace(POOLED_RECIPE, model="test_resnet", reach=0.8), 3).eval()
    reference = timm.create_model("test_resnet", features_only=True, out_indices=(1, 2, 3)).eval()
    reference.load_state_dict(network.backbone.state_dict())  # A strict load: both must have dropped the last stage.
    expected = torch.cat([maps.mean((2, 3)) for maps in reference(network.normalize_pixels(VAL_TILES))], 1)
    torch.testing.assert_close(network.compute_embeddings(VAL_TILES), expected)
