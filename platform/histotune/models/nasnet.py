"""NASNetMobile, converted from Keras because timm does not have it.

Keras builds the network and loads its weights. Each layer is then converted to the equivalent torch layer, so that
devices, mixed precision, freezing, saving and export work as for any other backbone.
"""

import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from histotune.models.downloads import HUB_TIMEOUT_SECONDS

WEIGHTS_URL = "https://storage.googleapis.com/tensorflow/keras-applications/nasnet/NASNet-mobile-no-top.h5"
WEIGHTS_MD5 = "1ed92395b5b598bdda52abe5c0dbfd63"


def _import_keras() -> Any:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras


def download_weights() -> Path:
    """Download the ImageNet weights to the path that Keras itself uses in its cache, and return that path."""
    get_file, previous_timeout = _import_keras().utils.get_file, socket.getdefaulttimeout()
    socket.setdefaulttimeout(HUB_TIMEOUT_SECONDS)  # Keras sets no timeout.
    try:
        with redirect_stdout(sys.stderr if sys.stderr.isatty() else None):
            return Path(get_file("nasnet_mobile_no_top.h5", WEIGHTS_URL, cache_subdir="models", file_hash=WEIGHTS_MD5))
    finally:
        socket.setdefaulttimeout(previous_timeout)


def build_keras_model(image_size: int, weights_path: Path | None = None) -> Any:
    """Return Keras's NASNetMobile without its classifier, on the CPU."""
    keras = _import_keras()
    with keras.device("cpu"):
        shape = (image_size, image_size, 3)
        return keras.applications.NASNetMobile(shape, include_top=False, weights=weights_path and str(weights_path))


def create_nasnet(image_size: int, weights_path: Path | None) -> "NASNet":
    """Return the backbone on torch's default device, with random weights if `weights_path` is None."""
    device = torch.get_default_device()
    with torch.device("cpu"):
        if weights_path:
            return NASNet(build_keras_model(image_size, weights_path)).to(device)
        network = deepcopy(_get_template_network(image_size))
        for module in network.modules():
            if isinstance(module, nn.Conv2d):  # Reinitialize, because Keras ignores torch's seed.
                nn.init.kaiming_normal_(module.weight)
    return network.to(device)


@lru_cache(maxsize=1)
def _get_template_network(image_size: int) -> "NASNet":
    with torch.random.fork_rng(devices=[]):
        return NASNet(build_keras_model(image_size))


class NASNet(nn.Module):
    """A Keras model's graph with the interface of a timm backbone. Layers with weights keep their Keras names."""

    def __init__(self, keras_model: Any) -> None:
        super().__init__()
        self.num_features: int = keras_model.output.shape[-1]
        self.layers = nn.ModuleDict()
        self._input_names: dict[str, list[str]] = {}
        names = {id(keras_model.input): "tiles"}
        for index, layer in enumerate(keras_model.layers[1:]):
            name = names[id(layer.output)] = layer.name if layer.weights else f"step_{index}"
            self.layers[name] = _LAYER_CONVERTERS[type(layer).__name__](layer)
            inputs = layer.input if isinstance(layer.input, list) else [layer.input]
            self._input_names[name] = [names[id(x)] for x in inputs]
        self._last_consumer = {source: name for name, sources in self._input_names.items() for source in sources}

    def forward_features(self, tiles: Tensor) -> Tensor:
        """Return the final feature map. Each activation is released after its last consumer has run."""
        activations = {"tiles": tiles}
        for name, sources in self._input_names.items():
            activations[name] = self.layers[name](*(activations[source] for source in sources))
            for source in {source for source in sources if self._last_consumer[source] == name}:
                del activations[source]
        return activations[name]

    def forward_head(self, features: Tensor) -> Tensor:
        """Return the global average of `features`."""
        return features.mean((2, 3))

    def forward(self, tiles: Tensor) -> Tensor:
        """Return a feature vector for each tile."""
        return self.forward_head(self.forward_features(tiles))

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Return a function from a parameter name to the index of its cell, which is the suffix of its layer's name."""
        cells = ["stem_1", "stem_2", *"0123", "reduce_4", *"5678", "reduce_8", "9", "10", "11", "12"]

        def get_cell_index(parameter_name: str) -> int:
            match = re.search(r"_((?:stem_|reduce_)?\d+)\.", parameter_name)
            return cells.index(match[1]) if match else -1

        return get_cell_index


class _Add(nn.Module):
    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right


class _Concatenate(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)


def _to_tensor(variable: Any) -> Tensor:
    value: Tensor = variable.value
    return value.detach()


def _get_padding(layer: Any, window_size: tuple[int, int]) -> int:
    """Return the torch padding. NASNet pads its strided layers explicitly, so "same" padding is always symmetric."""
    return window_size[0] // 2 if layer.padding == "same" else 0


def _make_conv(kernel: Tensor, stride: Any = 1, padding: int = 0, groups: int = 1) -> nn.Module:
    out_channels, group_channels, kernel_size, _ = kernel.shape
    conv = nn.Conv2d(group_channels * groups, out_channels, kernel_size, stride, padding, groups=groups, bias=False)
    conv.load_state_dict({"weight": kernel})
    return conv


def _convert_separable_conv(layer: Any) -> nn.Module:
    kernel = _to_tensor(layer.depthwise_kernel).permute(2, 3, 0, 1)
    return nn.Sequential(
        _make_conv(kernel, layer.strides, _get_padding(layer, layer.kernel_size), groups=len(kernel)),
        _make_conv(_to_tensor(layer.pointwise_kernel).permute(3, 2, 0, 1)),
    )


def _convert_batch_norm(layer: Any) -> nn.Module:
    # Keep torch's default momentum. With NASNet's 0.9997, the running statistics would lag by thousands of steps.
    norm = nn.BatchNorm2d(layer.gamma.shape[0], eps=layer.epsilon)
    state = {"weight": layer.gamma, "bias": layer.beta}
    state |= {"running_mean": layer.moving_mean, "running_var": layer.moving_variance}
    norm.load_state_dict({name: _to_tensor(variable) for name, variable in state.items()})
    return norm


def _make_zero_padding(margins: tuple[tuple[int, int], tuple[int, int]], sign: int) -> nn.Module:
    """Return a layer that pads by `margins` if `sign` is 1, or crops by them if it is -1."""
    (top, bottom), (left, right) = margins
    return nn.ZeroPad2d((sign * left, sign * right, sign * top, sign * bottom))


_LAYER_CONVERTERS: dict[str, Callable[[Any], nn.Module]] = {
    "Activation": lambda layer: nn.ReLU(),
    "Add": lambda layer: _Add(),
    "AveragePooling2D": lambda layer: nn.AvgPool2d(
        layer.pool_size, layer.strides, _get_padding(layer, layer.pool_size), count_include_pad=False
    ),
    "BatchNormalization": _convert_batch_norm,
    "Concatenate": lambda layer: _Concatenate(),
    "Conv2D": lambda layer: _make_conv(
        _to_tensor(layer.kernel).permute(3, 2, 0, 1), layer.strides, _get_padding(layer, layer.kernel_size)
    ),
    "Cropping2D": lambda layer: _make_zero_padding(layer.cropping, -1),
    "MaxPooling2D": lambda layer: nn.MaxPool2d(layer.pool_size, layer.strides, _get_padding(layer, layer.pool_size)),
    "SeparableConv2D": _convert_separable_conv,
    "ZeroPadding2D": lambda layer: _make_zero_padding(layer.padding, 1),
}
