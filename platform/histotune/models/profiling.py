"""Parameter, FLOP and memory counts of a recipe's network."""

from dataclasses import dataclass
from functools import cache

import torch
from timm.layers.drop import DropPath
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from histotune.core.custom_models import is_custom_model
from histotune.core.recipes import Recipe
from histotune.models.backbones import create_backbone, use_seed
from histotune.models.hardware import DTYPES, Precision
from histotune.models.network import Network
from histotune.models.registry import BackboneConfig, resolve_recipe

PROCESS_OVERHEAD_BYTES = 1e9
STAIN_NORMALIZATION_BYTES_PER_PIXEL = 120
"""Ten temporary copies of a tile in fp32."""


@dataclass(frozen=True)
class NetworkProfile:
    """The size of a network, and the cost of its forward pass on one tile."""

    parameter_count: int
    trainable_parameter_count: int
    trunk_flops: int
    """Forward FLOPs per tile. A multiply-add counts as two."""
    tail_flops: int
    trunk_values: int
    """Elements per tile in the trunk's output."""
    activation_values: int
    """Elements per tile that torch's standard layers save for the backward pass."""
    has_batch_norm: bool
    has_drop_path: bool
    """Whether a training step runs a drop path. Some blocks have the layer, but no shortcut that uses it."""


def profile_network(recipe: Recipe, class_count: int) -> NetworkProfile:
    """Return the profile of `recipe`'s network. It loads no weights, and runs on the meta device where possible."""
    recipe = recipe.get_network_recipe()
    return _get_cached_profile(resolve_recipe(recipe).backbone_config, recipe, class_count)


def estimate_memory_bytes(recipe: Recipe, class_count: int, precision: Precision, *, on_gpu: bool = False) -> float:
    """Return the estimated peak memory of a process that trains `recipe`."""
    profile = profile_network(recipe, class_count)
    # A trainable parameter also has a gradient, the optimizer's moments, a best-epoch copy, and copies of these in a
    # checkpoint write. SGD has one moment, and Adam has two.
    copy_count = 7 if recipe.optimizer == "sgd" else 10
    parameter_bytes = 4 * (2 * profile.parameter_count + copy_count * profile.trainable_parameter_count)
    activation_bytes = profile.activation_values * recipe.batch_size * DTYPES[precision].itemsize
    if recipe.stain_normalization != "none":
        activation_bytes += STAIN_NORMALIZATION_BYTES_PER_PIXEL * recipe.image_size**2 * recipe.batch_size
    # A CUDA graph keeps its own activations, beside those of the eager steps that verify the next graph.
    return PROCESS_OVERHEAD_BYTES + parameter_bytes + (3 if on_gpu else 1.5) * activation_bytes


@cache
def _get_cached_profile(config: BackboneConfig, recipe: Recipe, class_count: int) -> NetworkProfile:
    try:
        return _profile_on_device(config, recipe, class_count, "cpu" if is_custom_model(recipe.model) else "meta")
    except RuntimeError:  # A few networks read tensor values, which meta tensors do not have.
        return _profile_on_device(config, recipe, class_count, "cpu")


def _profile_on_device(config: BackboneConfig, recipe: Recipe, class_count: int, device: str) -> NetworkProfile:
    batch_size = 2  # The minimum for batch norm in training mode.
    saved_tensors: dict[int, Tensor] = {}
    called_modules: list[torch.nn.Module] = []

    def record_saved_tensor(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        saved_tensors[id(base)] = base
        return tensor.detach()

    with use_seed(0), torch.enable_grad():
        with torch.device(device):
            network = Network(config, create_backbone(config, recipe.image_size), recipe, class_count)
        for module in network.modules():
            if isinstance(module, DropPath) and module.training and module.drop_prob:
                module.register_forward_pre_hook(lambda module, _: called_modules.append(module))
        pixels = torch.zeros(batch_size, 3, recipe.image_size, recipe.image_size, device=device)
        with FlopCounterMode(display=False) as trunk_counter:
            trunk_outputs = network.forward_trunk(pixels)
        with FlopCounterMode(display=False) as tail_counter, saved_tensors_hooks(record_saved_tensor, lambda x: x):
            network.forward_tail(*trunk_outputs)
    for tensor in (*network.parameters(), *network.buffers()):
        saved_tensors.pop(id(tensor), None)
    return NetworkProfile(
        parameter_count=sum(tensor.numel() for tensor in network.parameters()),
        trainable_parameter_count=sum(tensor.numel() for tensor in network.parameters() if tensor.requires_grad),
        trunk_flops=trunk_counter.get_total_flops() // batch_size,
        tail_flops=tail_counter.get_total_flops() // batch_size,
        trunk_values=sum(tensor.numel() for tensor in trunk_outputs) // batch_size,
        activation_values=sum(tensor.numel() for tensor in saved_tensors.values()) // batch_size,
        has_batch_norm=any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules()),
        has_drop_path=bool(called_modules),
    )
