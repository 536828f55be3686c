"""Splits the `torch.fx` graph of a partly frozen backbone into a frozen trunk and a trainable tail.

The split follows data flow, so the boundary may lie inside a block, and skip connections and parallel branches may
cross it.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from timm.models import get_notrace_functions
from torch import Tensor, fx, nn

from histotune.models.freezing import get_requires_grad_flags


@dataclass(frozen=True)
class GraphSplit:
    """The trunk and tail graphs. They refer to modules by name, so they run any copy of a backbone on any device."""

    trunk_graph: fx.Graph
    tail_graph: fx.Graph
    memory_formats: tuple[torch.memory_format, ...]
    """The memory format of each trunk output."""

    def forward_trunk(self, backbone: nn.Module, tiles: Tensor) -> tuple[Tensor, ...]:
        """Return the trunk's outputs for normalized `tiles`."""
        return tuple(_run_graph(self.trunk_graph, backbone, tiles))

    def make_trunk_module(self, backbone: nn.Module) -> nn.Module:
        """Return the trunk as a module that shares its layers with `backbone`."""
        return fx.GraphModule(nn.Sequential(backbone), copy.deepcopy(self.trunk_graph))

    def forward_tail(self, backbone: nn.Module, trunk_outputs: Sequence[Tensor]) -> Tensor:
        """Return the backbone's feature vectors for `trunk_outputs`."""
        features: Tensor = _run_graph(self.tail_graph, backbone, *self._clone_outputs(trunk_outputs))
        return features

    def make_tail_function(self, backbone: nn.Module) -> Callable[[Sequence[Tensor]], Tensor]:
        """Return `forward_tail` for `backbone` as generated code, which `torch.compile` can trace."""
        module = fx.GraphModule(nn.Sequential(backbone), copy.deepcopy(self.tail_graph))
        return lambda trunk_outputs: module(*self._clone_outputs(trunk_outputs))

    def _clone_outputs(self, trunk_outputs: Sequence[Tensor]) -> list[Tensor]:
        """A block may modify its input in place, and a cache may return the same tensor again."""
        pairs = zip(trunk_outputs, self.memory_formats, strict=True)
        return [tensor.clone(memory_format=memory_format) for tensor, memory_format in pairs]


def _run_graph(graph: fx.Graph, backbone: nn.Module, *inputs: Tensor) -> Any:
    interpreter = fx.Interpreter(nn.Sequential(backbone), graph=graph)
    interpreter.extra_traceback = False
    return interpreter.run(*inputs)


class _BoundaryTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Trace only into partly frozen modules, which is fast and avoids most code that fx cannot trace."""
        return len(get_requires_grad_flags(m)) < 2


def split_backbone(backbone: nn.Module, image_size: int) -> GraphSplit | None:
    """Return the split, or None if tracing fails or a trunk output is not a tensor with one row per tile."""
    root = nn.Sequential(backbone)
    try:
        graph = _BoundaryTracer(autowrap_functions=tuple(get_notrace_functions())).trace(root)
        trunk, tail = _partition_graph(graph, root)
        tiles = torch.zeros(3, 3, image_size, image_size, device=next(backbone.parameters()).device)
        with torch.no_grad():
            outputs = _run_graph(trunk, backbone, tiles.contiguous(memory_format=torch.channels_last))
            if not all(isinstance(output, Tensor) and output.shape[:1] == tiles.shape[:1] for output in outputs):
                return None
            _run_graph(tail, backbone, *outputs)
    except MemoryError:
        raise
    except Exception:  # Tracing runs the model's code on proxy tensors, which can raise any exception.
        return None
    formats = (torch.channels_last if x.ndim == 4 and x.stride(1) == 1 else torch.contiguous_format for x in outputs)
    return GraphSplit(trunk, tail, tuple(formats))


def _partition_graph(graph: fx.Graph, root: nn.Module) -> tuple[fx.Graph, fx.Graph]:
    trainable_names = {name for name, parameter in root.named_parameters() if parameter.requires_grad}
    depends_on_input: set[fx.Node] = set()
    depends_on_training: set[fx.Node] = set()
    *nodes, output = graph.nodes
    for node in nodes:
        if node.op == "placeholder" or not depends_on_input.isdisjoint(node.all_input_nodes):
            depends_on_input.add(node)
        if (
            (node.op == "call_module" and True in get_requires_grad_flags(root.get_submodule(node.target)))
            or (node.op == "get_attr" and node.target in trainable_names)
            or not depends_on_training.isdisjoint(node.all_input_nodes)
        ):
            depends_on_training.add(node)
    trunk_only = depends_on_input - depends_on_training
    boundary = [node for node in nodes if node in trunk_only and not trunk_only.issuperset(node.users)]
    # Constant nodes, such as a frozen position embedding, are computed in both graphs.
    trunk = _extract_subgraph([nodes[0]], (node for node in nodes[1:] if node not in depends_on_training), boundary)
    tail = _extract_subgraph(boundary, (node for node in nodes if node not in trunk_only), output.args[0])
    return trunk, tail


def _extract_subgraph(inputs: Sequence[fx.Node], body: Iterable[fx.Node], outputs: Any) -> fx.Graph:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    return graph
