import numpy as np
import pytest
from scipy import stats

from histotune.stats.importances import estimate_importances


def compute_ishigami(x):
    """The Ishigami function on the unit cube. The third input acts only by interaction, and the fourth not at all."""
    a, b, c = (2 * x[:3] - 1) * np.pi
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def test_importances_match_the_total_sobol_indices_of_the_rank():
    rng = np.random.default_rng(0)
    distribution = stats.ecdf(compute_ishigami(rng.random((4, 20_000)))).cdf
    indices = stats.sobol_indices(
        func=lambda x: distribution.evaluate(compute_ishigami(x)), n=2**13, dists=[stats.uniform()] * 4, rng=rng
    ).total_order
    points = rng.random((1000, 4))
    r2, fractions = estimate_importances(points, compute_ishigami(points.T))
    assert r2 > 0.8
    np.testing.assert_allclose(fractions.mean(0), indices / indices.sum(), atol=0.07)
    assert fractions.mean(0)[2] > 0.04 > abs(fractions.mean(0)[3])


def test_estimate_is_repeatable_and_ignores_a_monotonic_transformation():
    points = np.random.default_rng(0).random((30, 3))
    scores = 4 * points[:, 1] + points[:, 0]
    first, second = (estimate_importances(points, values).fractions for values in (scores, np.exp(20 * scores)))
    np.testing.assert_array_equal(first, second)
    assert first.mean(0)[1] > 0.8


@pytest.mark.parametrize("trial_count", [20, 100])
def test_noise_and_constant_scores_give_no_importances(trial_count):
    rng = np.random.default_rng(0)
    for scores in (np.zeros(trial_count), *rng.random((4, trial_count))):
        assert estimate_importances(rng.random((trial_count, 3)), scores).fractions is None
