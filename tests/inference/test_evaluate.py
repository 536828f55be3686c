import numpy as np
import pytest
import torch

from histotune.data.transforms.augment import to_float_tensor
from histotune.data.transforms.perturbations import PERTURBATIONS, apply_perturbation
from histotune.inference import evaluate
from support.networks import compute_eager_probabilities, make_random_network, make_smooth_tiles

CPU = torch.device("cpu")
TILES, LABELS = make_smooth_tiles(80), np.arange(80) % 3


@pytest.fixture(scope="module")
def network():
    return make_random_network()


def test_robustness_sample_size_follows_deadline(network):
    assert evaluate.measure_robustness(network, TILES, LABELS, 0, CPU, deadline=0)[1] == evaluate.MIN_PERTURBED_TILES
    accuracies, sample_size = evaluate.measure_robustness(network, TILES, LABELS, 0, CPU, np.inf)
    predicted = compute_eager_probabilities(network, TILES).argmax(1)
    assert (sample_size, accuracies["noise"][0]) == (80, (predicted == LABELS).mean())


@pytest.mark.parametrize(("limit", "expected_size"), [(80, None), (70, 70)])
def test_large_test_set_is_sampled_and_scored_unperturbed_on_the_same_tiles(network, limit, expected_size, monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_PERTURBED_TILES", limit)
    accuracies, sample_size = evaluate.measure_robustness(network, TILES, LABELS, 5, CPU)
    rows = evaluate.draw_stratified_order(LABELS, 5)[:limit] if expected_size else np.arange(80)
    pixels = to_float_tensor(torch.from_numpy(TILES[rows]))

    def compute_accuracy(inputs):
        return (network(inputs).argmax(1).numpy() == LABELS[rows]).mean()

    expected = {
        kind: {level: compute_accuracy(apply_perturbation(pixels, kind, level, 5, 0)) for level in levels}
        for kind, (_, levels) in PERTURBATIONS.items()
    }
    if expected_size:
        expected["noise"][0] = compute_accuracy(pixels)
    assert (accuracies, sample_size) == (expected, expected_size)


def test_every_prefix_of_the_sample_is_stratified_and_seeded():
    labels = np.repeat([0, 1, 3], [9000, 900, 100])
    order = evaluate.draw_stratified_order(labels, 0)
    assert sorted(order) == list(range(10_000))
    for size in (64, 777, 2000):
        assert np.bincount(labels[order[:size]]) == pytest.approx(size * np.array([0.9, 0.09, 0, 0.01]), abs=1)
    assert np.array_equal(order, evaluate.draw_stratified_order(labels, 0))
    assert len(set(order[:2000]) & set(evaluate.draw_stratified_order(labels, 1)[:2000])) == pytest.approx(400, abs=80)
