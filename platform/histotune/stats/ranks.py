"""Friedman's test and its post hoc tests, on a table with one row per dataset and one column per model."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, permutations

import numpy as np
from scipy import stats

from histotune.core.metrics import Array
from histotune.stats.paired_tests import adjust_holm, compute_pair_p_value, compute_t_p_value
from histotune.stats.results import ALPHA, Friedman, RankPair

MAX_PERMUTATIONS = 100_000
_MAX_BATCH_CELLS = 2**20


def rank_models(scores: Array) -> Array:
    """Rank the models within each dataset, from 1 for the highest score. Ties get their mean rank."""
    return np.asarray(stats.rankdata(-scores, axis=1))


def run_friedman_test(ranks: Array) -> Friedman:
    """Run Friedman's test, by the chi-squared approximation and by permutation."""
    model_count = ranks.shape[1]
    centred = ranks - (model_count + 1) / 2
    # Ranks are multiples of 0.5, so these sums are exact and equal tables compare as equal.
    observed = float((centred.sum(axis=0) ** 2).sum())
    statistic, p = stats.friedmanchisquare(*ranks.T) if observed else (0, 1)
    null, is_exact = _compute_null_distribution(tuple(sorted(tuple(sorted(row)) for row in centred.tolist())))
    # A Monte Carlo p-value must count the observed table, or it is biased downward.
    observed_count = 0 if is_exact else 1
    return Friedman(
        statistic=float(statistic),
        df=model_count - 1,
        p=float(p),
        p_permutation=(int(np.count_nonzero(null >= observed)) + observed_count) / (len(null) + observed_count),
        exact=is_exact,
    )


@lru_cache(maxsize=8)
def _compute_null_distribution(rows: tuple[tuple[float, ...], ...]) -> tuple[Array, bool]:
    """Return the sums of squared rank sums under permutation of each row, and whether they are exhaustive.

    The distribution depends only on the table's shape and ties. By symmetry, the first row need not be permuted.
    """
    first_row, model_count = np.array(rows[0]), len(rows[0])
    if math.factorial(model_count) ** (len(rows) - 1) <= MAX_PERMUTATIONS:
        sums = first_row[None]
        for row in rows[1:]:
            sums = (sums[:, None] + np.array(list(permutations(row)))).reshape(-1, model_count)
        return (sums**2).sum(axis=1), True
    rng, other_rows = np.random.default_rng(0), np.array(rows[1:])
    batch_size, batches = max(1, _MAX_BATCH_CELLS // other_rows.size), []
    for start in range(0, MAX_PERMUTATIONS, batch_size):
        tables = rng.permuted(np.tile(other_rows, (min(batch_size, MAX_PERMUTATIONS - start), 1, 1)), axis=2)
        batches.append(((first_row + tables.sum(axis=1)) ** 2).sum(axis=1))
    return np.concatenate(batches), False


def run_post_hoc_tests(models: Sequence[str], scores: Array, friedman: Friedman) -> tuple[RankPair, ...]:
    """Test every pair of models, with Holm's correction. `scores` must come from `quantize_scores`.

    The paired t test on a pair's own two columns decides. Conover's test does not: its residual variance depends on
    the other models, and beside clear leaders it separates two equal models in up to a third of tables.
    """
    ranks = rank_models(scores)
    dataset_count, sums = len(ranks), ranks.sum(axis=0)
    df = (dataset_count - 1) * (len(models) - 1)
    # If all datasets rank the models identically, the residual is 0 and every pair would get p = 0, even on three
    # datasets. The residual of a table with one swap of adjacent ranks is used instead.
    residual = float(((ranks - sums / dataset_count) ** 2).sum()) or 2 * (dataset_count - 1) / dataset_count
    standard_error = math.sqrt(2 * dataset_count * residual / df)
    pairs, resolution = list(combinations(range(len(models)), 2)), float(np.gcd.reduce(scores.astype(np.int64), None))
    conover = [compute_t_p_value((sums[a] - sums[b]) / standard_error, df) for a, b in pairs]
    paired = [compute_pair_p_value(scores[:, a] - scores[:, b], resolution) for a, b in pairs]
    return tuple(
        RankPair(
            a=models[a],
            b=models[b],
            p=p,
            p_holm=p_holm,
            p_paired=p_paired,
            p_paired_holm=p_paired_holm,
            significant=max(friedman.p_permutation, p_paired_holm) < ALPHA,
        )
        for (a, b), p, p_holm, p_paired, p_paired_holm in zip(
            pairs, conover, adjust_holm(conover), paired, adjust_holm(paired), strict=True
        )
    )
