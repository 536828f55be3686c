"""A short run of the simulations in tests/benchmarks/verdict_rates.py."""

import gc

import numpy as np
import pytest

from benchmarks.verdict_rates import (
    DESIGNS,
    estimate_pair_claim_rate,
    estimate_table_claim_rates,
    find_equivalent_sensitivity,
    simulate_pair,
)
from histotune.core.predictions import Predictions
from histotune.stats.contributions import DECOMPOSITIONS
from histotune.stats.metric_test import PairedMetricTest, decide_family
from histotune.stats.model_comparison import ModelPair, compare_models
from histotune.stats.paired_tests import adjust_holm

RUN_COUNT = 300
MAX_FALSE_POSITIVE_RATE = 0.05 + 2.5 * (0.05 * 0.95 / RUN_COUNT) ** 0.5
VALID_DESIGNS = [name for name, design in DESIGNS.items() if design.groups_known]


@pytest.fixture(autouse=True)
def frozen_heap():
    """Exclude existing objects from the garbage collection that statsmodels runs in each correction."""
    adjust_holm([0.5, 0.5])  # Imports statsmodels.
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("Independent tiles", "accuracy"),
        ("6 groups", "mcc"),
        ("20 one-class groups, 4 positive, other operating point", "balanced_accuracy"),
        ("2% prevalence, specificity 99.9% against 88%", "balanced_accuracy"),
    ],
)
def test_pair_false_positive_rate(name, metric):
    assert estimate_pair_claim_rate(RUN_COUNT, DESIGNS[name], metric) <= MAX_FALSE_POSITIVE_RATE


@pytest.mark.slow
@pytest.mark.parametrize("metric", DECOMPOSITIONS)
def test_pair_false_positive_rate_in_every_design(metric):
    designs = {name: DESIGNS[name] for name in VALID_DESIGNS if find_equivalent_sensitivity(DESIGNS[name], metric)}
    rates = {name: estimate_pair_claim_rate(RUN_COUNT, design, metric) for name, design in designs.items()}
    assert max(rates.values()) <= MAX_FALSE_POSITIVE_RATE, rates


def test_ignoring_groups_inflates_false_positive_rate():
    assert estimate_pair_claim_rate(50, DESIGNS["6 groups that the files omit"], "accuracy") > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 8), (10, 8), (10, 2)], ids=str)
def test_table_false_positive_rate(shape):
    assert estimate_table_claim_rates(RUN_COUNT, shape[0], (0,) * shape[1])[0] <= MAX_FALSE_POSITIVE_RATE


@pytest.mark.slow
def test_equal_pair_beside_clear_leaders_is_rarely_named():
    _, equal_pair_rate, unequal_pair_rate = estimate_table_claim_rates(1000, 10, (18, 12, 6, 0, 0))
    assert equal_pair_rate <= 0.05 + 2.5 * (0.05 * 0.95 / 1000) ** 0.5 and unequal_pair_rate == 1


@pytest.mark.parametrize("metric", DECOMPOSITIONS)
def test_true_differences_are_detected(metric):
    assert estimate_pair_claim_rate(20, DESIGNS["Independent tiles"], metric, gain=0.05) > 0.9
    assert estimate_pair_claim_rate(20, DESIGNS["20 groups"], metric, gain=0.05) > 0.7


@pytest.mark.parametrize("name", ["2% prevalence", "20 groups, 3 seeds"])
@pytest.mark.parametrize("metric", ["mcc", "auroc"])
def test_simulation_decision_matches_compare_models(name, metric):
    tiles = simulate_pair(np.random.default_rng(0), DESIGNS[name], metric, 0.02)
    paths = tuple(f"{index:04}" for index in range(len(tiles.labels)))
    groups = tuple(tiles.groups[index] for index in tiles.group_indices) if tiles.groups else None
    a, b, *others = (
        Predictions(tiles.classes, paths, groups, tiles.labels, *outputs)
        for outputs in zip(tiles.predicted, tiles.probabilities, strict=True)
    )
    pair = ModelPair(a, b, ("a", "b"), list(zip(others[::2], others[1::2], strict=True)))
    assert [compare_models(pair, metric).decision] == decide_family([PairedMetricTest(tiles, metric)])
