"""The state of a run, for `histotune status` and `histotune list`. The field names are those of their JSON."""

from collections import Counter
from dataclasses import dataclass, replace

from histotune.core.recipes import Metric, Value
from histotune.core.records import RunStatus, Scores, TrialRecord, TrialRow
from histotune.storage import lease
from histotune.storage.run_directory import RunDirectory

RENEWAL_TIMEOUT_SECONDS = 3 * lease.RENEWAL_INTERVAL_SECONDS


@dataclass(frozen=True, kw_only=True)
class TrialProgress:
    """A trial, with the validation scores of its best epoch so far."""

    trial: str
    stage: str
    dataset: str
    name: str
    status: str
    epochs_run: float
    epochs: int | None
    hyperparameters: dict[str, Value]
    validation: Scores


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    """A delivered model, with its test scores."""

    name: str
    dataset: str
    test: Scores


@dataclass(frozen=True, kw_only=True)
class RunOverview:
    """The progress and the best results of a run."""

    location: str
    study: str
    datasets: list[str]
    status: RunStatus
    """The stored status, except that a run whose driver was killed is `interrupted`."""
    driver_alive: bool
    driver: str | None
    started: float
    ended: float | None
    error: str | None
    revision: int
    metric: Metric
    completed_stages: tuple[str, ...]
    trial_counts: dict[str, int]
    planned_trial_count: int | None
    running_trials: list[TrialProgress]
    best_trials: list[TrialProgress]
    """For each dataset or fold, the finished trial with the best validation metric, or else the best unfinished one."""
    best_models: list[ModelResult]
    verdict: str | None


def _make_trial_progress(row: TrialRow, record: TrialRecord | None) -> TrialProgress:
    return TrialProgress(
        trial=row.trial,
        stage=row.stage,
        dataset=row.dataset,
        name=row.name,
        status=row.status,
        epochs_run=record.epochs_run if record else 0,
        epochs=record.recipe.epochs if record else int(row.hyperparameters.get("epochs") or 0) or None,
        hyperparameters=row.hyperparameters,
        validation=record.best.get_validation_scores() if record and record.best else {},
    )


def _find_best_trials(directory: RunDirectory, rows: list[TrialRow], metric: Metric) -> list[TrialProgress]:
    best_trials = []
    for dataset in dict.fromkeys(row.dataset for row in rows):
        eligible = [row for row in rows if row.dataset == dataset and row.status not in ("diverged", "failed")]
        scored = [
            (record.best.get_ranking_key(metric), row, record)
            for row in [row for row in eligible if row.status == "finished"] or eligible
            if (record := directory.read_trial_record(row.trial)) and record.best
        ]
        if scored:
            best_trials.append(_make_trial_progress(*max(scored, key=lambda entry: entry[0])[1:]))
    return best_trials


def read_run_overview(directory: RunDirectory) -> RunOverview:
    """Return the state of the run in `directory`, without writing to it.

    If the run's status is `running` and its lease has not expired, this waits for one renewal of the lease.
    """
    is_alive = directory.read_summary().status == "running" and lease.is_driver_alive(
        directory, RENEWAL_TIMEOUT_SECONDS
    )
    summary, rows = directory.read_summary(), directory.read_trial_rows()  # The run may have ended during the wait.
    is_alive &= summary.status == "running"
    if not is_alive:
        rows = [replace(row, status="interrupted") if row.status == "running" else row for row in rows]
    held_lease = lease.read_lease(directory) if is_alive else None
    folds = {name for dataset in summary.datasets for name in dataset.folds}
    return RunOverview(
        location=directory.location,
        study=summary.study,
        datasets=[dataset.name for dataset in summary.datasets if dataset.name not in folds],
        status="interrupted" if summary.status == "running" and not is_alive else summary.status,
        driver_alive=is_alive,
        driver=held_lease.holder if held_lease else None,
        started=summary.started,
        ended=summary.ended,
        error=summary.error,
        revision=summary.revision,
        metric=summary.metric,
        completed_stages=summary.stages,
        trial_counts=dict(Counter(row.status for row in rows)),
        planned_trial_count=summary.planned_trial_count,
        running_trials=[
            _make_trial_progress(row, directory.read_trial_record(row.trial)) for row in rows if row.status == "running"
        ],
        best_trials=_find_best_trials(directory, rows, summary.metric),
        best_models=[
            ModelResult(name=model.name, dataset=model.dataset, test=model.test)
            for model in summary.models
            if model.best and model.dataset not in folds
        ],
        verdict=(summary.verdict or {}).get("headline"),
    )
