import socket

import numpy as np
import pytest
import torch

from histotune.core.errors import InputError
from histotune.core.recipes import Recipe
from histotune.inference import saved_model
from histotune.inference.gradcam import compute_gradcam
from histotune.models import nasnet
from histotune.models.network import build_network
from histotune.models.weights import prepare_weights
from support.networks import save_model

IMAGE_SIZE = 44  # Gives feature maps of odd and even size, which Keras pads differently.
RECIPE = Recipe(model="NASNetMobile", pretrained=False, image_size=IMAGE_SIZE, head="dense", depth=1)


@pytest.fixture(autouse=True)
def keras_home(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))


def test_converted_network_matches_keras():
    model, rng = nasnet.build_keras_model(IMAGE_SIZE), np.random.default_rng(0)
    for variable in model.weights:
        if len(variable.shape) == 1:  # Identical initial values would hide swapped batch norms.
            variable.value.data += torch.from_numpy(rng.uniform(-0.1, 0.1, variable.shape)).float()
    tiles = torch.from_numpy(rng.uniform(-1, 1, (2, IMAGE_SIZE, IMAGE_SIZE, 3)).astype("float32"))
    with torch.no_grad():
        actual = nasnet.NASNet(model).eval().forward_features(tiles.movedim(3, 1))
        torch.testing.assert_close(actual.movedim(1, 3), model(tiles).cpu(), atol=1e-4, rtol=1e-4)


def test_freezing_matches_paper_and_supports_gradcam_and_saving(tmp_path):
    network, pixels = build_network(RECIPE, 3).eval(), torch.rand(2, 3, IMAGE_SIZE, IMAGE_SIZE)
    assert sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad) == 1_255_635
    assert network.shares_trunk
    torch.testing.assert_close(network.forward_tail(*network.forward_trunk(pixels)), network(pixels))
    assert compute_gradcam(network, pixels, torch.tensor([0, 1])).shape == (2, IMAGE_SIZE, IMAGE_SIZE)
    save_model(tmp_path, network)
    torch.testing.assert_close(saved_model.load_classifier(tmp_path)(pixels), network(pixels))


def test_failed_download_raises_input_error(monkeypatch, capsys):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(nasnet, "WEIGHTS_URL", f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/weights.h5")
        with pytest.raises(InputError, match="--no-pretrained"):
            prepare_weights(RECIPE.with_hyperparameters({"pretrained": True}))
    assert capsys.readouterr().out == ""
