"""Operator fusion for a frozen trunk on the CPU: convolution, batch norm and activation run as one oneDNN call.

The weights are constant, so they are cast and reordered for oneDNN once instead of on every call. The operators are
those to which `torch.compile` lowers a frozen network, without its minutes of compilation.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers.conv2d_same import Conv2dSame
from timm.layers.norm_act import BatchNormAct2d
from timm.layers.padding import pad_same
from timm.models import get_notrace_functions, get_notrace_modules
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from histotune.models.cpu import kernels
from histotune.models.custom_backbone import CustomBackbone
from histotune.models.network import Network

# These are matched by exact type: a subclass, such as timm's StdConv2d, may compute something else.
_SAME_PADDING_TYPES = (Conv2dSame, kernels.DepthwiseConv2dSame)
_CONVOLUTION_TYPES = (nn.Conv2d, kernels.DepthwiseConv2d, kernels.PointwiseConv2d, *_SAME_PADDING_TYPES)
_NORM_TYPES = (nn.BatchNorm2d, BatchNormAct2d)
_POST_OPS: dict[type[nn.Module], tuple[str, list[float]]] = {
    nn.ReLU: ("relu", []),
    **dict.fromkeys((nn.ReLU6, kernels.FastReLU6), ("hardtanh", [0.0, 6.0])),
    **dict.fromkeys((nn.SiLU, kernels.FastSiLU), ("swish", [])),
}
"""The name and arguments of the oneDNN post-op for each type of activation."""


class _FusedConvolution(nn.Module):
    """A convolution, batch norm and activation. If `conv` is None, `norm` runs as a depthwise 1 × 1 convolution."""

    def __init__(self, conv: Any, norm: Any, activation: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        if conv is None:
            conv = nn.Conv2d(norm.num_features, norm.num_features, 1, groups=norm.num_features, device="meta")
            weight, bias = torch.ones(conv.weight.shape), None
        else:
            weight, bias = conv.weight, conv.bias
        if norm is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps
            weight, bias = fuse_conv_bn_weights(weight, bias, *statistics, norm.weight, norm.bias)
        self._weight, self._bias = weight.detach().to(dtype), None if bias is None else bias.detach()
        self._geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        has_same_padding = type(conv) in _SAME_PADDING_TYPES
        self._same_padding = (conv.kernel_size, conv.stride, conv.dilation) if has_same_padding else None
        self._post_op = _POST_OPS.get(type(activation), ("none", []))
        self._unfused_activation = nn.Identity() if type(activation) in _POST_OPS else activation

    def forward(self, x: Tensor) -> Tensor:
        x = pad_same(x, *self._same_padding) if self._same_padding else x
        x = x.to(self._weight.dtype).contiguous(memory_format=torch.channels_last)
        if not self._weight.is_mkldnn:
            self._weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *self._geometry, x.shape)
        y = torch.ops.mkldnn._convolution_pointwise(x, self._weight, self._bias, *self._geometry, *self._post_op, "")
        result: Tensor = self._unfused_activation(y)
        return result


class _FusionTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        leaf_types = (nn.Conv2d, nn.BatchNorm2d, *_POST_OPS, *get_notrace_modules())
        return isinstance(m, leaf_types) or super().is_leaf_module(m, module_qualified_name)


def _fuse_graph(root: nn.Module, graph: fx.Graph, dtype: torch.dtype) -> fx.GraphModule:
    graph_module = fx.GraphModule(root, graph)
    layers: dict[fx.Node, Any] = {n: root.get_submodule(n.target) for n in graph.nodes if n.op == "call_module"}

    def match_layer(node: fx.Node | None, predicate: Callable[[Any], bool]) -> tuple[Any, fx.Node | None]:
        """Append `node` to `chain` and return its layer and its only user, or (None, node) if it does not match."""
        if node is None or node not in layers or not predicate(layers[node]):
            return None, node
        chain.append(node)
        return layers.pop(node), next(iter(node.users)) if len(node.users) == 1 else None

    for first_node in list(layers):
        chain: list[fx.Node] = []
        conv, node = match_layer(first_node, _is_fusable_convolution)
        norm, node = match_layer(node, _is_frozen_norm)
        if not chain:
            continue
        activation = getattr(norm, "act", nn.Identity())
        if type(activation) is nn.Identity:
            activation = match_layer(node, lambda layer: type(layer) in _POST_OPS)[0] or activation
        first_node.target = f"fused_{first_node.name}"
        graph_module.add_module(first_node.target, _FusedConvolution(conv, norm, activation, dtype))
        for fused_node in chain[1:]:
            fused_node.replace_all_uses_with(first_node)
            graph.erase_node(fused_node)
    graph_module.recompile()
    return graph_module


def _is_fusable_convolution(layer: Any) -> bool:
    return type(layer) in _CONVOLUTION_TYPES and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _is_frozen_norm(layer: Any) -> bool:
    return type(layer) in _NORM_TYPES and not layer.training and layer.running_mean is not None


def fuse_trunk(network: Network, dtype: torch.dtype) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """Return a fused equivalent of `network.forward_trunk`, up to rounding, or that method if fusion does not apply."""
    is_custom = isinstance(network.backbone, CustomBackbone)  # Its code may not accept channels-last tensors.
    if not (kernels.IS_CPU_SUPPORTED and network.mean.is_cpu and network.graph_split) or is_custom:
        return network.forward_trunk
    is_supported = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if not is_supported or not any(map(_is_frozen_norm, network.modules())):
        return network.forward_trunk
    root = network.graph_split.make_trunk_module(network.backbone)
    try:
        graph = _FusionTracer(autowrap_functions=tuple(get_notrace_functions())).trace(root)
    except MemoryError:
        raise
    except Exception:  # Tracing runs the model's code on proxy tensors, which can raise any exception.
        return network.forward_trunk
    fused_trunk = _fuse_graph(root, graph, dtype)
    return torch.no_grad()(lambda pixels: tuple(fused_trunk(network.normalize_pixels(pixels))))
