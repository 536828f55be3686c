"""Drop-in replacements for the layers that train slowest on the CPU, with the same results and parameter names.

On other devices, without gradients and during export, each calls the `forward` of the layer that it replaces.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers.conv2d_same import Conv2dSame
from timm.layers.padding import pad_same
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn

from histotune.models.cpu.depthwise import DepthwiseConvolution

IS_CPU_SUPPORTED = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
"""Whether this CPU uses oneDNN's x86 kernels, for which the replacements are tuned."""
_IS_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_training_on_cpu(layer: nn.Module, x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    return layer.training and x.is_cpu and torch.is_grad_enabled()


def _get_compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def _convolve_depthwise(conv: nn.Conv2d, x: Tensor, padding: int) -> Tensor:
    dtype = _get_compute_dtype(x)
    x = x.to(dtype).contiguous(memory_format=torch.channels_last)
    y: Tensor = DepthwiseConvolution.apply(x, conv.weight.to(dtype), conv.stride[0], padding)
    return y if conv.bias is None else y + conv.bias.to(dtype).view(-1, 1, 1)


class DepthwiseConv2d(nn.Conv2d):
    """A depthwise convolution with the backward pass of `DepthwiseConvolution`."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the convolution of `x`."""
        if _is_training_on_cpu(self, x):
            return _convolve_depthwise(self, x, int(self.padding[0]))
        return super().forward(x)


class DepthwiseConv2dSame(Conv2dSame):
    """`DepthwiseConv2d` with TensorFlow's "same" padding, which depends on the input size."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the convolution of the padded `x`."""
        if _is_training_on_cpu(self, x):
            return _convolve_depthwise(self, pad_same(x, list(self.kernel_size), list(self.stride)), 0)
        y: Tensor = Conv2dSame.forward(self, x)
        return y


class PointwiseConv2d(nn.Conv2d):
    """A 1 × 1 convolution that runs as a matrix product, which avoids reordering the weights."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the convolution of `x`. In fp32 with AVX-512 the matrix product is slower, and is not used."""
        if _is_training_on_cpu(self, x) and (_IS_AVX2_ONLY or _get_compute_dtype(x) == torch.bfloat16):
            return nn.functional.linear(x.movedim(1, 3), self.weight.flatten(1), self.bias).movedim(3, 1)
        return super().forward(x)


class FastSqueezeExcite(SqueezeExcite):
    """Squeeze-and-excitation that pools with `sum`, whose gradient is a view; `mean` allocates a channels-first one."""

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` scaled by its channel gates."""
        if not _is_training_on_cpu(self, x) or x.dtype == torch.float16:  # The sum could overflow in fp16.
            y: Tensor = SqueezeExcite.forward(self, x)
            return y
        squeezed = x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3])
        gate: Tensor = self.gate(self.conv_expand(self.act1(self.conv_reduce(squeezed))))
        return x * gate


class _InplaceReLU6(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.clamp_(0, 6))
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.aten.hardtanh_backward(grad, *ctx.saved_tensors, 0, 6)


class FastReLU6(nn.ReLU6):
    """An in-place ReLU6 that derives its gradient from its output, and so saves no copy of its input."""

    def forward(self, x: Tensor) -> Tensor:
        """Clamp `x` to [0, 6] in place."""
        y: Tensor = _InplaceReLU6.apply(x) if _is_training_on_cpu(self, x) else super().forward(x)
        return y


class FastSiLU(nn.SiLU):
    """A SiLU that trains out of place, because autograd copies the input of an in-place one."""

    def forward(self, x: Tensor) -> Tensor:
        """Return `x * sigmoid(x)`."""
        return nn.functional.silu(x) if _is_training_on_cpu(self, x) else super().forward(x)


def _is_supported_depthwise(conv: nn.Conv2d) -> bool:
    return (
        1 < conv.groups == conv.in_channels == conv.out_channels
        and all(pair[0] == pair[1] for pair in (conv.kernel_size, conv.stride, conv.padding))
        and not isinstance(conv.padding, str)
        and conv.padding[0] < conv.kernel_size[0]
        and (conv.dilation, conv.padding_mode) == ((1, 1), "zeros")
    )


def _is_wide_pointwise(conv: nn.Conv2d) -> bool:
    is_pointwise = (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)
    return is_pointwise and conv.in_channels * conv.out_channels >= 10_000


_REPLACEMENTS: tuple[tuple[type[nn.Module], Callable[[Any], bool], type[nn.Module]], ...] = (
    (nn.Conv2d, _is_supported_depthwise, DepthwiseConv2d),
    (Conv2dSame, _is_supported_depthwise, DepthwiseConv2dSame),
    (nn.Conv2d, _is_wide_pointwise, PointwiseConv2d),
    (SqueezeExcite, lambda layer: True, FastSqueezeExcite),
    (nn.ReLU6, lambda layer: layer.inplace, FastReLU6),
    (nn.SiLU, lambda layer: layer.inplace, FastSiLU),
)
"""Each row is a layer's exact type, a predicate on the layer, and the class that replaces it."""


def replace_slow_layers(backbone: nn.Module) -> None:
    """Change the class of each layer of `backbone` that has a faster replacement."""
    for layer in backbone.modules():
        for original_type, predicate, replacement_type in _REPLACEMENTS:
            if type(layer) is original_type and predicate(layer):
                layer.__class__ = replacement_type
