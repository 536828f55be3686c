"""Describes a dataset and the properties that could make its scores misleading."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histotune.core.audits import Audit
from histotune.core.formatting import format_count, format_truncated_list
from histotune.core.identifiers import normalize_identifier
from histotune.data.dataset import Dataset
from histotune.data.partition import IntArray, factorize_values
from histotune.data.pixel_cache import stream_pixels
from histotune.data.splits import SPLIT_NAMES, find_conflicting_pairs

SHRINKAGE = 0.01
"""Weight of the identity matrix in each class's covariance, which keeps it invertible with few tiles."""
SHEET_COLUMNS, SHEET_TILE_PIXELS, SHEET_GAP_PIXELS = 10, 96, 2


def audit_dataset(dataset: Dataset, trained_on: Sequence[Dataset] = ()) -> Audit:
    """Return the audit of `dataset`. The groups of an external dataset are compared with those of `trained_on`."""
    tiles, scan, record = dataset.tiles, dataset.scanned_source.scan, dataset.to_record()
    by_group: dict[str, dict[str, int]] = {}
    splits_by_group: dict[str, set[str]] = {}
    if tiles.groups:
        for (group, label), count in sorted(Counter(zip(tiles.groups, tiles.labels.tolist(), strict=True)).items()):
            by_group.setdefault(group, {})[tiles.classes[label]] = count
        for group, split in zip(tiles.groups, dataset.splits, strict=True):
            splits_by_group.setdefault(group, set()).add(split)
    exact_ids, canonical_ids = factorize_values(tiles.digests), factorize_values(scan["canonical_digest"])
    sizes = Counter(zip(scan["width"].tolist(), scan["height"].tolist(), strict=True))
    train, val = dataset.get_split_indices("train"), dataset.get_split_indices("val")
    color_accuracy = majority_accuracy = None
    if len(train):
        predicted = predict_color_probabilities(dataset, "val").argmax(axis=1)
        color_accuracy = float((predicted == tiles.labels[val]).mean())
        majority_accuracy = float((np.bincount(tiles.labels[train]).argmax() == tiles.labels[val]).mean())
    audit = Audit(
        name=dataset.name,
        source=dataset.source,
        tiles=len(tiles),
        classes={name: sum(counts[name] for counts in record.counts.values()) for name in tiles.classes},
        groups=record.groups,
        skipped=len(dataset.scanned_source.skipped),
        duplicates=len(tiles) - int(canonical_ids.max()) - 1,
        split=record.split,
        splits=record.counts,
        by_group=by_group,
        sizes={f"{width}×{height}": count for (width, height), count in sizes.most_common()},
        formats={name.decode(): count for name, count in Counter(scan["format"].tolist()).most_common()},
        mpp=tiles.mpp,
        skipped_files=dataset.scanned_source.skipped,
        ignored_files=dataset.scanned_source.ignored[:100],
        exact_copies=_group_duplicates(tiles.paths, exact_ids, np.arange(len(tiles))),
        turned_copies=_group_duplicates(tiles.paths, canonical_ids, np.unique(exact_ids, return_index=True)[1]),
        leaks={
            group: tuple(sorted(splits_by_group[group], key=SPLIT_NAMES.index))
            for group in by_group
            if len(splits_by_group[group]) > 1
        },
        colour_accuracy=color_accuracy,
        majority_accuracy=majority_accuracy,
        synthetic=record.synthetic,
        notes=(),
        roles=dataset.scanned_source.roles,
        groups_by_split=_count_groups_by_split(dataset, record.counts),
        excluded_classes=record.excluded_classes,
    )
    return replace(
        audit, notes=(*_generate_notes(audit, dataset, canonical_ids), *_describe_shared_groups(dataset, trained_on))
    )


def predict_color_probabilities(dataset: Dataset, split: str) -> NDArray[np.float64]:
    """Return the color baseline's probabilities, (tiles of `split`, classes), fitted on the training split."""
    features, train = dataset.scanned_source.scan["color"], dataset.get_split_indices("train")
    return classify_by_color(
        features[train], dataset.tiles.labels[train], features[dataset.get_split_indices(split)], len(dataset.classes)
    )


def classify_by_color(
    train_features: NDArray[np.float32], labels: IntArray, features: NDArray[np.float32], class_count: int
) -> NDArray[np.float64]:
    """Return class probabilities from quadratic discriminant analysis; 0 for a class that `labels` lacks.

    scikit-learn's implementation rejects a class with fewer tiles than features.
    """
    mean = train_features.mean(axis=0, dtype=np.float64)
    scale = np.maximum(train_features.std(axis=0, dtype=np.float64), 1e-6)
    train_inputs, inputs = (train_features - mean) / scale, (features - mean) / scale
    logits = np.full((len(inputs), class_count), -np.inf)
    for label in np.unique(labels):
        samples = train_inputs[labels == label]
        covariance = (1 - SHRINKAGE) * np.cov(samples, rowvar=False, bias=True) + SHRINKAGE * np.eye(samples.shape[1])
        offsets = inputs - samples.mean(axis=0)
        distance = (offsets @ np.linalg.inv(covariance) * offsets).sum(axis=1)
        logits[:, label] = np.log(len(samples)) - (distance + np.linalg.slogdet(covariance)[1]) / 2
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def render_contact_sheet(dataset: Dataset) -> bytes:
    """Return a JPEG with one row of training tiles per class. An external dataset shows its test tiles."""
    tiles = dataset.test if dataset.kind == "external" else dataset.train
    cell_pixels = SHEET_TILE_PIXELS + SHEET_GAP_PIXELS
    sheet = Image.new("RGB", (SHEET_COLUMNS * cell_pixels, len(tiles.classes) * cell_pixels), "white")
    for label in range(len(tiles.classes)):
        rows = np.flatnonzero(tiles.labels == label)
        sample_indices = np.linspace(0, len(rows) - 1, min(len(rows), SHEET_COLUMNS)).round().astype(np.int64)
        for batch in stream_pixels(
            tiles.select_rows(rows[sample_indices]), SHEET_TILE_PIXELS, batch_size=SHEET_COLUMNS
        ):
            for column, tile in enumerate(batch):
                sheet.paste(
                    Image.fromarray(tile),
                    (column * cell_pixels + SHEET_GAP_PIXELS // 2, label * cell_pixels + SHEET_GAP_PIXELS // 2),
                )
    content = io.BytesIO()
    sheet.save(content, "JPEG", quality=85)
    return content.getvalue()


def _count_groups_by_split(dataset: Dataset, splits: Iterable[str]) -> dict[str, dict[str, int]]:
    if not dataset.tiles.groups:
        return {}
    triples = set(zip(dataset.splits, dataset.tiles.labels.tolist(), dataset.tiles.groups, strict=True))
    counts = Counter((split, label) for split, label, _ in triples)
    return {split: {name: counts[split, label] for label, name in enumerate(dataset.classes)} for split in splits}


def _group_duplicates(paths: tuple[str, ...], duplicate_ids: IntArray, rows: IntArray) -> tuple[tuple[str, ...], ...]:
    """Return the sets of paths, among `rows`, that have the same entry in `duplicate_ids`."""
    sets: dict[int, list[str]] = {}
    for row in rows[np.bincount(duplicate_ids[rows])[duplicate_ids[rows]] > 1].tolist():
        sets.setdefault(int(duplicate_ids[row]), []).append(paths[row])
    return tuple(map(tuple, sets.values()))


def _describe_shared_groups(dataset: Dataset, trained_on: Sequence[Dataset]) -> Iterator[str]:
    """Yield a note on group names shared with training data. Two labs may use the same identifiers."""
    for other in trained_on if dataset.kind == "external" else ():
        training_groups = set(map(normalize_identifier, set(other.tiles.groups or ())))
        if shared_groups := sorted(
            group for group in set(dataset.tiles.groups or ()) if normalize_identifier(group) in training_groups
        ):
            yield (
                f"Groups with the same name also occur in {other.name}: {format_truncated_list(shared_groups, 3)}. "
                "If they are the same patients, this is not an external test."
            )


def _generate_notes(audit: Audit, dataset: Dataset, canonical_ids: IntArray) -> Iterator[str]:
    if audit.synthetic:
        yield "These tiles are synthetic: scores on them say nothing about real tissue."
    if audit.leaks:
        yield (
            f"Groups in more than one split: {len(audit.leaks):,} of {audit.groups:,}. "
            "Scores will be higher than on new patients."
        )
    elif not audit.groups and audit.split != "external" and not audit.synthetic:
        yield (
            "Patients and slides are unknown, so one may be on both sides of the split, which inflates scores. "
            "If the paths name them, pass --group REGEX."
        )
    elif not audit.groups and audit.split == "external":
        yield "Patients and slides are unknown, so tests on this data treat its tiles as independent."
    if len(audit.sizes) > 1:
        yield f"Tiles have mixed sizes ({format_truncated_list(audit.sizes, 4)}), and are all resized to one."
    if (dataset.scanned_source.scan["width"] != dataset.scanned_source.scan["height"]).any():
        yield "Non-square tiles are resized to squares, which stretches them."
    if audit.duplicates:
        yield (
            f"Copies of another tile, exact or flipped or rotated: {audit.duplicates:,}. "
            "Each is in the same split as its original."
        )
    if pairs := find_conflicting_pairs(canonical_ids, dataset.tiles.labels):
        descriptions = (" and ".join(dataset.tiles.paths[row] for row in pair) for pair in pairs)
        yield f"Some copies have different labels: {format_truncated_list(descriptions, 3)}."
    for split, counts in audit.splits.items():
        if absent := [name for name, count in counts.items() if not count]:
            yield f"The {split} split has no tile of {format_truncated_list(absent)}."
    if excluded := audit.excluded_classes:
        descriptions = (f"{name} ({format_count(count, 'tile')})" for name, count in excluded.items())
        yield f"Excluded classes: {format_truncated_list(descriptions)}."
    yield from dataset.scanned_source.notes
    if skipped := audit.skipped_files:
        yield f"Skipped {format_count(len(skipped), 'unreadable file')}: {format_truncated_list(skipped, 3)}."
    if ignored := dataset.scanned_source.ignored:
        yield f"Ignored {format_count(len(ignored), 'non-image file')}: {format_truncated_list(ignored, 3)}."
