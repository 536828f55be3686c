"""Adapts the module of an `own_model` to the part of timm's interface that histotune uses."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from histotune.core.custom_models import CustomModel
from histotune.core.errors import InputError, summarize_exception


class CustomBackbone(nn.Module):
    """A user's module, followed by global average pooling. It keeps torch's default memory format, for `view`."""

    def __init__(self, module: nn.Module, feature_shape: torch.Size) -> None:
        super().__init__()
        self.module = module
        self._pooled_dimensions = {2: (), 3: (1,), 4: (2, 3)}[len(feature_shape)]
        self.num_features = feature_shape[2 if len(feature_shape) == 3 else 1]

    def forward_features(self, tiles: Tensor) -> Tensor:
        """Return the module's output for normalized `tiles`."""
        features: Tensor = self.module(tiles.contiguous())
        return features

    def forward_head(self, features: Tensor) -> Tensor:
        """Average `features` over positions or tokens."""
        return features.mean(self._pooled_dimensions) if self._pooled_dimensions else features

    def forward(self, tiles: Tensor) -> Tensor:
        """Return a feature vector for each tile."""
        return self.forward_head(self.forward_features(tiles))

    def group_matcher(self, coarse: bool) -> Callable[[str], int]:
        """Return a function from a parameter's name to the index of its block, in the order of declaration."""
        indices: dict[str, int] = {}
        block_index = 0
        for prefix, block in _iterate_blocks("module", self.module):
            # A layer without a weight matrix, such as a batch norm, belongs to the block before it.
            block_index += any(parameter.ndim > 1 for parameter in block.parameters())
            indices |= {name: block_index for name, _ in block.named_parameters(prefix)}
        return lambda name: indices.get(name, 0)


def _iterate_blocks(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _iterate_blocks(f"{prefix}.{name}", child)
        else:
            yield f"{prefix}.{name}", child


def create_custom_backbone(model: CustomModel, image_size: int, pretrained: bool) -> CustomBackbone:
    """Call `model`'s function, and return its checked module in eval mode on the CPU, or raise `InputError`."""
    name, action = model.function.__name__, "be built"
    try:
        module = model.function(**{"pretrained": pretrained} if model.takes_pretrained else {})
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise InputError(f"The own_model {name} must return a torch.nn.Module, not a {type(module).__name__}.")
        action = f"take float32 tiles of shape (2, 3, {image_size}, {image_size})"
        tiles = torch.randn(2, 3, image_size, image_size)
        with torch.no_grad():
            outputs = [module.cpu().eval()(tiles)]  # This also initializes lazy layers.
            outputs.append(copy.deepcopy(module).train()(tiles))
        module = copy.deepcopy(module)  # The function may return the same object each time.
    except (MemoryError, InputError):
        raise
    except Exception as error:  # The user's code can raise any exception.
        reason = f"{type(error).__name__}: {summarize_exception(error)}"
        raise InputError(f"The own_model {name} cannot {action} ({reason}).") from error
    for output in outputs:
        if not (
            isinstance(output, Tensor) and output.is_floating_point() and 2 <= output.ndim <= 4 and len(output) == 2
        ):
            actual = f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"The module of the own_model {name} must return one float tensor of shape (tiles, channels), (tiles, "
                f"tokens, channels) or (tiles, channels, height, width), but for 2 tiles it returned a {actual}."
            )
    return CustomBackbone(module, outputs[0].shape).eval()
