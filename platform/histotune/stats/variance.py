"""Tests that assume normally distributed scores: Shapiro–Wilk, repeated-measures ANOVA and Tukey.

Scores must come from `paired_tests.quantize_scores`, so that constant values have a variance of exactly zero.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import stats

from histotune.core.metrics import Array
from histotune.stats.paired_tests import run_paired_t_test
from histotune.stats.results import ALPHA, Anova, Statistic, TukeyPair


def run_shapiro_test(scores: Array) -> Statistic:
    """Run the Shapiro–Wilk test. It is undefined for fewer than three scores and for constant scores."""
    if len(scores) < 3 or np.ptp(scores) == 0:
        return Statistic(statistic=None, p=None)
    result = stats.shapiro(scores)
    return Statistic(statistic=float(result.statistic), p=float(result.pvalue))


def run_anova(scores: Array) -> Anova:
    """Run a repeated-measures ANOVA with datasets as subjects. statsmodels' `AnovaRM` has no sphericity correction."""
    dataset_count, model_count = scores.shape
    df = (model_count - 1, (model_count - 1) * (dataset_count - 1))
    model_sum_of_squares = scores.size * float(scores.mean(axis=0).var())
    eta_squared = model_sum_of_squares / (scores.size * float(scores.var())) if np.ptp(scores) else None
    differences = scores - scores[:, :1]
    if not np.ptp(differences, axis=0).any():
        return Anova(f=None, df=df, p=None, epsilon=None, p_corrected=None, eta_squared=eta_squared)
    residuals = differences - differences.mean(axis=0) - differences.mean(axis=1, keepdims=True) + differences.mean()
    products = residuals.T @ residuals
    f = model_sum_of_squares / df[0] / (float(products.trace()) / df[1])
    epsilon = float(products.trace() ** 2 / (df[0] * (products**2).sum()))
    return Anova(
        f=f,
        df=df,
        p=float(stats.f.sf(f, *df)),
        epsilon=epsilon,
        p_corrected=float(stats.f.sf(f, epsilon * df[0], epsilon * df[1])),
        eta_squared=eta_squared,
    )


def run_tukey_tests(models: Sequence[str], scores: Array, step: float) -> tuple[TukeyPair, ...]:
    """Run Tukey's test on each pair's own differences. The versions in scipy and statsmodels are unpaired."""
    distribution = stats.studentized_range(len(models), len(scores) - 1)
    critical_value = float(distribution.isf(ALPHA)) / math.sqrt(2)
    pairs = []
    for a, b in combinations(range(len(models)), 2):
        differences = scores[:, a] - scores[:, b]
        mean, se = float(differences.mean()) * step, float(stats.sem(differences)) * step
        t = run_paired_t_test(differences).statistic
        p = None if t is None else float(distribution.sf(abs(t) * math.sqrt(2)))
        ci = (mean - critical_value * se, mean + critical_value * se) if np.ptp(differences) else None
        pairs.append(TukeyPair(a=models[a], b=models[b], difference=mean, se=se, t=t, p=p, ci=ci))
    return tuple(pairs)
