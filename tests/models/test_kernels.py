import copy

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import Conv2dSame
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn

from histotune.models.cpu.kernels import replace_slow_layers

TOLERANCE = {False: 1e-5, True: 2e-2}


def run_forward_and_backward(layer, x, bf16):
    """Return the output, and the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        y = layer(x * 1).float()
    output_gradient = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], output_gradient)


def assert_matches_torch(layer, x, bf16, tolerance=None):
    optimized = copy.deepcopy(layer)
    replace_slow_layers(optimized)
    assert [type(module) for module in optimized.modules()] != [type(module) for module in layer.modules()]
    assert list(optimized.state_dict()) == list(layer.state_dict())
    for actual, expected in zip(
        run_forward_and_backward(optimized, x, bf16), run_forward_and_backward(layer, x, False), strict=True
    ):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= (tolerance or TOLERANCE[bf16]) * expected.norm()


@settings(max_examples=150)
@given(
    size=st.sampled_from([1, 2, 3, 5, 7, 9]),
    stride=st.integers(1, 3),
    padding=st.sampled_from(["half", "none", "full", "tensorflow"]),
    height=st.integers(1, 12),
    width=st.integers(1, 12),
    bias=st.booleans(),
    bf16=st.booleans(),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_depthwise_convolution_matches_torch(size, stride, padding, height, width, bias, bf16, layout):
    torch.manual_seed(0)
    padding_size = {"half": size // 2, "full": size - 1}.get(padding, 0)
    layer_type = Conv2dSame if padding == "tensorflow" else nn.Conv2d
    layer = layer_type(20, 20, size, stride, padding_size, groups=20, bias=bias).to(memory_format=layout)
    x = torch.randn(3, 20, *(length + size - 1 if padding == "none" else length for length in (height, width)))
    assert_matches_torch(layer, x.contiguous(memory_format=layout), bf16)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: nn.Conv2d(96, 128, 1),
        lambda: SqueezeExcite(96, act_layer=nn.SiLU),
        lambda: nn.ReLU6(inplace=True),
        lambda: nn.SiLU(inplace=True),
    ],
    ids=["pointwise", "squeeze-excite", "relu6", "silu"],
)
def test_other_layers_match_torch(make_layer, bf16):
    torch.manual_seed(0)
    assert_matches_torch(make_layer(), 4 * torch.randn(2, 96, 5, 3).contiguous(memory_format=torch.channels_last), bf16)


def test_efficientnet_matches_torch():
    torch.manual_seed(0)
    network = timm.create_model("tf_efficientnet_b0", num_classes=3).to(memory_format=torch.channels_last)
    optimized, x = copy.deepcopy(network), torch.randn(4, 3, 64, 64)
    replace_slow_layers(optimized)
    actual, expected = (
        torch.cat([tensor.flatten() for tensor in run_forward_and_backward(module, x, False)])
        for module in (optimized, network)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_unsupported_convolutions_are_not_replaced():
    unsupported_layers = nn.Sequential(
        nn.Conv2d(8, 8, 3, groups=8, dilation=2),
        nn.Conv2d(8, 16, 3, groups=8),
        nn.Conv2d(8, 8, (1, 5), groups=8),
        nn.Conv2d(8, 8, 3, groups=8, padding="same"),
        nn.Conv2d(8, 8, 3, groups=8, padding=1, padding_mode="reflect"),
        nn.Conv2d(128, 128, 1, stride=2),
    )
    replace_slow_layers(unsupported_layers)
    assert {type(layer) for layer in unsupported_layers} == {nn.Conv2d}


def test_export_and_other_devices_use_torch_operators():
    reference = nn.Sequential(nn.Conv2d(8, 8, 5, groups=8), nn.ReLU6(inplace=True), SqueezeExcite(8))
    optimized, x = copy.deepcopy(reference), torch.randn(2, 8, 6, 6)
    replace_slow_layers(optimized)
    actual, expected = (
        [node.target for node in torch.export.export(module, (x,)).graph.nodes] for module in (optimized, reference)
    )
    assert actual == expected
    assert optimized[0].to("meta")(x.to("meta")).grad_fn.name() == "ConvolutionBackward0"
