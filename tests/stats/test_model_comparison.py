import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import matthews_corrcoef, recall_score

from histotune.core.errors import InputError
from histotune.core.predictions import Predictions
from histotune.stats.model_comparison import ModelPair, compare_family, compare_models, score_model

NAMES = ("new", "old")


def make_predictions(errors=(), tile_count=240, group_count=0):
    """Misclassify the tile indices in `errors`. Tiles are assigned to groups round-robin."""
    labels = np.arange(tile_count) * 3 // tile_count
    predicted = np.where(np.isin(np.arange(tile_count), list(errors)), (labels + 1) % 3, labels)
    group_names = tuple(f"g{tile % group_count}" for tile in range(tile_count)) if group_count else None
    return Predictions(
        ("ADI", "STR", "TUM"), tuple(f"d/{tile}" for tile in range(tile_count)), group_names, labels, predicted
    )


def compare_pair(*pair, metric="accuracy"):
    return compare_models(ModelPair(*pair), metric)


def test_scores_and_intervals_match_scipy_and_scikit_learn():
    result = score_model(model := make_predictions(range(0, 240, 7)))
    assert result.mcc == pytest.approx(matthews_corrcoef(model.labels, model.predicted))
    assert result.g_mean == pytest.approx(stats.gmean(recall_score(model.labels, model.predicted, average=None)))

    def compute_mcc(labels, predicted):
        true, predictions = (np.eye(3)[column] - np.eye(3)[column].mean(0) for column in (labels, predicted))
        return (true * predictions).sum() / np.sqrt((true**2).sum() * (predictions**2).sum())

    reference = stats.bootstrap(
        (model.labels, model.predicted), compute_mcc, paired=True, method="percentile", n_resamples=999, rng=0
    )
    assert result.mcc_ci == pytest.approx(tuple(reference.confidence_interval), abs=0.012)


def test_clustered_errors_widen_interval():
    errors = range(0, 240, 6)
    grouped, ungrouped = score_model(make_predictions(errors, group_count=6)), score_model(make_predictions(errors))
    assert np.ptp(grouped.mcc_ci) > 3 * np.ptp(ungrouped.mcc_ci)
    assert [(group.tiles, group.accuracy) for group in grouped.groups] == [(40, 0)] + [(40, 1)] * 5


def test_homogeneous_groups_do_not_narrow_interval():
    grouped, plain = score_model(make_predictions(range(30), group_count=3)), score_model(make_predictions(range(30)))
    assert grouped.mcc_ci == plain.mcc_ci


def test_perfect_model_has_non_degenerate_accuracy_interval():
    assert score_model(make_predictions()).accuracy_ci == pytest.approx((0.025 ** (1 / 240), 1))


def test_tile_verdict_states_better_model_effect_size_and_assumptions():
    result = compare_pair(make_predictions(range(12)), make_predictions(), ("old", "new"))
    assert (result.mcnemar.only_a, result.mcnemar.only_b, result.decision.p) == (0, 12, pytest.approx(2 / 2**12))
    assert result.verdict.different
    assert result.verdict.text.startswith(
        "Of these two trained models, new is more accurate than old on tiles of the same slides, by 5.00 percentage "
        "points (95% interval +"
    )
    assert "240 tiles as independent" in result.verdict.text
    assert result.verdict.headline == "A difference is shown between trained models, on tiles of the same slides"
    assert (result.verdict.subject, result.verdict.population) == ("trained models", "tiles of the same slides")


def test_errors_in_one_patient_are_not_significant():
    result = compare_pair(make_predictions(group_count=8), make_predictions(range(0, 240, 8), group_count=8), NAMES)
    assert result.mcnemar.p < 1e-6
    assert (result.verdict.different, result.sign_flip.p) == (False, 1)
    assert "95% interval" in result.verdict.text


@pytest.mark.parametrize("group_count", [1, 5, 6])
def test_significance_requires_six_groups(group_count):
    result = compare_pair(
        make_predictions(group_count=group_count), make_predictions(range(60), group_count=group_count), NAMES
    )
    assert result.decision.p == 2 / 2**group_count
    assert result.verdict.different == (group_count == 6)
    assert ("cannot be tested" in result.verdict.text and "--folds" in result.verdict.text) == (group_count < 6)
    assert result.verdict.testable == (result.difference.mcc_ci is not None) == (group_count == 6)
    assert (result.a.accuracy_ci is None) == (result.b.mcc_ci is None) == (group_count == 1)


@pytest.mark.parametrize("group_count", [0, 8])
def test_identical_models_have_non_degenerate_interval(group_count):
    result = compare_pair(
        make_predictions([1], group_count=group_count), make_predictions([1], group_count=group_count), NAMES
    )
    assert result.decision.ci == pytest.approx((0.025 ** (1 / 240) - 1, 1 - 0.025 ** (1 / 240)), rel=0.01)
    assert result.difference.mcc_ci == (0, 0)


def test_result_is_invariant_to_row_order_class_order_and_path_separator():
    a, b = make_predictions(range(0, 240, 9), group_count=20), make_predictions(range(0, 240, 7), group_count=20)
    paths = tuple(path.replace("/", "\\") for path in b.paths[::-1])
    other = Predictions(("tum", "str", "adi"), paths, None, 2 - b.labels[::-1], 2 - b.predicted[::-1])
    assert compare_pair(a, other, NAMES) == compare_pair(a, b, NAMES)
    assert compare_pair(b, a, NAMES).decision.p == compare_pair(a, b, NAMES).decision.p
    assert compare_pair(a, b, NAMES).a == score_model(a, "new")


def test_class_absent_from_labels_has_no_recall():
    a = replace(
        make_predictions(), classes=("ADI", "STR", "TUM", "MUC"), predicted=np.r_[3, make_predictions().predicted[1:]]
    )
    assert compare_pair(a, make_predictions(), NAMES).a.recalls == {"ADI": 79 / 80, "STR": 1, "TUM": 1}


def test_difference_on_one_seed_is_not_significant():
    outlier_pair = (make_predictions(), make_predictions(range(40)))
    assert compare_pair(*outlier_pair, NAMES).verdict.different
    result = compare_pair(
        *outlier_pair,
        NAMES,
        [(make_predictions([50]), make_predictions([51, 52])), (make_predictions([60, 61]), make_predictions([62]))],
    )
    assert not result.verdict.different
    assert result.seeds.p == pytest.approx(stats.ttest_1samp([40, 1, -1], 0).pvalue)


def test_difference_on_every_seed_is_significant():
    first, *others = [(make_predictions(), make_predictions(range(errors))) for errors in (40, 42, 38)]
    result = compare_pair(*first, NAMES, others)
    assert result.verdict.different
    assert result.decision.p > result.seeds.p
    assert "compares the recipes" in result.verdict.text
    assert result.verdict.subject == "recipes"


def test_seeds_do_not_increase_tile_count():
    pair = (make_predictions(), make_predictions(range(4)))
    assert not compare_pair(*pair, NAMES, [pair] * 9).verdict.different


def test_family_uses_holm_adjusted_p_values():
    pairs = [ModelPair(make_predictions(), make_predictions(range(errors)), NAMES) for errors in (6, 12, 0)]
    assert compare_pair(*pairs[0]).verdict.different
    result = compare_family(pairs, "accuracy")
    assert [comparison.decision.p_holm for comparison in result] == pytest.approx([2 * 2 / 2**6, 3 * 2 / 2**12, 1])
    assert [comparison.verdict.different for comparison in result] == [False, True, False]
    assert result[0].decision.ci[0] < 0 < result[1].decision.ci[0]
    assert "97.5% interval" in result[0].verdict.text
    assert compare_family([], "accuracy") == []


@given(st.integers(1, 60), st.sampled_from([0, 1, 3, 7, 18]), st.integers(1, 3), st.floats(0, 1), st.integers(0, 99))
def test_result_is_strict_json_and_interval_agrees_with_verdict(tile_count, group_count, seed_count, rate, seed):
    rng = np.random.default_rng(seed)
    first, *others = [
        tuple(
            make_predictions(np.flatnonzero(rng.random(tile_count) < error_rate), tile_count, group_count)
            for error_rate in (0.1, rate)
        )
        for _ in range(seed_count)
    ]
    result = compare_pair(*first, NAMES, others)
    json.dumps(asdict(result), allow_nan=False)
    low, high = result.decision.ci or (-1, 1)
    assert (low > 0 or high < 0) == result.verdict.different
    assert low - 1e-9 <= result.decision.difference <= high + 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"paths": ("d/0", "d/1", "e/2")}, "same tiles.*'d/2' is only in new"),
        ({"paths": ("d/0", "d/1", "d/1")}, "old lists 'd/1' twice"),
        ({"labels": np.array([0, 1, 1])}, "'d/2' is 'TUM' in new and 'STR' in old"),
        ({"labels": np.array([0, 1, -1])}, "'d/2' has none in old"),
        ({"groups": ("x", "y", "")}, "every tile has a group or none"),
        ({"groups": ("x", "y", "y")}, "must group the tiles alike"),
    ],
)
def test_mismatched_files_raise_input_error(change, message):
    a = make_predictions(tile_count=3, group_count=3)
    with pytest.raises(InputError, match=message):
        compare_pair(a, replace(a, **change), NAMES)


def test_model_without_errors_gets_the_exact_limit_of_its_rarest_class():
    labels = np.repeat([0, 1], [200, 20])
    scores = score_model(Predictions(("a", "b"), tuple(map(str, range(220))), None, labels, labels))
    recall = stats.binomtest(20, 20).proportion_ci().low
    assert scores.balanced_accuracy_ci == pytest.approx(((1 + recall) / 2, 1))
    assert scores.g_mean_ci == pytest.approx((recall**0.5, 1))
    assert scores.mcc_ci == pytest.approx(((recall * 200 / (200 + 20 * (1 - recall))) ** 0.5, 1))
