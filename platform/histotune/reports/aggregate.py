"""Joins finished runs into one table of contenders by datasets, or raises an error if they are not comparable."""

import importlib.metadata
import itertools
import platform
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from histotune.core.errors import InputError
from histotune.core.records import DatasetRecord, Summary, TestedModel
from histotune.core.version import __version__
from histotune.reports.datasets import get_contenders, get_top_level_datasets
from histotune.reports.results import AGGREGATE_STUDY
from histotune.stats.table import MAX_DATASETS, MAX_MODELS
from histotune.storage.run_directory import RunDirectory


class _SourceRun(NamedTuple):
    directory: RunDirectory
    summary: Summary
    contenders: list[TestedModel]


@dataclass
class _DatasetRow:
    """One dataset with one split, and its models from any number of runs."""

    dataset: DatasetRecord
    first_run: _SourceRun
    models: dict[str, tuple[TestedModel, _SourceRun]] = field(default_factory=dict)


class JoinedRuns(NamedTuple):
    """The summary of an aggregate, and the tile digests of its datasets by their names in that summary."""

    summary: Summary
    tile_digests: dict[str, set[str]]


def _read_run(location: str) -> _SourceRun:
    directory = RunDirectory(location)
    summary = directory.read_summary()
    if summary.study == AGGREGATE_STUDY:
        raise InputError(f"{directory.location} is itself an aggregate. Name the runs that it was made from.")
    if summary.status != "finished":
        raise InputError(f"{directory.location} has not finished: its status is {summary.status!r}. Resume or omit it.")
    if not (contenders := get_contenders(summary)):
        raise InputError(f"{directory.location} has tested no model. Run its remaining stages, or omit it.")
    return _SourceRun(directory, summary, contenders)


def _iterate_protocol(run: _SourceRun) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each setting that comparable runs must share.

    Values come from the records, not the flags, so a flag that repeats a study's default makes no difference.
    """
    summary, settings = run.summary, run.summary.settings
    yield "the metric", summary.metric
    yield from (("--folds", len(dataset.folds) or None) for dataset in get_top_level_datasets(summary))
    yield "--prune", bool(settings.get("prune"))
    yield from ((f"the weights of {name}", tag) for name, tag in (settings.get("weights") or {}).items())
    if settings.get("budget"):  # Everything else follows from these flags and from timing.
        names = ("budget", "models", "pretrained", "trials", "epochs", "final_epochs", "image_size", "searcher")
        for name in (*names, "set", "space"):
            yield f"--{name.replace('_', '-')}", settings.get(name)
        return
    for search in summary.searches:
        yield from ((f"the search's {name}", getattr(search, name)) for name in ("searcher", "trials", "space"))
    tuned = {name.rstrip("_").partition(".")[0] for search in summary.searches for name in search.space}
    for row in run.directory.read_trial_rows():
        if row.search and "epochs" not in tuned:
            yield "the search's epochs", row.hyperparameters.get("epochs")
    for model in run.contenders:
        if record := run.directory.read_trial_record(model.trial):
            values = asdict(record.recipe)
            augment = {f"augment.{name}": value for name, value in values.pop("augment").items()}
            fields = (values | augment).items()
            yield from ((name, value) for name, value in fields if name.rstrip("_") not in {"model", "seed", *tuned})
        if model.label != model.model:  # The column is a procedure that selected its network from --models.
            yield "--models", sorted(settings.get("models", ()))


def _check_comparable(runs: Sequence[_SourceRun]) -> None:
    for a, b in itertools.combinations(runs, 2):
        locations = f"{a.directory.location} and {b.directory.location}"
        if a.summary.id == b.summary.id:
            raise InputError(f"Runs must be distinct, but {locations} are the same run. Omit one.")
        if a.summary.study != b.summary.study:
            raise InputError(
                f"{locations} are different studies, {a.summary.study} and {b.summary.study}. "
                "Aggregate each study separately."
            )
    first_seen: dict[str, tuple[set[str], _SourceRun]] = {}
    for run in runs:
        protocol: dict[str, set[str]] = {}
        for name, value in _iterate_protocol(run):
            protocol.setdefault(name, set()).add(str(value))
        for name, values in protocol.items():
            expected, first_run = first_seen.setdefault(name, (values, run))
            if values != expected:
                raise InputError(
                    f"Runs must follow one protocol, but they differ in {name}: {', '.join(sorted(expected))} in "
                    f"{first_run.directory.location}, and {', '.join(sorted(values))} in {run.directory.location}. "
                    "Run them with the same flags."
                )


def _collect_rows(runs: Sequence[_SourceRun]) -> list[_DatasetRow]:
    rows: dict[str, _DatasetRow] = {}
    for run in runs:
        for dataset in get_top_level_datasets(run.summary):
            row = rows.setdefault(dataset.fingerprint, _DatasetRow(dataset, run))
            for model in run.contenders:
                if model.dataset != dataset.name:
                    continue
                first_run = row.models.setdefault(model.label, (model, run))[1]
                if first_run is not run:
                    raise InputError(
                        f"A model can have one score per dataset, but {first_run.directory.location} and "
                        f"{run.directory.location} both tested {model.label} on the same data and split, "
                        f"{dataset.name}. Omit one."
                    )
    return list(rows.values())


def _collect_labels(rows: Sequence[_DatasetRow]) -> list[str]:
    labels = list(dict.fromkeys(label for row in rows for label in row.models))
    for row in rows:
        if missing := [label for label in labels if label not in row.models]:
            raise InputError(
                f"Every dataset needs the same models, but {row.dataset.name} in {row.first_run.directory.location} "
                f"lacks {', '.join(missing)}. Add a run of those on the same data with the same --seed, or omit it."
            )
    if not 2 <= len(labels) <= MAX_MODELS or len(rows) > MAX_DATASETS:
        raise InputError(
            f"An aggregate compares 2 to {MAX_MODELS} models on up to {MAX_DATASETS} datasets, but these runs have "
            f"{len(labels)} on {len(rows)}. Add or omit runs."
        )
    return labels


def _make_unique_names(datasets: Sequence[DatasetRecord]) -> dict[str, str]:
    """Map each fingerprint to a name. Equal names get a fingerprint suffix, which does not depend on run order."""
    names = [dataset.name.casefold() for dataset in datasets]
    return {
        dataset.fingerprint: dataset.name + f"-{dataset.fingerprint[:6]}" * (names.count(dataset.name.casefold()) > 1)
        for dataset in datasets
    }


def _merge_models(row: _DatasetRow, dataset_name: str, labels: Sequence[str]) -> list[TestedModel]:
    models, metric = [row.models[label][0] for label in labels], row.first_run.summary.metric
    sign = -1 if metric == "loss" else 1
    # A row merged from several runs has a best model from each. As in a study, validation data selects one.
    best = max(models, key=lambda model: (model.best, sign * model.validation[metric], -model.validation["loss"]))
    return [
        replace(
            model,
            name=f"{model.label}--{dataset_name}",
            dataset=dataset_name,
            best=model.best and model is best,
            examples=(),
            repeats=(),
            folds=(),
        )
        for model in models
    ]


def join_runs(locations: Sequence[str], description: str) -> JoinedRuns:
    """Read and validate the runs at `locations`, without writing anything."""
    runs = [_read_run(location) for location in locations]
    _check_comparable(runs)
    rows = _collect_rows(runs)
    labels, names = _collect_labels(rows), _make_unique_names([row.dataset for row in rows])
    rows_by_name = {names[row.dataset.fingerprint]: row for row in rows}
    sources = [
        {
            "folder": run.directory.location,
            "id": run.summary.id,
            "datasets": [names[dataset.fingerprint] for dataset in get_top_level_datasets(run.summary)],
            "seed": run.summary.settings.get("seed"),
            "code": run.summary.versions.get("code"),
        }
        for run in runs
    ]
    summary = Summary(
        id=uuid.uuid4().hex,
        study=AGGREGATE_STUDY,
        description=description,
        status="running",
        started=time.time(),
        settings={"study": runs[0].summary.study, "runs": sources},
        versions={"histotune": __version__, "python": platform.python_version()}
        | {"scipy": importlib.metadata.version("scipy")},
        metric=runs[0].summary.metric,
        datasets=tuple(replace(row.dataset, name=name) for name, row in rows_by_name.items()),
        models=tuple(model for name, row in rows_by_name.items() for model in _merge_models(row, name, labels)),
    )
    digests = {name: row.first_run.directory.read_tile_digests(row.dataset.name) for name, row in rows_by_name.items()}
    return JoinedRuns(summary, digests)
