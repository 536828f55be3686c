"""The benchmarks are fair only if the peers train the same parameters as histotune, with the same loss."""

from dataclasses import asdict

import pytest
import torch

from benchmarks import peer_network
from histotune.core.recipes import Recipe
from histotune.models import backbones
from histotune.models.architectures import find_architecture
from histotune.models.network import Network
from histotune.models.registry import resolve_model
from histotune.training import losses


def get_trainable_shapes(module):
    return {name: parameter.shape for name, parameter in module.named_parameters() if parameter.requires_grad}


def list_training_batch_norms(module):
    return {
        name for name, layer in module.named_modules() if isinstance(layer, torch.nn.BatchNorm2d) and layer.training
    }


@pytest.mark.parametrize("model", [model for model, spec in peer_network.NETWORKS.items() if spec.timm_name])
def test_peer_network_trains_the_same_parameters_as_histotune(model, monkeypatch):
    # Batch-norm calibration and graph splitting are slow on the meta device, and do not affect these assertions.
    monkeypatch.setattr(torch.optim.swa_utils, "update_bn", lambda *_: None)
    monkeypatch.setattr("histotune.models.network.split_backbone", lambda *_: None)
    monkeypatch.setattr("histotune.models.network._splits", {})
    frozen_options = {"head": "dense", "depth": 1} if find_architecture(model).first_trainable_module else {}
    recipe, source = Recipe(model=model, pretrained=False, image_size=96, **frozen_options), resolve_model(model)
    with torch.device("meta"):
        reference = Network(source.backbone_config, backbones.create_backbone(source.backbone_config, 96), recipe, 3)
        peer = peer_network.Classifier(asdict(recipe), 3, expert=False).train()

    assert peer_network.NETWORKS[model].timm_name == source.tag
    assert get_trainable_shapes(peer.backbone) == get_trainable_shapes(reference.backbone)
    assert list_training_batch_norms(peer.backbone) == list_training_batch_norms(reference.backbone)
    assert list(map(repr, peer.head)) == list(map(repr, reference.head))


def test_peer_nasnet_has_the_published_trainable_parameter_count():
    peer = peer_network.Classifier(
        asdict(Recipe(model="NASNetMobile", pretrained=False, image_size=32)), 3, expert=False
    )
    assert sum(shape.numel() for shape in get_trainable_shapes(peer).values()) == 1_255_635


@pytest.mark.parametrize(("lambda_", "gamma"), [(0.9656, 4.1378), (0.2, 0.5)])
def test_peer_hybrid_loss_and_gradient_match_histotune(lambda_, gamma):
    recipe, class_counts = Recipe(loss="hybrid", lambda_=lambda_, gamma=gamma), torch.tensor([50, 7, 20])
    logits = torch.tensor([[2, 0.5, -1], [0.1, 0.2, 0.3], [-1, 3, 0], [0, 40, 0]], requires_grad=True)
    labels = torch.tensor([0, 2, 0, 1])
    reference = losses.LossFunction(recipe, class_counts, torch.nn.Linear(1, 1))(logits, labels)
    peer = peer_network.make_loss_function(asdict(recipe), class_counts)(logits, labels)
    torch.testing.assert_close(peer, reference)
    torch.testing.assert_close(torch.autograd.grad(peer, logits), torch.autograd.grad(reference, logits))
