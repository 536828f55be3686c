"""The architectures of the reproduced papers: timm name, weights, first trainable module and dense head."""

from dataclasses import dataclass

NASNET = "nasnet_mobile"
"""The only architecture that is built from Keras, because timm does not have it."""


@dataclass(frozen=True)
class Architecture:
    """A backbone and the fine-tuning settings that its paper gives."""

    name: str
    """The name in the paper."""
    timm_name: str
    """The name in timm's registry, without a pretrained tag."""
    tag: str = ""
    """The pretrained tag, pinned so that a change of timm's default does not change results."""
    first_trainable_module: str | None = None
    """The first trainable module at `depth=1`. Modules that are declared before it are frozen."""
    extra_trainable_modules: tuple[str, ...] = ()
    """Trainable modules that are declared before `first_trainable_module` but run on a parallel branch."""
    hidden_features: int = 1024
    """The width of the dense head's hidden layer."""
    dropout: float = 0.5


PAPER_ARCHITECTURES = (
    Architecture("DenseNet201", "densenet201", "tv_in1k", "features.denseblock4.denselayer27.conv2", (), 512, 0.3),
    Architecture("EfficientNetV2S", "tf_efficientnetv2_s", "in21k_ft_in1k", "blocks.5.2.conv_pw"),
    Architecture("InceptionV3", "inception_v3", "tv_in1k", "Mixed_6d.branch1x1.conv"),
    Architecture("InceptionResNetV2", "inception_resnet_v2", "tf_in1k", "repeat_2.5.branch1.0.conv"),
    Architecture("MobileNet", "mobilenetv1_100", "ra4_e3600_r224_in1k", "blocks.3.0.conv_dw"),
    Architecture("MobileNetV2", "mobilenetv2_100", "ra_in1k", "blocks.3.2.conv_dw"),
    Architecture("NASNetMobile", NASNET, "imagenet", "layers.separable_conv_2_normal_left1_12"),
    Architecture(
        "ResNet50V2", "resnetv2_50", "a1h_in1k", "stages.3.blocks.0.conv2", ("stages.3.blocks.0.downsample",), 512, 0.3
    ),
    Architecture("EfficientNet-B0", "efficientnet_b0", "ra_in1k"),
    Architecture("EfficientNet-B3", "efficientnet_b3", "ra2_in1k"),
    # All weights of timm's efficientnet_b5 were pretrained on ImageNet-12k.
    Architecture("EfficientNet-B5", "tf_efficientnet_b5", "ra_in1k"),
)


def _normalize_name(name: str) -> str:
    return name.lower().replace("-", "")


_BY_NAME = {_normalize_name(name): row for row in PAPER_ARCHITECTURES for name in (row.name, row.timm_name)}


def find_architecture(model: str) -> Architecture:
    """Return the architecture with this paper name or untagged timm name, or one with default settings."""
    return _BY_NAME.get(_normalize_name(model)) or Architecture(model, model)
