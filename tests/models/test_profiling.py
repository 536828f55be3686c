import pytest

from histotune.core.recipes import Recipe
from histotune.models.profiling import profile_network


def test_resnet18_matches_published_size():
    """torchvision lists 11,689,512 parameters and 1.81 billion multiply-adds."""
    profile = profile_network(Recipe(model="resnet18"), 1000)
    assert profile.parameter_count == profile.trainable_parameter_count == 11_689_512
    assert (profile.trunk_flops, profile.tail_flops) == (0, pytest.approx(2 * 1.814e9, rel=0.001))


def test_freezing_splits_flops_and_reduces_saved_activations():
    unfrozen, partly_frozen = (profile_network(Recipe(model="resnet18", depth=depth), 1000) for depth in (None, 1))
    assert partly_frozen.trunk_flops + partly_frozen.tail_flops == unfrozen.tail_flops
    assert partly_frozen.trunk_values == 256 * 14 * 14
    assert partly_frozen.trunk_values < partly_frozen.activation_values < unfrozen.activation_values / 5


def test_densenet_trunk_dominates_flops():
    profile = profile_network(Recipe(model="DenseNet201", head="dense", depth=1), 3)
    assert profile.trunk_flops > 50 * profile.tail_flops
    assert profile.trunk_values == (896 + 26 * 32 + 128) * 7 * 7


def test_frozen_backbone_saves_only_head_input():
    assert profile_network(Recipe(model="resnet18", depth=0), 3).activation_values == 512
