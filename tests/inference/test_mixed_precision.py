"""The fp16 path, on the CPU and on a GPU. These tests need neither Ray nor MLflow."""

import numpy as np
import pytest
import torch
from torch import nn

from histotune.inference import mixed_precision, predictor
from histotune.inference.ensemble import Ensemble
from histotune.inference.evaluate import measure_robustness, predict_with_timing
from histotune.inference.mixed_precision import MixedPrecisionNetwork
from support.networks import compute_eager_probabilities, make_random_network, make_smooth_tiles

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
GPU = torch.device("cuda")


class PixelLogits(nn.Module):
    """Returns the first pixel of a tile as its logits, through a matrix product that autocast rounds to fp16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(3))

    def forward(self, pixels):
        return nn.functional.linear(pixels[:, :, 0, 0], self.weight)


def make_forward(device):
    runner = MixedPrecisionNetwork(PixelLogits().to(device), torch.device(device), 4, uses_fp16=True)
    return runner, lambda logits: runner(torch.tensor(logits, device=device)[:, :, None, None]).cpu()


@on_each_device
def test_near_ties_and_overflows_are_recomputed_in_fp32(device):
    runner, forward = make_forward(device)
    logits = [[1.0001, 5, 0], [1, 1.0001, 0], [7e4, 8e4, 0]]
    expected = torch.tensor([[1, 5, 0], *logits[1:]])
    forward(logits[:1])
    for _ in range(3):  # On a GPU: capture, then replay.
        assert torch.equal(forward(logits), expected) and runner.uses_fp16


@on_each_device
@pytest.mark.parametrize("logits", [[[1000.2, 1001, 0]], [[7e4, 0.0, 0]]], ids=["rounding", "overflow"])
def test_mismatch_in_first_batch_disables_fp16(device, logits, caplog):
    runner, forward = make_forward(device)
    assert torch.equal(forward(logits), torch.tensor(logits))
    assert torch.equal(forward([[1.0001, 5, 0]]), torch.tensor([[1.0001, 5, 0]]))
    assert not runner.uses_fp16 and "fp16 is off" in caplog.text


@pytest.fixture
def low_threshold(monkeypatch):
    monkeypatch.setattr(predictor, "GPU_MIN_OPTIMIZED_TILES", 1)
    monkeypatch.setattr(predictor, "MAX_GPU_BATCH_CHUNKS", 2)


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("", 2 * mixed_precision.PROBABILITY_TOLERANCE), ("fp32", 1e-4)])
def test_gpu_predictions_agree_with_the_cpu(precision, tolerance, low_threshold, monkeypatch, caplog):
    monkeypatch.setenv("HISTOTUNE_PRECISION", precision)
    networks = [make_random_network(head="pooled"), make_random_network(model="test_vit")]
    ensemble, tiles = Ensemble(networks, [0.5, 0.5], 8).eval(), make_smooth_tiles(500)
    expected = compute_eager_probabilities(ensemble, tiles)
    actual = predict_with_timing(ensemble, tiles, GPU)[0]
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    np.testing.assert_array_equal(actual.argmax(1), expected.argmax(1))
    np.testing.assert_allclose(predict_with_timing(ensemble, tiles[:200:-1], GPU)[0], actual[:200:-1], atol=tolerance)
    assert not caplog.records


@needs_gpu
def test_gpu_robustness_agrees_with_the_cpu(low_threshold):
    network, tiles = make_random_network(), make_smooth_tiles(100)
    labels = compute_eager_probabilities(network, tiles).argmax(1)
    expected, _ = measure_robustness(network, tiles, labels, 0, torch.device("cpu"))
    actual, _ = measure_robustness(network, tiles, labels, 0, GPU)
    assert all(actual[kind] == pytest.approx(levels, abs=0.011) for kind, levels in expected.items())


@needs_gpu
def test_out_of_memory_falls_back_to_small_batches(low_threshold, caplog):
    def limit_batch_size(module, inputs):
        if len(inputs[0]) > predictor.MAX_CHUNK_SIZE:
            torch.empty(2**50, dtype=torch.uint8, device=GPU)

    network, tiles = make_random_network(), make_smooth_tiles(300)
    expected = compute_eager_probabilities(network, tiles)
    network.register_forward_pre_hook(limit_batch_size)
    np.testing.assert_allclose(predict_with_timing(network, tiles, GPU)[0], expected, atol=1e-4)
    assert "Large batches are off" in caplog.text
