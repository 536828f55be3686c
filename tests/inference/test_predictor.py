import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from histotune.core.errors import InputError
from histotune.inference import onnx_session, predictor
from histotune.inference.ensemble import Ensemble
from histotune.inference.evaluate import predict_with_timing
from histotune.inference.saved_model import Classifier
from support.networks import compute_eager_probabilities, make_random_network, make_smooth_tiles

CPU = torch.device("cpu")
TILES = make_smooth_tiles(70)


@pytest.fixture(autouse=True)
def three_threads_and_low_threshold(monkeypatch):
    monkeypatch.setattr(predictor, "REFERENCE_PIXELS", 3 * 32**2)  # Batches of 3 tiles, in chunks of 12.
    monkeypatch.setattr(predictor, "CPU_MIN_OPTIMIZED_TILES", 10)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def onnx_tile_counts(monkeypatch):
    """Return a list that gets the size of each input to ONNX Runtime."""
    counts, call = [], onnx_session.OnnxNetwork.__call__
    monkeypatch.setattr(
        onnx_session.OnnxNetwork, "__call__", lambda self, pixels: counts.append(len(pixels)) or call(self, pixels)
    )
    return counts


def make_classifier():
    network = make_random_network()
    return Classifier(network, network.recipe, "abc", None).eval()


@pytest.mark.parametrize(
    "changes",
    [{}, {"head": "pooled"}, {"loss": "affinity"}, {"model": "test_vit"}, {"model": "test_convnext", "head": "pooled"}],
    ids=str,
)
def test_onnx_runtime_agrees_with_torch(changes, onnx_tile_counts, caplog):
    network = make_random_network(**changes)
    expected = compute_eager_probabilities(network, TILES)
    np.testing.assert_allclose(predict_with_timing(network, TILES, CPU)[0], expected, atol=1e-4)
    assert sum(onnx_tile_counts[1:]) == len(TILES) and not caplog.records
    assert expected.std(0).max() > 0.01


def test_ensemble_runs_each_member_and_view_in_onnx_runtime(onnx_tile_counts):
    ensemble = Ensemble([make_random_network(), make_random_network(model="test_vit")], [0.7, 0.2], 8).eval()
    expected = compute_eager_probabilities(ensemble, TILES[:7])
    np.testing.assert_allclose(predict_with_timing(ensemble, TILES[:7], CPU)[0], expected, atol=1e-4)
    assert sum(onnx_tile_counts[2:]) == 2 * 8 * 7


def test_prediction_is_independent_of_other_tiles(onnx_tile_counts):
    model = make_classifier()
    few = model.predict(TILES[:29])
    assert not onnx_tile_counts
    expected = model.predict(TILES)
    np.testing.assert_allclose(few, expected[:29], atol=1e-5)
    np.testing.assert_allclose(model.predict(TILES[:3:-1]), expected[:3:-1], atol=1e-6)


@pytest.mark.parametrize("fault", ["data-dependent code", "unsupported operator", "missing package"])
def test_failed_conversion_falls_back_to_torch(fault, monkeypatch, caplog, capfd):
    network = make_random_network()
    if fault == "missing package":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    elif fault == "unsupported operator":
        network.head.register_forward_hook(lambda module, inputs, logits: logits.sigmoid().erfinv())
    else:  # A trace records the values of a list as constants.
        network.head.register_forward_hook(lambda module, inputs, logits: logits + torch.tensor(logits.tolist()))
    expected = compute_eager_probabilities(network, TILES)
    np.testing.assert_allclose(predict_with_timing(network, TILES, CPU)[0], expected, atol=1e-4)
    assert "ONNX Runtime is off" in caplog.text and capfd.readouterr().out == ""


def test_chunks_load_in_parallel_with_bounded_lookahead():
    runner, barrier, counter = (
        predictor.Predictor(make_random_network(), 32, 100),
        threading.Barrier(3),
        itertools.count(),
    )

    def load_chunk(index):
        if index < 3:
            barrier.wait(60)
        assert torch.get_num_threads() == 1
        return TILES[index : index + 1]

    results = runner.iterate_logits(load_chunk, counter)
    assert [index for index, _ in itertools.islice(results, 10)] == list(range(10))
    results.close()
    assert next(counter) <= 10 + 2 * 3
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_unreadable_file_raises_from_a_worker_thread(tmp_path):
    Image.fromarray(TILES[0]).save(tmp_path / "tile.png")
    with pytest.raises(InputError, match=r"missing\.png: no such file"):
        make_classifier().predict([tmp_path / "tile.png"] * 40 + [tmp_path / "missing.png"])


def test_iterator_may_reuse_its_array():
    def iterate_tiles():
        buffer = np.empty_like(TILES[0])
        for buffer[:] in TILES:
            yield buffer

    model = make_classifier()
    np.testing.assert_allclose(model.predict(iterate_tiles()), compute_eager_probabilities(model, TILES), atol=1e-4)


def test_predict_uses_current_weights_in_eval_mode():
    model = make_classifier()
    before = model.predict(TILES)
    model.network.head.classes.bias.data[0] += 1
    expected = compute_eager_probabilities(model, TILES)
    np.testing.assert_allclose(model.train().predict(TILES), expected, atol=1e-4)
    assert model.training and np.abs(expected - before).max() > 0.1


@pytest.mark.parametrize(("free_gigabytes", "batch_size"), [(0.5, 16), (7, 32), (14, 64), (78, 128), (139, 128)])
def test_gpu_batch_size_follows_free_memory(free_gigabytes, batch_size):
    assert 16 * predictor.count_gpu_batch_chunks(16 * 224**2, int(free_gigabytes * 1e9)) == batch_size
