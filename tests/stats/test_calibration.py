import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

from histotune.stats import calibration


def make_synthetic_logits(seed, tile_count=4000, class_count=4):
    """Return two independent logit arrays, and labels drawn from the softmax of their sum."""
    rng = np.random.default_rng(seed)
    first, second = rng.normal(0, 2, (2, tile_count, class_count))
    return first, second, (first + second + rng.gumbel(size=first.shape)).argmax(1)


@given(st.integers(0, 99), st.floats(0.1, 10))
def test_known_temperature_is_recovered(seed, temperature):
    first, second, labels = make_synthetic_logits(seed)
    factor, _ = calibration.fit_inverse_temperature((first + second) * temperature, labels)
    assert factor * temperature == pytest.approx(1, abs=0.1)


def test_confidence_of_perfect_model_is_bounded_by_tile_count():
    labels = np.arange(18) % 3
    logits = np.eye(3)[labels]
    factor, _ = calibration.fit_inverse_temperature(logits, labels)
    assert softmax(factor * logits, 1).max(1) == pytest.approx(19 / 20, abs=1e-4)


def test_ensemble_includes_only_models_that_reduce_loss():
    first, second, labels = make_synthetic_logits(0)
    noise = np.random.default_rng(1).normal(size=first.shape)
    weights = calibration.fit_ensemble_weights([noise, 5 * first, second / 2], labels)
    assert weights == pytest.approx({1: 1 / 5, 2: 2}, rel=0.1)
    assert calibration.fit_ensemble_weights([first, 3 * first], labels).keys() in ({0}, {1})


def test_measures_match_scikit_learn_and_scipy(monkeypatch):
    first, _, labels = make_synthetic_logits(2, tile_count=500)
    probabilities = softmax(first, 1)
    assert calibration.compute_log_loss(first, labels) == pytest.approx(log_loss(labels, probabilities))
    monkeypatch.setattr(calibration, "CONFIDENCE_BIN_EDGES", np.linspace(0, 1, 6))
    bins = calibration.compute_reliability_bins(probabilities, labels)
    accuracy, confidence = calibration_curve(
        probabilities.argmax(1) == labels, probabilities.max(1), n_bins=5, strategy="uniform"
    )
    np.testing.assert_allclose([bins.accuracy, bins.confidence], [accuracy, confidence])
    assert bins.calibration_error == pytest.approx(np.abs(accuracy - confidence) @ bins.tile_counts / 500)
    exact = [binomtest(round(a * n), n).proportion_ci() for a, n in zip(bins.accuracy, bins.tile_counts, strict=True)]
    np.testing.assert_allclose(np.transpose(bins.accuracy_intervals), exact, atol=1e-6)
