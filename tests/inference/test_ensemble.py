import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from histotune.inference.ensemble import Ensemble
from histotune.inference.evaluate import predict_probabilities
from histotune.inference.onnx_export import export_onnx
from histotune.inference.saved_model import load_classifier
from support.networks import LOW_CONTRAST_DATA, POOLED_RECIPE, VAL_TILES, save_model, train_network


@pytest.fixture(scope="module")
def ensemble():
    recipes = replace(POOLED_RECIPE, epochs=2), replace(POOLED_RECIPE, model="test_vit", head="probe", reach=0.5)
    return Ensemble([train_network(recipe)[0] for recipe in recipes], [0.7, 0.2], 8).eval().requires_grad_(False)


def test_logits_are_weighted_sum_averaged_over_eight_views(ensemble):
    views = [tiles.rot90(turns, (2, 3)) for tiles in (VAL_TILES, VAL_TILES.flip(3)) for turns in range(4)]
    first, second = (torch.stack([network(view) for view in views]).mean(0) for network in ensemble.networks)
    torch.testing.assert_close(ensemble(VAL_TILES), 0.7 * first + 0.2 * second, atol=1e-4, rtol=1e-4)
    single_view = Ensemble(ensemble.networks, ensemble.weights, 1)
    assert not torch.allclose(ensemble(VAL_TILES), single_view(VAL_TILES), atol=1e-3)


def test_save_and_onnx_export_preserve_members_views_and_weights(ensemble, tmp_path):
    save_model(tmp_path, ensemble)
    assert [member["weight"] for member in json.loads((tmp_path / "model.json").read_bytes())["members"]] == [0.7, 0.2]
    model, expected = load_classifier(tmp_path), predict_probabilities(ensemble, VAL_TILES)
    np.testing.assert_allclose(model.predict(LOW_CONTRAST_DATA.val.pixels), expected, atol=1e-5)
    assert export_onnx(model)[1] < 1e-3
