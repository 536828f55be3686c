"""Compares models (columns) over datasets (rows). Higher scores are better."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from histotune.core.errors import InputError
from histotune.core.metrics import Array
from histotune.stats import ranks, variance, verdicts
from histotune.stats.paired_tests import quantize_scores, run_paired_t_test, run_wilcoxon_test
from histotune.stats.results import ALPHA, Decision, ModelSummary, TableComparison
from histotune.stats.sign_flip import SignFlipTest

MIN_DATASETS = 3
MAX_DATASETS = 200
MAX_MODELS = 50


def compare_table(models: Sequence[str], datasets: Sequence[str], values: ArrayLike) -> TableComparison:
    """Test whether the models differ. `values` has shape (datasets, models)."""
    table = _validate_table(models, datasets, values)
    scores, step = quantize_scores(table)
    model_ranks = ranks.rank_models(scores)
    limit_index, level = _choose_median_limits(len(datasets))
    summaries = tuple(
        ModelSummary(
            name=name,
            mean_rank=float(model_ranks[:, column].mean()),
            mean=float(ordered.mean()),
            median=float(np.median(ordered)),
            median_ci=(float(ordered[limit_index]), float(ordered[-1 - limit_index])),
            shapiro=variance.run_shapiro_test(scores[:, column]),
        )
        for column, (name, ordered) in enumerate(zip(models, np.sort(table, axis=0).T, strict=True))
    )
    make_result = partial(TableComparison, datasets=tuple(datasets), models=summaries, median_level=level)
    if len(datasets) < MIN_DATASETS:
        return make_result(verdict=verdicts.describe_short_table(summaries, len(datasets)))
    if len(models) == 2:
        differences = scores[:, 0] - scores[:, 1]
        decision = decide_two_models(differences, step)
        return make_result(
            wilcoxon=run_wilcoxon_test(differences),
            paired_t=run_paired_t_test(differences),
            decision=decision,
            verdict=verdicts.describe_two_columns((models[0], models[1]), decision),
        )
    friedman = ranks.run_friedman_test(model_ranks)
    pairs, tukey = ranks.run_post_hoc_tests(models, scores, friedman), variance.run_tukey_tests(models, scores, step)
    verdict = verdicts.describe_table(summaries, len(datasets), friedman, pairs, tukey)
    return make_result(friedman=friedman, pairs=pairs, anova=variance.run_anova(scores), tukey=tukey, verdict=verdict)


def decide_two_models(differences: Array, step: float) -> Decision:
    """Run the sign-flip test, which is the row permutation test for two columns. `differences` are in `step` units."""
    # Sorted, so that the sampled flips do not depend on the row order.
    test = SignFlipTest(differences[np.lexsort([differences, np.abs(differences)])], np.ones(len(differences)))
    interval = test.compute_interval(ALPHA)
    return Decision(
        metric="score",
        test="sign_flip",
        unit="rows",
        units=len(differences),
        difference=float(differences.mean()) * step,
        ci=interval and (interval[0] * step, interval[1] * step),
        level=1 - ALPHA,
        p=test.p,
        p_holm=test.p,
    )


def _choose_median_limits(dataset_count: int) -> tuple[int, float]:
    """Return the order statistic that bounds a distribution-free interval for the median, and its coverage."""
    levels = 1 - 2 * stats.binom.cdf(np.arange(dataset_count), dataset_count, 0.5)
    index = max(0, int(np.count_nonzero(levels >= 1 - ALPHA)) - 1)
    return index, float(levels[index])


def _validate_table(models: Sequence[str], datasets: Sequence[str], values: ArrayLike) -> Array:
    if not (2 <= len(models) <= MAX_MODELS and 1 <= len(datasets) <= MAX_DATASETS):
        raise InputError(
            f"A table must have 2 to {MAX_MODELS} models and 1 to {MAX_DATASETS} datasets, not {len(models):,} and "
            f"{len(datasets):,}. Give it a column of dataset names, then a column of scores for each model."
        )
    for kind, names in (("Model", models), ("Dataset", datasets)):
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{kind} names must be unique, but {name!r} occurs {count} times. Remove or rename it.")
    table = np.array(values, dtype=np.float64)
    if table.shape != (len(datasets), len(models)):
        raise ValueError(f"values must have the shape {len(datasets), len(models)}, not {table.shape}")
    for row, column in np.argwhere(~np.isfinite(table))[:1].tolist():
        raise InputError(
            f"Every model needs a score on every dataset, but {models[column]!r} has none on {datasets[row]!r}. "
            "Add it, or remove that model or dataset."
        )
    return table
