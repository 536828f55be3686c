import json

import pytest
import safetensors.torch
import timm
import torch

from histotune.core.errors import InputError
from histotune.core.recipes import Augment, Recipe
from histotune.inference.saved_model import DESCRIPTION_FILE, WEIGHTS_FILE, load_classifier
from histotune.models.network import build_network
from support.networks import save_model

CLASSES = ("tumeur", "épithélium", "a/b")


def build_and_save_model(directory, **options):
    recipe = Recipe(**{"model": "test_efficientnet", "pretrained": False, "image_size": 48} | options)
    network = build_network(recipe, 3)
    torch.nn.init.normal_(network.head.classes.weight)
    network(torch.rand(4, 3, 48, 48))  # Updates the running statistics of the batch norms.
    save_model(directory, network, CLASSES, 74.25)
    return network.eval(), recipe


@pytest.mark.parametrize(
    "options",
    [{}, {"depth": 1, "head": "dense", "augment": Augment(rotate=5)}, {"loss": "affinity"}, {"model": "test_vit"}],
)
def test_loaded_model_gives_same_logits(tmp_path, options):
    network, recipe = build_and_save_model(tmp_path, **options)
    model, pixels = load_classifier(tmp_path), torch.rand(2, 3, 48, 48)
    assert (model.classes, model.image_size, model.field_of_view, model.recipe) == (CLASSES, 48, 74.25, recipe)
    assert not model.training
    torch.testing.assert_close(model(pixels), network(pixels))


def test_loading_does_not_need_pretrained_weights(tmp_path):
    weights_directory = tmp_path / "pretrained"
    weights_directory.mkdir()
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), weights_directory, safe_serialization=True)
    network, _ = build_and_save_model(tmp_path, model=f"local-dir:{weights_directory}", pretrained=True)
    weights_directory.rename(tmp_path / "moved")
    pixels = torch.rand(2, 3, 48, 48)
    torch.testing.assert_close(load_classifier(tmp_path)(pixels), network(pixels))


def test_backbone_tensor_keys_match_timm(tmp_path):
    build_and_save_model(tmp_path, depth=1)
    stored_keys = {
        name for name in safetensors.torch.load_file(tmp_path / WEIGHTS_FILE) if not name.startswith("head.")
    }
    assert stored_keys == {
        f"backbone.{name}" for name in timm.create_model("test_efficientnet", num_classes=0).state_dict()
    }


@pytest.mark.parametrize(
    ("name", "corrupt_content", "hint"),
    [
        (WEIGHTS_FILE, lambda content: content[:-9], "damaged"),
        (DESCRIPTION_FILE, lambda content: content[:-9], "damaged"),
        (DESCRIPTION_FILE, lambda content: json.dumps(json.loads(content) | {"classes": ["a"]}).encode(), "damaged"),
        (DESCRIPTION_FILE, lambda content: json.dumps(json.loads(content) | {"format": 99}).encode(), "Upgrade"),
    ],
)
def test_unreadable_model_raises_with_hint(tmp_path, name, corrupt_content, hint):
    build_and_save_model(tmp_path)
    (tmp_path / name).write_bytes(corrupt_content((tmp_path / name).read_bytes()))
    with pytest.raises(InputError, match=hint):
        load_classifier(tmp_path)


def test_file_path_is_rejected(tmp_path):
    (tmp_path / WEIGHTS_FILE).touch()
    with pytest.raises(InputError, match="is a file"):
        load_classifier(tmp_path / WEIGHTS_FILE)


def test_directory_without_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match="RUN/models/NAME"):
        load_classifier(tmp_path)
