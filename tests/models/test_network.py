from dataclasses import replace

import pytest
import safetensors.torch
import torch

from histotune.core.recipes import Recipe
from histotune.models.network import build_network
from histotune.training.losses import LossFunction

RECIPE = Recipe(model="test_efficientnet", pretrained=False, image_size=32, depth=1)
IMAGE_SIZES = {"InceptionV3": 75, "InceptionResNetV2": 75}
SPLITTABLE_MODELS = [
    "DenseNet201",
    "EfficientNetV2S",
    *IMAGE_SIZES,
    "MobileNet",
    "MobileNetV2",
    "ResNet50V2",
    "test_vit",
    "test_convnext",
]


def make_tiles(count, size=32):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(0))


def run_training_steps(network, recipe, pixels, labels, step_count):
    loss = LossFunction(recipe, labels.bincount(), network)
    optimizer = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], recipe.lr)
    for _ in range(step_count):
        loss(network.train()(pixels), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def are_states_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("model", SPLITTABLE_MODELS)
def test_trunk_then_tail_matches_forward(model):
    recipe = replace(RECIPE, model=model, head="dense", image_size=IMAGE_SIZES.get(model, 32))
    network, pixels = (
        build_network(recipe, 3),
        make_tiles(3, recipe.image_size) * torch.tensor([0.5, 0.8, 1]).view(3, 1, 1, 1),
    )
    trunk_outputs = network.forward_trunk(pixels)
    assert network.training and network.shares_trunk
    for batch_output, single_output in zip(trunk_outputs, network.forward_trunk(pixels[1:2]), strict=True):
        assert not batch_output.requires_grad
        assert 0.01 < batch_output.std() < 100, "random frozen weights must keep activations in range"
        torch.testing.assert_close(batch_output[1:2], single_output, atol=0.01, rtol=0.01)
    cached = [tensor.contiguous() for tensor in trunk_outputs]
    with torch.no_grad():
        logits = network.eval()(pixels)
        torch.testing.assert_close(network.forward_tail(*cached), logits, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(logits[0], logits[1])


@pytest.mark.parametrize(("depth", "shares_trunk"), [(None, False), (0, True), (0.5, True), (2, True), (100, False)])
def test_trunk_then_tail_gradients_match_forward(depth, shares_trunk):
    network, pixels = build_network(replace(RECIPE, depth=depth), 3), make_tiles(4)
    torch.nn.init.normal_(network.head.classes.weight)
    trainable = [p for p in network.parameters() if p.requires_grad]
    expected_gradients = torch.autograd.grad(network(pixels).square().sum(), trainable)
    torch.testing.assert_close(
        torch.autograd.grad(network.forward_tail(*network.forward_trunk(pixels)).square().sum(), trainable),
        expected_gradients,
    )
    assert network.shares_trunk == shares_trunk


def test_unsplittable_network_is_still_frozen():
    network, pixels = (
        build_network(replace(RECIPE, model="xcit_nano_12_p16_224", head="dense"), 3).eval(),
        make_tiles(2),
    )
    assert not network.shares_trunk
    assert not next(network.parameters()).requires_grad
    assert torch.equal(network.forward_tail(*network.forward_trunk(pixels)), network(pixels))


@pytest.mark.parametrize("depth", [None, 0, 1])
def test_learned_state_is_exactly_what_training_changes(depth):
    recipe = replace(RECIPE, depth=depth, lr=0.01)
    network, untrained, pixels = build_network(recipe, 2), build_network(recipe, 2), make_tiles(4)
    run_training_steps(network, recipe, pixels, torch.tensor([0, 1, 0, 1]), 3)
    initial_state, state = untrained.state_dict(), network.eval().copy_learned_state()
    assert set(state) == {
        name for name, value in network.state_dict().items() if not torch.equal(value, initial_state[name])
    }
    untrained.load_learned_state(safetensors.torch.load(safetensors.torch.save(state)))
    assert torch.equal(untrained.eval()(pixels), network(pixels))
    run_training_steps(network, recipe, pixels, torch.tensor([0, 1, 0, 1]), 1)
    assert are_states_equal(state, untrained.copy_learned_state()), "further training must not change the copied state"


def test_state_from_other_depth_is_rejected():
    with pytest.raises(ValueError, match="same recipe"):
        build_network(RECIPE, 3).load_learned_state(build_network(replace(RECIPE, depth=0), 3).copy_learned_state())


def test_initial_weights_depend_only_on_recipe():
    recipe = replace(RECIPE, head="dense", seed=7)
    torch.manual_seed(1)
    rng_state = torch.get_rng_state()
    first = build_network(recipe, 3).state_dict()
    assert torch.equal(rng_state, torch.get_rng_state())
    for seed in (8, 9, 10):  # More seeds than the backbone cache holds.
        assert not are_states_equal(build_network(replace(recipe, seed=seed), 3).state_dict(), first)
    torch.manual_seed(2)
    assert are_states_equal(build_network(recipe, 3).state_dict(), first)
    other = build_network(replace(recipe, head="linear", loss="affinity", depth=2, lr=0.1), 5).backbone.state_dict()
    assert are_states_equal(other, build_network(recipe, 3).backbone.state_dict())


@pytest.mark.parametrize("loss", ["ce", "affinity"])
def test_initial_probabilities_are_uniform(loss):
    torch.testing.assert_close(
        build_network(replace(RECIPE, loss=loss), 4)(make_tiles(2)).softmax(1), torch.full((2, 4), 0.25)
    )


@pytest.mark.parametrize(("head", "loss"), [("linear", "hybrid"), ("linear", "affinity"), ("dense", "ce")])
def test_head_learns_at_paper_learning_rate(head, loss):
    recipe, labels = replace(RECIPE, head=head, loss=loss, lr=1e-4), torch.arange(12) % 3
    pixels = 0.5 * make_tiles(12) + 0.5 * torch.eye(3)[labels][..., None, None]
    network = build_network(recipe, 3)
    run_training_steps(network, recipe, pixels, labels, 20)
    assert torch.equal(network.eval()(pixels).argmax(1), labels)


def test_logits_are_fp32_in_mixed_precision():
    network = build_network(RECIPE, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert network.forward_tail(*network.forward_trunk(make_tiles(2))).dtype == torch.float32
