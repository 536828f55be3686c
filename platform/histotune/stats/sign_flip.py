"""The sign-flip permutation test on independent units, and the confidence interval that inverts it."""

import math
from functools import lru_cache

import numpy as np

from histotune.core.metrics import Array
from histotune.stats.results import ALPHA, Interval

MAX_EXACT_UNITS = 16
# A power of two, like the exhaustive counts, so that no p-value equals a significance threshold.
SAMPLED_FLIP_COUNT = 2**14
MAX_SAMPLED_UNITS = 128


def count_required_units(comparison_count: int = 1) -> int:
    """Return the fewest groups with which one of `comparison_count` comparisons can be significant."""
    return math.floor(math.log2(2 * comparison_count / ALPHA)) + 1


class SignFlipTest:
    """Tests `totals.sum() / sizes.sum()` against zero. Both arrays hold one value per unit.

    Flipping the signs of a subset of units raises the sum if and only if that subset's total is negative. The test of
    any hypothesized difference therefore counts the subsets whose own ratio lies beyond it, and a single sort gives
    both the p-value and the interval. `scipy.stats.permutation_test` gives no interval.
    """

    def __init__(self, totals: Array, sizes: Array) -> None:
        units = np.column_stack([totals, sizes]).astype(np.float64)
        sums = _sum_all_subsets(units) if len(units) <= MAX_EXACT_UNITS else _sum_sampled_subsets(units)
        sums = sums[sums[:, 1] > 0]
        sums[np.abs(sums[:, 0]) < 1e-11 * np.abs(totals).sum(), 0] = 0  # Rounding errors must not break ties.
        self._ratios = np.sort(sums[:, 0] / sums[:, 1])
        self._flip_count = 2 ** len(units) if len(units) <= MAX_EXACT_UNITS else SAMPLED_FLIP_COUNT
        # The empty subset ties with the observed statistic under every hypothesis.
        self._tie_count = self._flip_count - len(self._ratios)

    @property
    def p(self) -> float:
        """The two-sided p-value."""
        extreme_count = min(np.count_nonzero(self._ratios <= 0), np.count_nonzero(self._ratios >= 0))
        return min(1.0, 2 * (self._tie_count + int(extreme_count)) / self._flip_count)

    def compute_interval(self, alpha: float) -> Interval | None:
        """Return the differences that are not rejected at `alpha`, or None if no result could reach `alpha`."""
        index = math.ceil(alpha / 2 * self._flip_count) - self._tie_count - 1
        return None if index < 0 else (float(self._ratios[index]), float(self._ratios[-1 - index]))


def _sum_all_subsets(units: Array) -> Array:
    sums = np.zeros((1, 2))
    for unit in units:
        sums = np.concatenate([sums, sums + unit])
    return sums


@lru_cache(maxsize=1)
def _sample_flips(unit_count: int) -> Array:
    shape = (SAMPLED_FLIP_COUNT - 1, unit_count // 8 + 1)
    packed = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return np.unpackbits(packed, axis=1, count=unit_count).astype(np.float64)


def _sum_sampled_subsets(units: Array) -> Array:
    if len(units) <= MAX_SAMPLED_UNITS:
        return np.asarray(_sample_flips(len(units)) @ units)
    # Only the largest totals are flipped individually. The sum over a random subset of the many small ones is close
    # to normal, so the time does not grow with the number of tiles.
    largest, rest = np.split(units[np.argsort(-np.abs(units[:, 0]), kind="stable")], [MAX_SAMPLED_UNITS])
    totals, sizes = rest.T
    slope = totals @ sizes / (sizes @ sizes)
    # The sign makes the result symmetric under swapping the two models.
    residual = math.copysign(float(np.linalg.norm(totals - slope * sizes)), largest[0, 0])
    factors = np.array([[slope * np.linalg.norm(sizes), np.linalg.norm(sizes)], [residual, 0]])
    noise = np.random.default_rng(1).standard_normal((SAMPLED_FLIP_COUNT - 1, 2))
    return np.asarray(_sample_flips(MAX_SAMPLED_UNITS) @ largest + (rest.sum(0) + noise @ factors) / 2)
