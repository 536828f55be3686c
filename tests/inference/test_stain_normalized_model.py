"""Every way to run a saved model applies its stain normalization."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import histotune
from histotune.data.transforms.augment import to_float_tensor
from histotune.data.transforms.stain_normalization import NORMALIZERS
from histotune.inference import onnx_session
from histotune.inference.gradcam import compute_gradcam
from histotune.inference.onnx_export import export_onnx
from histotune.inference.saved_model import serialize_model
from histotune.models.network import build_network
from support.training import RECIPE, make_stained_tiles


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_predictions_exports_and_heatmaps_see_normalized_tiles(method, tmp_path):
    recipe = replace(RECIPE, model="test_resnet", image_size=64)
    plain, network = (build_network(replace(recipe, stain_normalization=name), 2).eval() for name in ("none", method))
    for name, content in serialize_model(network, "ab", None).items():
        (tmp_path / name).write_bytes(content)
    model, tiles = histotune.load(tmp_path), make_stained_tiles(4, 64)
    tiles[0] = 255
    pixels = to_float_tensor(torch.from_numpy(tiles))
    normalized = NORMALIZERS[method]()(pixels)
    expected = plain(normalized).detach()
    assert (expected - plain(pixels)).abs().max() > 1e-3

    np.testing.assert_allclose(model.predict(tiles), expected.softmax(1), atol=1e-5)
    converted = onnx_session.convert_network(model.network, 64, 2)
    assert isinstance(converted, onnx_session.OnnxNetwork)
    np.testing.assert_allclose(converted(pixels), expected, atol=1e-4)
    session = onnx_session.create_session(export_onnx(model)[0], 1)
    np.testing.assert_allclose(session.run(None, {"pixels": pixels.contiguous().numpy()})[0], expected, atol=1e-4)
    classes = torch.arange(4) % 2
    assert torch.equal(compute_gradcam(network, pixels, classes), compute_gradcam(plain, normalized, classes))
