import pytest

from histotune.core.recipes import Recipe
from histotune.models.architectures import PAPER_ARCHITECTURES, find_architecture
from histotune.models.profiling import profile_network
from histotune.models.registry import resolve_model

# CRC-BayTune's trainable parameter counts for three classes, with a relative tolerance where timm's variant differs.
PUBLISHED_COUNTS = [
    ("DenseNet201", 2_396_995, 0),
    ("EfficientNetV2S", 14_711_619, 0),
    ("InceptionV3", 18_742_467, 0.001),
    ("InceptionResNetV2", 14_546_627, 0.001),
    ("MobileNet", 4_125_443, 0),
    ("MobileNetV2", 3_382_531, 0),
    ("ResNet50V2", 15_494_147, 0.001),
]


@pytest.mark.parametrize(("model", "expected_count", "tolerance"), PUBLISHED_COUNTS)
def test_trainable_parameter_count_matches_paper(model, expected_count, tolerance):
    profile = profile_network(Recipe(model=model, head="dense", depth=1), 3)
    assert abs(profile.trainable_parameter_count - expected_count) <= tolerance * expected_count


@pytest.mark.parametrize("architecture", PAPER_ARCHITECTURES, ids=lambda architecture: architecture.name)
def test_name_variants_resolve_to_same_weights(architecture):
    for name in (
        architecture.name,
        architecture.name.upper(),
        architecture.name.lower(),
        architecture.timm_name,
        f"{architecture.timm_name}.{architecture.tag}",
    ):
        source = resolve_model(name)
        assert (source.tag, find_architecture(source.backbone_config.network)) == (
            f"{architecture.timm_name}.{architecture.tag}",
            architecture,
        )


@pytest.mark.parametrize("model", ["EfficientNet-B0", "EfficientNet-B3", "EfficientNet-B5"])
def test_efficientnet_weights_are_imagenet_1k_only(model):
    assert resolve_model(model).tag.partition(".")[2] in ("ra_in1k", "ra2_in1k")


def test_tag_selects_weights_and_normalization():
    source = resolve_model("tf_efficientnet_b5.ap_in1k")
    assert (source.tag, source.backbone_config.config["mean"]) == ("tf_efficientnet_b5.ap_in1k", (0.5, 0.5, 0.5))


@pytest.mark.parametrize("model", ["MobileNetV2", "vit_tiny_patch16_224"])
def test_trainable_parameter_count_grows_with_depth(model):
    profiles = [
        profile_network(Recipe(model=model, image_size=32, depth=depth), 3) for depth in (0, 0.5, 1, 1.5, float("inf"))
    ]
    counts = [profile.trainable_parameter_count for profile in profiles]
    assert counts == sorted(set(counts))
    assert counts[0] == (profiles[0].trunk_values + 1) * 3
    assert counts[-1] == profiles[-1].parameter_count
