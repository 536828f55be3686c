"""Aligns the predictions of several models by tile path and class name."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from histotune.core.errors import InputError
from histotune.core.metrics import Array
from histotune.core.predictions import UNLABELLED, Predictions, choose_class_key


@dataclass(frozen=True, eq=False)
class AlignedPredictions:
    """Predictions of several models, sorted by tile path so that no result depends on a file's row order."""

    classes: tuple[str, ...]
    labels: Array
    predicted: Array
    """Shape (models, tiles)."""
    groups: tuple[str, ...]
    """Empty if groups are unknown."""
    group_indices: Array | None
    """The index of each tile's group in `groups`."""
    probabilities: Array | None = None
    """Shape (models, tiles, classes). None unless every model has probabilities."""

    def select_models(self, rows: slice) -> "AlignedPredictions":
        """Return the predictions of a range of the models."""
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        return replace(self, predicted=self.predicted[rows], probabilities=probabilities)


def align_predictions(models: Sequence[Predictions], names: Sequence[str]) -> AlignedPredictions:
    """Align `models`, which must have the same tiles, labels and grouping. `names` identify them in errors."""
    rows = [_index_rows_by_path(model, name) for model, name in zip(models, names, strict=True)]
    for name, other in zip(names[1:], rows[1:], strict=True):
        if unmatched := rows[0].keys() ^ other.keys():
            path = min(unmatched)
            raise InputError(
                f"{names[0]} and {name} must cover the same tiles, but they have {len(rows[0]):,} and {len(other):,}, "
                f"with {len(unmatched):,} in only one: {path!r} is only in {names[0] if path in rows[0] else name}. "
                "Test both on the same data and split."
            )
    paths = sorted(rows[0])
    orders = [np.array([row[path] for path in paths]) for row in rows]
    classes, codes = _merge_classes(models)
    labels = [code[model.labels[order]] for model, code, order in zip(models, codes, orders, strict=True)]
    for name, other_labels in zip(names, labels, strict=True):
        for tile in np.flatnonzero(other_labels != labels[0])[:1]:
            raise InputError(
                f"A tile must have one label, but {paths[tile]!r} is {classes[labels[0][tile]]!r} in {names[0]} and "
                f"{classes[other_labels[tile]]!r} in {name}. Test both on the same data, with the same class names."
            )
    predicted = [code[model.predicted[order]] for model, code, order in zip(models, codes, orders, strict=True)]
    groupings = [
        (name, [model.groups[row] for row in order])
        for name, model, order in zip(names, models, orders, strict=True)
        if model.groups
    ]
    probabilities = [
        model.probabilities[order] @ np.eye(len(classes))[code]
        for model, code, order in zip(models, codes, orders, strict=True)
        if model.probabilities is not None
    ]
    stacked = np.array(probabilities) if len(probabilities) == len(models) else None
    return AlignedPredictions(classes, labels[0], np.array(predicted), *_merge_groups(groupings, paths), stacked)


def _index_rows_by_path(model: Predictions, name: str) -> dict[str, int]:
    if not model.paths:
        raise InputError(f"{name} has no tiles to score. Test it on labelled tiles first.")
    for row in np.flatnonzero(model.labels == UNLABELLED)[:1].tolist():
        raise InputError(
            f"Every tile needs its true label to be scored, but {model.paths[row]!r} has none in {name}. "
            "Fill in the label column, or remove such rows."
        )
    rows: dict[str, int] = {}
    for row, path in enumerate(model.paths):
        if rows.setdefault(unicodedata.normalize("NFC", path).replace("\\", "/"), row) != row:
            raise InputError(f"Tile paths must be unique, but {name} lists {path!r} twice. Remove one of the rows.")
    return rows


def _merge_classes(models: Sequence[Predictions]) -> tuple[tuple[str, ...], list[Array]]:
    """Return the union of the models' classes and, for each model, the indices of its classes in that union."""
    key = choose_class_key([model.classes for model in models])
    spellings = {key(name): name for model in reversed(models) for name in model.classes}
    indices = {name: index for index, name in enumerate(sorted(spellings))}
    codes = [np.array([indices[key(name)] for name in model.classes]) for model in models]
    return tuple(spellings[name] for name in indices), codes


def _merge_groups(groupings: list[tuple[str, list[str]]], paths: list[str]) -> tuple[tuple[str, ...], Array | None]:
    """Return the group names and each tile's group index.

    One file with groups is enough. Files may use different group names, but must partition the tiles identically.
    """
    if not groupings:
        return (), None
    first_name, groups = groupings[0]
    for name, other_groups in groupings:
        if "" in other_groups:
            raise InputError(
                f"Either every tile has a group or none has, but {paths[other_groups.index('')]!r} has none in {name}. "
                "Fill in the group column."
            )
        forward: dict[str, str] = {}
        inverse: dict[str, str] = {}
        for path, group, other in zip(paths, groups, other_groups, strict=True):
            if forward.setdefault(group, other) != other or inverse.setdefault(other, group) != group:
                raise InputError(
                    f"{first_name} and {name} must group the tiles alike, but {path!r} is in {group!r} in one and, "
                    f"with other tiles, in {other!r} in the other. Give both the same group column."
                )
    indices = {group: index for index, group in enumerate(sorted(set(groups)))}
    return tuple(indices), np.array([indices[group] for group in groups])
