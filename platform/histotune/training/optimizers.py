"""The optimizers. Each is fused, can be captured in a CUDA graph, and starts from a state of zeros."""

import itertools

import torch

from histotune.core.recipes import Recipe
from histotune.models.network import Network

SGD_MOMENTUM = 0.9


def make_optimizer(recipe: Recipe, network: Network, device: torch.device) -> torch.optim.Optimizer:
    """Return the optimizer of `network`'s trainable parameters. Each group has the flags `is_head` and `is_decayed`."""
    # Such as a transformer's position embedding.
    exempt_names: set[str] = getattr(network.backbone, "no_weight_decay", set)()
    is_cuda, groups = device.type == "cuda", []
    for is_head, is_decayed in itertools.product((False, True), repeat=2):
        parameters = [
            parameter
            for name, parameter in (network.head if is_head else network.backbone).named_parameters()
            if parameter.requires_grad and is_decayed == (parameter.ndim > 1 and name not in exempt_names)
        ]
        lr = torch.tensor(recipe.lr, device=device) if is_cuda else recipe.lr  # A graph would freeze a Python number.
        groups.append({"params": parameters, "lr": lr, "is_head": is_head, "is_decayed": is_decayed})
    optimizer: torch.optim.Optimizer
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=SGD_MOMENTUM, fused=True)
        # torch leaves the buffers uninitialized if the loss scaler skips the first step.
        for group in optimizer.param_groups:
            optimizer.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in group["params"]})
    else:
        is_decoupled = recipe.optimizer == "adamw"
        optimizer = torch.optim.Adam(groups, fused=True, capturable=is_cuda, decoupled_weight_decay=is_decoupled)
    set_weight_decay(optimizer, recipe.weight_decay)
    return optimizer


def set_weight_decay(optimizer: torch.optim.Optimizer, weight_decay: float) -> None:
    """Set the weight decay. The fused kernels accept no tensor for it, so a graph keeps the value of its capture."""
    for group in optimizer.param_groups:
        group["weight_decay"] = weight_decay if group["is_decayed"] else 0.0
