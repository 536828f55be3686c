import pytest
import torch
from torch import nn

from histotune.core.recipes import Recipe
from histotune.models.architectures import PAPER_ARCHITECTURES
from histotune.models.cpu import fusion, kernels
from histotune.models.network import build_network

pytestmark = pytest.mark.skipif(not kernels.IS_CPU_SUPPORTED, reason="Trunks are fused on x86 only.")

OTHER_MODELS = ["resnet18", "mobilenetv3_small_050", "nf_resnet26", "regnety_002", "convnext_atto", "mobilevit_xxs"]


def make_frozen_network(model):
    network = build_network(Recipe(model=model, depth=1, image_size=96, pretrained=False), 3)
    generator = torch.Generator().manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):  # The initial scale (1 or 0) and shift (0) would hide errors.
            layer.weight.data.uniform_(0.4, 0.8, generator=generator)
            layer.bias.data.uniform_(-0.2, 0.2, generator=generator)
    return network, torch.rand(3, 3, 96, 96, generator=generator)


def compute_relative_error(actual, expected):
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected]
    return max(float((a.float() - b).norm() / b.norm()) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("model", [architecture.name for architecture in PAPER_ARCHITECTURES[:8]] + OTHER_MODELS)
def test_fused_trunk_matches_unfused_and_leaves_network_unchanged(model):
    network, tiles = make_frozen_network(model)
    expected = network.forward_trunk(tiles)
    fused_trunk = fusion.fuse_trunk(network, torch.float32)
    assert fused_trunk != network.forward_trunk or model in OTHER_MODELS
    assert compute_relative_error(fused_trunk(tiles), expected) < 1e-4
    assert compute_relative_error(fused_trunk(tiles[:1]), [tensor[:1] for tensor in expected]) < 1e-4
    assert compute_relative_error(network.forward_trunk(tiles), expected) == 0


@pytest.mark.parametrize("model", ["DenseNet201", "MobileNetV2"])
def test_bf16_error_is_comparable_to_autocast(model):
    network, tiles = make_frozen_network(model)
    expected, fused_trunk = network.forward_trunk(tiles), fusion.fuse_trunk(network, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_relative_error(fused_trunk(tiles), expected) < 1.5 * compute_relative_error(
            network.forward_trunk(tiles), expected
        )
        assert [tensor.dtype for tensor in fused_trunk(tiles)] == [
            tensor.dtype for tensor in network.forward_trunk(tiles)
        ]


def test_fused_trunk_runs_no_separate_batch_norm_or_activation():
    network, tiles = make_frozen_network("MobileNetV2")
    fused_trunk = fusion.fuse_trunk(network, torch.float32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused_trunk(tiles)
    names = " ".join(event.key for event in profile.key_averages())
    assert "_convolution_pointwise" in names and "batch_norm" not in names and "hardtanh" not in names
