"""The table of contenders by datasets, and the tests on its independent rows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from histotune.core.formatting import METRIC_LABELS
from histotune.core.recipes import Metric
from histotune.core.records import DatasetRecord, Summary, TestedModel
from histotune.stats.results import TableComparison
from histotune.stats.table import MAX_DATASETS, MAX_MODELS, MIN_DATASETS, compare_table
from histotune.storage.shareable_run import ShareableRun


@dataclass(frozen=True, kw_only=True)
class ScoreTable:
    """One score per dataset and model, and the tests on them."""

    cells: dict[str, dict[str, float]]
    """Scores by dataset name and model label, including the datasets that are excluded from the tests."""
    tests: TableComparison


@dataclass(frozen=True, kw_only=True)
class CrossDatasetComparison:
    """The contenders compared over datasets: `over_datasets` in `statistics.json`."""

    metric: Metric
    """The metric on which models were chosen, or MCC for an older run that did not record it for every seed."""
    scores: ScoreTable
    """The table of `metric`, which gives the verdict. Each cell is the mean over seeds, and a loss is negated."""
    mcc: ScoreTable
    """The table of MCC, which CRC-BayTune tests."""
    seeds: int
    """The largest number of seeds in any cell."""
    robustness: ScoreTable | None
    dependent: dict[str, str]
    """Maps each dataset that is excluded from the tests to a tested one with which it shares tiles."""
    incomplete: tuple[str, ...]
    """The contenders that are excluded because they lack a score on some dataset."""

    def describe_score(self, metric: Metric) -> str:
        """Describe the cells of the table of `metric`."""
        label = "negative " * (metric == "loss") + f"test {METRIC_LABELS[metric]}"
        return label if self.seeds == 1 else f"mean {label} over up to {self.seeds} seeds"

    @property
    def is_tested(self) -> bool:
        """Whether there are enough independent datasets for a test."""
        return len(self.mcc.tests.datasets) >= MIN_DATASETS


def get_top_level_datasets(summary: Summary) -> list[DatasetRecord]:
    """Return the datasets without their folds, whose tiles are already in the parent dataset's pooled scores."""
    folds = {fold for dataset in summary.datasets for fold in dataset.folds}
    return [dataset for dataset in summary.datasets if dataset.name not in folds]


def get_contenders(summary: Summary) -> list[TestedModel]:
    """Return the contenders on top-level datasets.

    The model that pools each fold's best model is excluded, because it consists of the other contenders.
    """
    names = {dataset.name for dataset in get_top_level_datasets(summary)}
    labels = {model.name: model.label for model in summary.models}
    return [
        model
        for model in summary.models
        if model.contender and model.dataset in names and all(labels[fold] == model.label for fold in model.folds)
    ]


def find_dependent_datasets(digests: Mapping[str, set[str]]) -> dict[str, str]:
    """Choose datasets to exclude so that no two share a tile, and map each to a retained one that it overlaps.

    The choice depends neither on scores nor on the order of `digests`.
    """
    overlaps: dict[str, set[str]] = {name: set() for name in digests}
    for a, b in itertools.combinations(digests, 2):
        if not digests[a].isdisjoint(digests[b]):
            overlaps[a].add(b)
            overlaps[b].add(a)
    retained: set[str] = set()
    excluded = {}
    # Fewest overlaps first, so that a union of datasets is excluded rather than its parts; then the largest.
    for name in sorted(digests, key=lambda name: (len(overlaps[name]), -len(digests[name]), name)):
        if shared := overlaps[name] & retained:
            excluded[name] = min(shared)
        else:
            retained.add(name)
    return excluded


def _make_table(scores: Sequence[tuple[TestedModel, float]], labels: Sequence[str], rows: Sequence[str]) -> ScoreTable:
    cells: dict[str, dict[str, float]] = {}
    for model, score in scores:
        cells.setdefault(model.dataset, {})[model.label] = score
    values = [[cells[row][label] for label in labels] for row in rows]
    return ScoreTable(cells=cells, tests=compare_table(labels, rows, values))


def compare_across_datasets(directory: ShareableRun, summary: Summary) -> CrossDatasetComparison | None:
    """Compare the contenders that were tested on every dataset, or return None if there are fewer than two."""
    contenders = get_contenders(summary)
    tested = {(model.dataset, model.label) for model in contenders}
    names = list(dict.fromkeys(model.dataset for model in contenders))
    all_labels = list(dict.fromkeys(model.label for model in contenders))
    labels = [label for label in all_labels if all((name, label) in tested for name in names)]
    if not (2 <= len(labels) <= MAX_MODELS and len(names) <= MAX_DATASETS):
        return None
    excluded = find_dependent_datasets({n: directory.read_tile_digests(n) for n in names}) if len(names) > 1 else {}
    rows = [name for name in names if name not in excluded]
    models = [model for model in contenders if model.label in labels]
    robustness = [(model, model.robustness) for model in models if model.robustness is not None]
    is_recorded = all(summary.metric in m.test and len(m.repeats_test) == len(m.repeats_mcc) for m in models)
    metric = summary.metric if is_recorded else "mcc"
    scores = mcc = _make_table([(m, fmean([m.test["mcc"], *m.repeats_mcc])) for m in models], labels, rows)
    if metric != "mcc":
        sign = -1 if metric == "loss" else 1
        means = [(m, sign * fmean(seed[metric] for seed in (m.test, *m.repeats_test))) for m in models]
        scores = _make_table(means, labels, rows)
    return CrossDatasetComparison(
        metric=metric,
        scores=scores,
        mcc=mcc,
        seeds=1 + max(len(model.repeats_mcc) for model in models),
        robustness=_make_table(robustness, labels, rows) if len(robustness) == len(models) else None,
        dependent=excluded,
        incomplete=tuple(label for label in all_labels if label not in labels),
    )
