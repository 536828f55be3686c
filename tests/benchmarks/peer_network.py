"""Networks and losses of the peers: the scripts, written without histotune, that it is benchmarked against.

test_peer_network.py checks that they equal histotune's.
"""

import copy
import functools
import os
from typing import NamedTuple

import timm
import torch
from torch import nn
from torch.nn import functional as F


class NetworkSpec(NamedTuple):
    """A backbone and its head. With `first_trainable_module=None`, all layers train and the head is linear."""

    timm_name: str | None
    first_trainable_module: str | None
    hidden_size: int | None
    dropout: float | None


NETWORKS = {
    "DenseNet201": NetworkSpec("densenet201.tv_in1k", "features.denseblock4.denselayer27.conv2", 512, 0.3),
    "EfficientNetV2S": NetworkSpec("tf_efficientnetv2_s.in21k_ft_in1k", "blocks.5.2.conv_pw", 1024, 0.5),
    "InceptionV3": NetworkSpec("inception_v3.tv_in1k", "Mixed_6d.branch1x1.conv", 1024, 0.5),
    "InceptionResNetV2": NetworkSpec("inception_resnet_v2.tf_in1k", "repeat_2.5.branch1.0.conv", 1024, 0.5),
    "MobileNet": NetworkSpec("mobilenetv1_100.ra4_e3600_r224_in1k", "blocks.3.0.conv_dw", 1024, 0.5),
    "MobileNetV2": NetworkSpec("mobilenetv2_100.ra_in1k", "blocks.3.2.conv_dw", 1024, 0.5),
    "NASNetMobile": NetworkSpec(None, "separable_conv_2_normal_left1_12", 1024, 0.5),
    "ResNet50V2": NetworkSpec("resnetv2_50.a1h_in1k", "stages.3.blocks.0.conv2", 512, 0.3),
    "EfficientNet-B3": NetworkSpec("efficientnet_b3.ra2_in1k", None, None, None),
}


def get_normalization(model):
    """Return the mean and the standard deviation of the input channels."""
    name = NETWORKS[model].timm_name
    config = timm.get_pretrained_cfg(name) if name else None
    return (config.mean, config.std) if config else ((0.5,) * 3, (0.5,) * 3)


class KerasNASNet(nn.Module):
    """Keras's NASNetMobile on the torch backend, with random weights."""

    num_features = 1056

    def __init__(self, image_size, first_trainable_module):
        super().__init__()
        os.environ["KERAS_BACKEND"] = "torch"
        import keras

        self.keras = keras.applications.NASNetMobile(
            (image_size, image_size, 3), include_top=False, weights=None, pooling="avg"
        )
        norms = [layer for layer in self.keras.layers if isinstance(layer, keras.layers.BatchNormalization)]
        for norm in norms:
            norm.momentum = 0.0
        with torch.no_grad():
            self(torch.randn(4, 3, image_size, image_size))
        for norm in norms:
            norm.momentum = 0.9
        for layer in self.keras.layers[: self.keras.layers.index(self.keras.get_layer(first_trainable_module))]:
            layer.trainable = False

    def forward(self, tiles):
        """Return the pooled features."""
        return self.keras(tiles.permute(0, 2, 3, 1), training=self.training)


def create_timm_backbone(model, pretrained, image_size):
    """Return the backbone with the layers before its first trainable module frozen."""
    name, first_trainable_module, _, _ = NETWORKS[model]
    backbone = timm.create_model(name, pretrained=pretrained, num_classes=0)
    if first_trainable_module is None:
        return backbone
    is_trainable = False
    for path, module in backbone.named_modules():
        is_trainable = is_trainable or path == first_trainable_module
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(is_trainable or path.startswith("stages.3.blocks.0.downsample"))
    if not pretrained:  # Without running statistics in the frozen batch norms, activations vanish or overflow.
        with torch.no_grad():
            torch.optim.swa_utils.update_bn([torch.randn(4, 3, image_size, image_size)], backbone)
    return backbone


get_cached_backbone = functools.lru_cache(maxsize=1)(create_timm_backbone)


class Classifier(nn.Module):
    """A backbone and a head. With `expert`, the backbone is copied from a cache and uses channels-last memory."""

    def __init__(self, recipe, class_count, expert):
        super().__init__()
        name, first_trainable_module, hidden_size, dropout = NETWORKS[recipe["model"]]
        backbone_arguments = recipe["model"], recipe["pretrained"], recipe["image_size"]
        if name is None:
            self.backbone = KerasNASNet(recipe["image_size"], first_trainable_module)
        elif expert:
            backbone = copy.deepcopy(get_cached_backbone(*backbone_arguments))
            self.backbone = backbone.to(memory_format=torch.channels_last)
        else:
            self.backbone = create_timm_backbone(*backbone_arguments)
        feature_count = self.backbone.num_features
        if hidden_size:
            self.head = nn.Sequential(
                nn.Linear(feature_count, hidden_size),
                nn.ReLU(),
                nn.Dropout(dropout),
                nn.Linear(hidden_size, class_count),
            )
        else:
            self.head = nn.Sequential(nn.Linear(feature_count, class_count))
        for layer in self.head:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight, gain=1 if hidden_size else 0)
                nn.init.zeros_(layer.bias)

    def forward(self, tiles):
        """Return the logits."""
        return self.head(self.backbone(tiles))

    def train(self, mode=True):
        """Set the training mode, keeping frozen batch norms in evaluation mode."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.weight.requires_grad:
                module.eval()
        return self


def make_loss_function(recipe, class_counts):
    """Return cross-entropy, or Hybrid-B3's mix of class-weighted cross-entropy and focal loss."""
    if recipe["loss"] == "ce":
        return F.cross_entropy
    weights = class_counts.sum() / (len(class_counts) * class_counts)

    def compute_hybrid_loss(logits, labels):
        cross_entropy = F.cross_entropy(logits, labels, reduction="none")
        focal = (1 - torch.exp(-cross_entropy)).clamp(min=1e-12) ** recipe["gamma"] * cross_entropy
        return (recipe["lambda_"] * weights[labels] * cross_entropy + (1 - recipe["lambda_"]) * focal).mean()

    return compute_hybrid_loss
