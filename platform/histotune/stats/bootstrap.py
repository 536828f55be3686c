"""Scores with 95% bootstrap intervals. Tiles are resampled, and so are whole groups if they are known."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched, chain
from typing import Any

import numpy as np

from histotune.core import metrics
from histotune.core.metrics import Array
from histotune.stats.alignment import AlignedPredictions
from histotune.stats.mcnemar import compute_clopper_pearson_interval
from histotune.stats.paired_tests import compute_t_critical_value
from histotune.stats.results import ALPHA, Estimates, GroupScores, Interval, ModelScores

RESAMPLE_COUNT = 500
_MAX_BATCH_CELLS = 2**20
_METRIC_FUNCTIONS = {
    "accuracy": metrics.compute_accuracy,
    "balanced_accuracy": metrics.compute_balanced_accuracy,
    "mcc": metrics.compute_mcc,
    "g_mean": metrics.compute_g_mean,
}


class Bootstrap:
    """Scores every model on the same resamples, so that differences between models are paired."""

    def __init__(self, tiles: AlignedPredictions) -> None:
        self._tiles = tiles
        self._group_count = len(tiles.groups)
        class_count = len(tiles.classes)
        self._matrices = np.array(
            [metrics.compute_confusion_matrix(tiles.labels, row, class_count) for row in tiles.predicted]
        )
        self._observed = _compute_metrics(self._matrices)
        cells = tiles.labels * class_count + tiles.predicted
        # Tiles with equal labels and predictions are interchangeable, and there are few distinct patterns.
        patterns, counts = np.unique(cells, axis=1, return_counts=True)
        self._tile_resamples = self._score_resamples(patterns, _resample_tiles(counts))
        self._group_resamples = None
        if self._group_count > 1 and tiles.group_indices is not None:
            patterns, counts = np.unique(np.vstack([tiles.group_indices, cells]), axis=1, return_counts=True)
            self._group_resamples = self._score_resamples(patterns[1:], _resample_groups(patterns[0], counts))

    def _score_resamples(self, patterns: Array, resamples: Iterator[Array]) -> Array:
        """Return scores of shape (resamples, models, metrics). A resample holds a tile count per pattern."""
        shape, size = self._matrices.shape, self._matrices[0].size
        matrices = (np.reshape([np.bincount(row, counts, size) for row in patterns], shape) for counts in resamples)
        return np.concatenate([_compute_metrics(batch) for batch in _batch_matrices(matrices, self._matrices.size)])

    def _estimate_contrast(self, contrast: Array, minima: tuple[int, ...], maxima: tuple[int, ...]) -> Estimates:
        """Estimate a weighted sum of the models' scores: `[1]` for one model, `[1, -1]` for a difference."""
        observed, group_count, quantiles = contrast @ self._observed, self._group_count, [ALPHA / 2, 1 - ALPHA / 2]
        limits = [*np.quantile(contrast @ self._tile_resamples, quantiles, axis=0)]
        if self._group_resamples is not None:
            # The percentile interval is far too narrow for few groups, so take its union with Student's interval.
            # The tile-level interval is included too: groups that agree by chance must not narrow the result.
            resampled = contrast @ self._group_resamples
            standard_error = np.sqrt(group_count / (group_count - 1)) * resampled.std(axis=0, ddof=1)
            margin = compute_t_critical_value(ALPHA, group_count - 1) * standard_error
            limits += [*np.quantile(resampled, quantiles, axis=0), observed - margin, observed + margin]
        intervals = np.clip([np.min(limits, axis=0), np.max(limits, axis=0)], minima, maxima).T.tolist()
        fields: dict[str, Any] = {}
        for name, value, interval in zip(_METRIC_FUNCTIONS, observed.tolist(), intervals, strict=True):
            fields |= {name: value, f"{name}_ci": None if group_count == 1 else tuple(interval)}
        return Estimates(**fields, resampled="groups" if group_count else "tiles")

    def estimate_difference(self, *, with_intervals: bool = True) -> Estimates:
        """Return the scores of the first of two models minus those of the second."""
        estimates = self._estimate_contrast(np.array([1, -1]), (-1, -1, -2, -1), (1, 1, 2, 1))
        removed: dict[str, Any] = {f"{name}_ci": None for name in _METRIC_FUNCTIONS if not with_intervals}
        return replace(estimates, **removed)

    def estimate_scores(self, name: str) -> ModelScores:
        """Return the scores of the only model."""
        matrix, tile_count = self._matrices[0], len(self._tiles.labels)
        estimates = self._estimate_contrast(np.array([1]), (0, 0, -1, 0), (1, 1, 1, 1))
        # The bootstrap interval of a model without errors has zero width; the exact interval does not.
        exact = compute_clopper_pearson_interval(int(matrix.trace()), tile_count, ALPHA)
        accuracy_ci = (
            estimates.accuracy_ci and merge_intervals(exact, estimates.accuracy_ci) if self._group_count else exact
        )
        lowered: dict[str, Any] = {}
        for metric, limit in zip(_METRIC_FUNCTIONS, _compute_error_free_limits(matrix).tolist(), strict=True):
            if (interval := getattr(estimates, f"{metric}_ci")) is not None:
                lowered[f"{metric}_ci"] = min(interval[0], limit), interval[1]
        lowered["accuracy_ci"] = accuracy_ci
        recalls = metrics.compute_class_metrics(matrix)["recall"].tolist()
        return ModelScores(
            **vars(replace(estimates, **lowered)),
            name=name,
            tiles=tile_count,
            recalls={self._tiles.classes[index]: recalls[index] for index in np.flatnonzero(matrix.any(1))},
            groups=_score_groups(self._tiles),
        )


def merge_intervals(first: Interval, second: Interval) -> Interval:
    """Return the smallest interval that contains both."""
    return min(first[0], second[0]), max(first[1], second[1])


def _compute_error_free_limits(matrix: Array) -> Array:
    """Return each metric's minimum if one class without errors had the lower Clopper–Pearson limit of its recall.

    No resample contains an error in such a class, so the bootstrap alone would give a perfect model zero width.
    """
    counts = matrix.sum(axis=1)

    def lower_recall(index: int) -> Array:
        recall = compute_clopper_pearson_interval(counts[index], counts[index], ALPHA)[0]
        result = matrix.astype(float)
        result[index] = counts[index] * (1 - recall) / max(len(matrix) - 1, 1)
        result[index, index] = counts[index] * recall
        return result

    matrices = chain([matrix], map(lower_recall, np.flatnonzero((matrix.diagonal() == counts) & (counts > 0)).tolist()))
    scores = np.concatenate([_compute_metrics(batch) for batch in _batch_matrices(matrices, matrix.size)])
    return np.asarray(scores.min(axis=0))


def _resample_tiles(counts: Array) -> Iterator[Array]:
    rng = np.random.default_rng(0)
    return (rng.multinomial(counts.sum(), counts / counts.sum()) for _ in range(RESAMPLE_COUNT))


def _resample_groups(group_indices: Array, counts: Array) -> Iterator[Array]:
    rng, group_count = np.random.default_rng(0), group_indices.max() + 1
    for _ in range(RESAMPLE_COUNT):
        yield np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)[group_indices] * counts


def _compute_metrics(matrices: Array) -> Array:
    return np.stack([function(matrices) for function in _METRIC_FUNCTIONS.values()], axis=-1)


def _batch_matrices(matrices: Iterator[Array], cells_per_item: int) -> Iterator[Array]:
    """Stack matrices for vectorized metrics. With many classes, a single stack would not fit in memory."""
    return map(np.array, batched(matrices, max(1, _MAX_BATCH_CELLS // cells_per_item)))


def _score_groups(tiles: AlignedPredictions) -> tuple[GroupScores, ...]:
    if tiles.group_indices is None:
        return ()
    class_count, sizes = len(tiles.classes), np.bincount(tiles.group_indices)
    matrices = (
        metrics.compute_confusion_matrix(tiles.labels[rows], tiles.predicted[0, rows], class_count)
        for rows in np.split(np.argsort(tiles.group_indices), sizes.cumsum()[:-1])
    )
    scores = (
        (float(accuracy), float(mcc) if present_count > 1 else None)
        for batch in _batch_matrices(matrices, class_count**2)
        for accuracy, mcc, present_count in zip(
            metrics.compute_accuracy(batch), metrics.compute_mcc(batch), batch.any(-1).sum(-1), strict=True
        )
    )
    return tuple(
        GroupScores(group=group, tiles=size, accuracy=accuracy, mcc=mcc)
        for group, size, (accuracy, mcc) in zip(tiles.groups, sizes.tolist(), scores, strict=True)
    )
