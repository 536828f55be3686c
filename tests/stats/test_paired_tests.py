"""Checks the paired tests against scipy, statsmodels and exhaustive enumeration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar

from histotune.stats.mcnemar import McNemarTest, compute_clopper_pearson_interval
from histotune.stats.paired_tests import adjust_holm, compute_holm_alphas, run_paired_t_test, run_wilcoxon_test
from histotune.stats.sign_flip import SignFlipTest

differences = st.lists(st.integers(-5, 5), min_size=2, max_size=8).map(np.array)
alphas = st.sampled_from([0.05, 0.05 / 3, 0.01])


def compute_reference_p_value(values):
    return stats.permutation_test((values,), np.sum, permutation_type="samples", n_resamples=np.inf).pvalue


@given(differences.filter(lambda values: np.count_nonzero(values) > 1).map(lambda values: values[:6]).filter(np.ptp))
def test_wilcoxon_and_t_match_scipy(values):
    exact = stats.wilcoxon(values, method=stats.PermutationMethod())
    assert tuple(vars(run_wilcoxon_test(values)).values()) == pytest.approx((exact.statistic, exact.pvalue))
    assert tuple(vars(run_paired_t_test(values)).values()) == pytest.approx(tuple(stats.ttest_1samp(values, 0)))


def test_wilcoxon_is_exact_on_many_rows():
    values = np.random.default_rng(0).normal(0.3, 1, 45)
    assert run_wilcoxon_test(values).p == pytest.approx(stats.wilcoxon(values, method="exact").pvalue)


def test_constant_differences():
    assert (run_wilcoxon_test(np.zeros(4)).p, run_paired_t_test(np.zeros(4)).p) == (1, 1)
    assert run_paired_t_test(np.ones(4)).p is None


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 500), alphas)
def test_mcnemar_matches_statsmodels_and_its_interval(only_a, only_b, concordant_count, alpha):
    test = McNemarTest(only_a, only_b, only_a + only_b + concordant_count)
    assert test.p == pytest.approx(mcnemar([[concordant_count, only_a], [only_b, 0]], exact=True).pvalue)
    low, high = test.compute_interval(alpha)
    assert -1 <= low <= (only_a - only_b) / test.tile_count <= high <= 1
    assert (low > 0 or high < 0) == (test.p < alpha)


def test_mcnemar_interval_has_nominal_coverage():
    tile_count = 12
    tables = [(a, b, tile_count - a - b) for a in range(tile_count + 1) for b in range(tile_count + 1 - a)]
    low, high = np.array([McNemarTest(a, b, tile_count).compute_interval(0.05) for a, b, _ in tables]).T
    for a in np.arange(0.01, 0.98, 0.08):
        for b in np.arange(0.01, 0.99 - a, 0.08):
            probabilities = stats.multinomial.pmf(tables, tile_count, [a, b, 1 - a - b])
            assert probabilities[(low <= a - b) & (a - b <= high)].sum() >= 0.95


def test_mcnemar_interval_converges_to_wald_interval():
    margin = 1.96 * np.sqrt(1500 - 100**2 / 15_000) / 15_000
    assert McNemarTest(800, 700, 15_000).compute_interval(0.05) == pytest.approx(
        (1 / 150 - margin, 1 / 150 + margin), abs=1e-4
    )


@pytest.mark.parametrize("success_count", [0, 7, 20])
def test_clopper_pearson_matches_scipy(success_count):
    assert compute_clopper_pearson_interval(success_count, 20, 0.05) == pytest.approx(
        tuple(stats.binomtest(success_count, 20).proportion_ci())
    )


@given(differences)
def test_sign_flip_matches_scipy(values):
    assert SignFlipTest(values, np.arange(len(values)) + 5).p == pytest.approx(compute_reference_p_value(values))


def test_sign_flip_interval_inverts_the_test():
    totals, sizes = np.array([3, -1, 8, 2, 0, 5, 11, 4]), np.array([20, 35, 50, 10, 15, 40, 90, 25])
    low, high = SignFlipTest(totals, sizes).compute_interval(0.05)
    p_values = [
        compute_reference_p_value(totals - shift * sizes)
        for shift in (low - 1e-6, low + 1e-6, high - 1e-6, high + 1e-6)
    ]
    assert [p < 0.05 for p in p_values] == [True, False, False, True]


def test_sampled_flips_approximate_exact_p_value():
    signs = np.repeat([1, -1], [26, 14])
    assert SignFlipTest(signs, np.ones(40)).p == pytest.approx(stats.binomtest(26, 40).pvalue, abs=0.008)


def test_holm_alphas_agree_with_adjusted_p_values():
    p_values = [0.03, 0.001, 0.02, 0.012, 0.04]
    assert adjust_holm(p_values) == pytest.approx([0.06, 0.005, 0.06, 0.048, 0.06])
    assert compute_holm_alphas(p_values) == pytest.approx([0.05 / 3, 0.05 / 5, 0.05 / 3, 0.05 / 4, 0.05 / 3])
