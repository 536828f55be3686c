"""Hyperparameter importances: permutation importances of a forest, measured on trials that it was not fitted to."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from histotune.core.metrics import Array

MIN_TRIAL_COUNT = 20
FOLD_COUNT = 5
MIN_HELD_OUT_R2 = 0.1
MAX_P_VALUE = 0.01
"""Stricter than 0.05, because predictions from overlapping folds are dependent, which the correlation test ignores."""


class Importances(NamedTuple):
    """How well hyperparameters predict the ranks of held-out trials, and which of them do so."""

    held_out_r2: float
    fractions: Array | None
    """Shape (folds, hyperparameters); the mean over folds sums to about 1. None if the forest does not beat chance."""


def estimate_importances(coordinates: Array, scores: Array) -> Importances:
    """Estimate each hyperparameter's fraction of the total effect on the trials' ranks, including interactions.

    Ranks keep one extreme loss from dominating the estimate.

    Args:
        coordinates: Shape (trials, hyperparameters), with at least `MIN_TRIAL_COUNT` distinct trials. A categorical
            value is an index, and a log-uniform value is its logarithm.
        scores: Any values that order the trials.
    """
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.inspection import permutation_importance
    from sklearn.metrics import r2_score
    from sklearn.model_selection import KFold

    ranks = stats.rankdata(scores)
    predicted, fitted = np.empty(len(ranks)), []
    for train, held_out in KFold(FOLD_COUNT, shuffle=True, random_state=0).split(coordinates):
        forest = ExtraTreesRegressor(32, min_samples_leaf=1 + len(ranks) // 500, random_state=0)
        predicted[held_out] = forest.fit(coordinates[train], ranks[train]).predict(coordinates[held_out])
        fitted.append((forest, coordinates[held_out], ranks[held_out]))
    r2 = float(r2_score(ranks, predicted)) if np.ptp(ranks) else 0.0
    if r2 < MIN_HELD_OUT_R2 or not stats.pearsonr(predicted, ranks, alternative="greater").pvalue < MAX_P_VALUE:
        return Importances(r2, None)
    increases = []
    for forest, points, expected in fitted:
        # One shuffle of a fold's copies is faster than many shuffles of the fold, and also pairs a trial with itself.
        copies = np.resize(np.arange(len(points)), len(points) * (1 + 500 // len(points)))
        result = permutation_importance(
            forest, points[copies], expected[copies], scoring="neg_mean_squared_error", n_repeats=1, random_state=0
        )
        increases.append(result.importances_mean)
    total = np.maximum(np.mean(increases, 0), 0).sum()
    return Importances(r2, np.array(increases) / total if total > 0 else None)
