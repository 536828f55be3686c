"""Layer freezing: which parameters and modules of a backbone train at a given `Recipe.depth`."""

import math

from timm.models import group_parameters
from torch import nn

from histotune.models.architectures import Architecture
from histotune.models.backbones import Backbone

DEFAULT_TRAINABLE_FRACTION = 0.25
"""The fraction of blocks that train at `depth=1` in an architecture without a `first_trainable_module`."""


def freeze_backbone(backbone: Backbone, architecture: Architecture, depth: float | None) -> None:
    """Set `requires_grad` on each parameter of `backbone`. If `depth` is None, nothing is frozen."""
    if depth is not None:
        trainable_names = _select_trainable_parameters(backbone, architecture, depth)
        for name, parameter in backbone.named_parameters():
            parameter.requires_grad_(name in trainable_names)


def _select_trainable_parameters(backbone: Backbone, architecture: Architecture, depth: float) -> set[str]:
    if depth == 0:
        return set()
    blocks = _group_parameters_by_block(backbone)
    names = [name for name, _ in backbone.named_parameters()]
    # A config.json can modify a known architecture so that its first_trainable_module no longer exists.
    prefix = f"{architecture.first_trainable_module}."
    start = next((index for index, name in enumerate(names) if name.startswith(prefix)), None)
    if start is None:
        blocks_per_depth = math.ceil(len(blocks) * DEFAULT_TRAINABLE_FRACTION)
    else:
        extra_prefixes = tuple(f"{module}." for module in architecture.extra_trainable_modules)
        paper_names = {*names[start:], *(name for name in names if name.startswith(extra_prefixes))}
        blocks_per_depth = sum(not paper_names.isdisjoint(block) for block in blocks)
    block_count = max(1, math.floor(min(depth * blocks_per_depth, len(blocks)) + 0.5))
    if start is not None and block_count == blocks_per_depth:
        return paper_names
    return {name for block in blocks[-block_count:] for name in block}


def _group_parameters_by_block(backbone: Backbone) -> list[list[str]]:
    """Return each block's parameter names in execution order, as timm groups them for layer-wise learning rates."""
    groups = group_parameters(backbone, backbone.group_matcher(coarse=False))
    blocks = [list(names) for _, names in sorted(groups.items())]
    while len(blocks) > 1 and all(backbone.get_parameter(name).ndim < 2 for name in blocks[-1]):
        final_norm_names = blocks.pop()
        blocks[-1] += final_norm_names
    return blocks


def get_requires_grad_flags(module: nn.Module) -> set[bool]:
    """Return the distinct `requires_grad` values of the parameters: two if `module` is partly frozen."""
    return {parameter.requires_grad for parameter in module.parameters()}


def list_trainable_modules(backbone: nn.Module) -> list[str]:
    """Return the names of the modules to put in training mode. A module without parameters follows its predecessor."""
    names: list[str] = []

    def visit_module(prefix: str, module: nn.Module, follows_trainable: bool) -> bool:
        flags = get_requires_grad_flags(module)
        if flags == {True, False}:
            for name, child in module.named_children():
                follows_trainable = visit_module(f"{prefix}.{name}".lstrip("."), child, follows_trainable)
            return follows_trainable
        if True in flags or (not flags and follows_trainable):
            names.append(prefix)
            return True
        return False

    visit_module("", backbone, False)
    return names
