"""A faster backward pass for depthwise convolutions on the CPU.

oneDNN has optimized depthwise kernels for the forward pass, but for the weight gradient only up to a kernel width of
3, and for the input gradient in bf16 only at stride 1. Its fallback is 10 to 100 times slower, so both gradients are
composed from calls that use the optimized kernels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_FAST_KERNEL_WIDTH = 3
_INPUT, _WEIGHT = 0, 1
"""Indices into the result of `convolution_backward`."""


class DepthwiseConvolution(torch.autograd.Function):
    """`conv2d` with one square kernel per channel, no bias and no dilation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        """Return the convolution of `x` with `weight`."""
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(x, weight, None, stride, padding, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        """Return the gradients with respect to `x` and `weight`."""
        x, weight = ctx.saved_tensors
        operands = (grad.contiguous(memory_format=torch.channels_last), x, weight, ctx.stride, ctx.padding)
        with torch.autocast("cpu", enabled=False):
            input_gradient = _compute_input_gradient(*operands) if ctx.needs_input_grad[0] else None
            weight_gradient = _compute_weight_gradient(*operands) if ctx.needs_input_grad[1] else None
        return input_gradient, weight_gradient, None, None


def _call_aten_backward(index: int, grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: list[int]) -> Tensor:
    output_mask = [index == _INPUT, index == _WEIGHT, False]
    gradients: tuple[Tensor, ...] = torch.ops.aten.convolution_backward(
        grad, x, weight, None, [stride, stride], padding, [1, 1], False, [0, 0], len(weight), output_mask
    )
    return gradients[index]


def _compute_input_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """Convolve the output gradient, dilated by `stride`, with the flipped kernel."""
    kernel_size = weight.shape[3]
    if stride > 1:
        if x.dtype == torch.float32:
            return _call_aten_backward(_INPUT, grad, x, weight, stride, [padding, padding])
        height, width = (size + 2 * padding - kernel_size + 1 for size in x.shape[2:])
        dilated = grad.new_zeros(len(x), height, width, len(weight)).permute(0, 3, 1, 2)
        dilated[:, :, ::stride, ::stride] = grad
        grad = dilated
    return F.conv2d(grad, weight.flip(2, 3), None, 1, kernel_size - 1 - padding, 1, len(weight))


def _compute_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """Compute a wide kernel's gradient in slices of `MAX_FAST_KERNEL_WIDTH` columns, each on a shifted copy of `x`."""
    kernel_size = weight.shape[3]
    kernel_fits = x.shape[2] >= kernel_size  # The optimized kernel also requires this, and does not count padding.
    if kernel_size == MAX_FAST_KERNEL_WIDTH and kernel_fits:
        return _call_aten_backward(_WEIGHT, grad, x, weight, stride, [padding, padding])
    vertical = 0 if kernel_fits and padding % stride == 0 else padding
    gradient = torch.empty_like(weight)
    for start in range(0, kernel_size, MAX_FAST_KERNEL_WIDTH):
        columns = slice(start, start + MAX_FAST_KERNEL_WIDTH)
        kernel, left = weight[..., columns], padding - start
        right = (grad.shape[3] - 1) * stride + kernel.shape[3] - x.shape[3] - left
        shifted = _pad_with_zeros(x, left, right, vertical)
        gradient[..., columns] = _call_aten_backward(_WEIGHT, grad, shifted, kernel, stride, [padding - vertical, 0])
    return gradient


def _pad_with_zeros(x: Tensor, left: int, right: int, vertical: int) -> Tensor:
    """Pad like `F.pad`, but write each element only once. A negative `left` or `right` crops columns."""
    batch_size, channels, height, width = x.shape
    padded = x.new_empty(batch_size, height + 2 * vertical, left + width + right, channels).permute(0, 3, 1, 2)
    cropped = x[..., max(0, -left) : max(0, width + min(0, right))]
    start = max(0, left)
    end = start + cropped.shape[3]
    padded[..., :start] = padded[..., end:] = 0
    if vertical:
        padded[:, :, :vertical] = padded[:, :, -vertical:] = 0
    padded[:, :, vertical : vertical + height, start:end] = cropped
    return padded
