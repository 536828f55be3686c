"""Idempotent writes to the MLflow runs of one run directory. Each run is identified by a tag."""

import itertools
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAMS_TAGS_PER_BATCH

from histotune.core.records import DatasetRecord, Summary
from histotune.storage.files import Directory
from histotune.storage.pseudonyms import Pseudonymizer
from histotune.tracking import server
from histotune.tracking.payloads import BEST_PREFIX, DESCRIPTION_TAG, MetricPoint, RunPayload
from histotune.tracking.sanitize import compute_digest, sanitize_text

DIRECTORY_TAG, KEY_TAG, DIGEST_TAG = "histotune.folder", "histotune.key", "histotune.digest"
LOCATION_TAG, NAME_TAG, SUPERSEDED_TAG = "histotune.location", "mlflow.runName", "superseded"
CHANGED_PARAM_PREFIX = "current."
"""Prefix of the tag that holds the current value of a parameter that has changed. MLflow parameters are immutable."""
MLFLOW_STATUSES = {"running": "RUNNING", "finished": "FINISHED", "diverged": "FAILED", "failed": "FAILED"}
"""Other statuses map to KILLED. The `status` tag holds the original status."""
TRANSIENT_TAGS = (
    "error",
    "best",
    "tested_as",
    "best_model",
    "best_model_uri",
    SUPERSEDED_TAG,
    DESCRIPTION_TAG,
    "run_folder",
)
"""Tags that are deleted when a payload omits them: a resume can invalidate them, and 0.2's `run_folder` is a path."""
MAX_METRICS_PER_BATCH = 800


@dataclass
class _RemoteRun:
    """Last known state of a run on the server."""

    id: str
    status: str
    start_ms: int
    tags: dict[str, str]
    params: dict[str, str]
    latest_metrics: dict[str, float]
    model_ids: set[str]
    datasets: set[tuple[str, str]]
    metrics: set[MetricPoint] = field(default_factory=set)


def _to_remote_run(run: Run) -> _RemoteRun:
    return _RemoteRun(
        run.info.run_id,
        run.info.status,
        run.info.start_time,
        dict(run.data.tags),
        dict(run.data.params),
        dict(run.data.metrics),
        {output.model_id for output in run.outputs.model_outputs} if run.outputs else set(),
        {(item.dataset.name, item.dataset.digest) for item in run.inputs.dataset_inputs} if run.inputs else set(),
    )


def get_dataset_key(dataset: DatasetRecord) -> tuple[str, str]:
    """Return the name and the digest by which MLflow identifies `dataset`."""
    return sanitize_text(dataset.name, 240), dataset.fingerprint[:32]


def _to_dataset_input(dataset: DatasetRecord) -> DatasetInput:
    """Describe a redacted `dataset`. Of MLflow's source types, only `code` needs no path or URL."""
    tile_count = sum(count for counts in dataset.counts.values() for count in counts.values())
    profile = {"num_rows": tile_count, "split": dataset.split, "class_count": len(dataset.classes)}
    source = json.dumps({"tags": {"mlflow.source.name": dataset.source}})
    entity = Dataset(*get_dataset_key(dataset), "code", source, None, json.dumps(profile))
    context = "evaluation" if dataset.split == "external" else "training"
    return DatasetInput(entity, [InputTag("mlflow.data.context", context)])


def _list_changed_scores(run: _RemoteRun, payload: RunPayload) -> dict[str, float]:
    scores = dict(payload.scores)
    if scores and payload.clears_other_scores:  # A metric cannot be deleted.
        scores = dict.fromkeys(run.latest_metrics, math.nan) | scores
    # NaN differs from itself, but its `repr` does not.
    return {key: value for key, value in scores.items() if repr(run.latest_metrics.get(key)) != repr(value)}


def _to_ms(seconds: float) -> int:
    return round(seconds * 1000)


def _get_or_create_experiment(client: MlflowClient, study_name: str) -> str:
    # A deleted experiment reserves its name, and restoring it would restore its runs too, so add a numeric suffix.
    for suffix in itertools.count(1):
        name = (sanitize_text(study_name, 240).strip() or "study") + (f" ({suffix})" if suffix > 1 else "")
        if (experiment := client.get_experiment_by_name(name)) is None:
            location = server.get_artifact_root() if server.is_database() else None
            try:
                # Without this tag the UI opens its pages for language models.
                return client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
            except MlflowException:
                if (experiment := client.get_experiment_by_name(name)) is None:  # Else another study just created it.
                    raise
        if experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
    raise AssertionError


class MlflowRuns:
    """The MLflow runs of `directory`. `on_progress` is called as a heartbeat.

    A copy of a run directory has the same `summary.id`, so the location is part of the runs' identity. The identifying
    tags are keyed hashes, because a plain hash would confirm a guess of that path or of a dataset's name.
    """

    def __init__(
        self, client: MlflowClient, summary: Summary, directory: Directory, on_progress: Callable[[], None]
    ) -> None:
        self.client, self._on_progress = client, on_progress
        self.experiment_id = _get_or_create_experiment(client, summary.study)
        self._pseudonymizer = Pseudonymizer(directory)
        if not self._pseudonymizer.has_stored_secret():  # A read-only run must find its MLflow runs again.
            self._pseudonymizer = Pseudonymizer(Directory(server.get_mlflow_directory()))
        self.directory_digest = self._resolve_directory_digest(summary.id, directory.location)
        self._has_released_tags = self.directory_digest == compute_digest(summary.id)
        self._runs = self._find_runs(DIRECTORY_TAG, self.directory_digest)
        self.is_listing_current = True
        """Whether no other process can have created a run since the runs were listed."""

    def _compute_keyed_digest(self, value: object) -> str:
        return compute_digest(self._pseudonymizer.compute_keyed_digest(repr(value)))

    def _resolve_directory_digest(self, summary_id: str, location: str) -> str:
        """Return the value of `DIRECTORY_TAG`. Runs that histotune 0.2 created for this location keep theirs."""
        digest = self._compute_keyed_digest(
            (summary_id, location if "://" in location else str(Path(location).resolve()))
        )
        released_digest = compute_digest(summary_id)
        for run in self._find_runs(KEY_TAG, compute_digest((released_digest, "study"))).values():
            if LOCATION_TAG not in run.tags and run.tags.get("run_folder") == sanitize_text(location):
                self._set_tag(run, LOCATION_TAG, digest)
            if run.tags.get(LOCATION_TAG) == digest:
                return released_digest
        return digest

    def _find_runs(self, tag: str, value: str) -> dict[str, _RemoteRun]:
        """Return the runs whose `tag` equals `value`, by key, and delete duplicates."""
        runs: list[Run] = []
        query, token = f"tags.`{tag}` = '{value}'", None
        while True:
            page = self.client.search_runs([self.experiment_id], query, max_results=200, page_token=token)
            self._on_progress()
            runs += page
            if not (token := page.token):
                break
        runs_by_key: dict[str, _RemoteRun] = {}
        for run in sorted(runs, key=lambda run: (DIGEST_TAG not in run.data.tags, run.info.run_id)):
            if run.data.tags[KEY_TAG] in runs_by_key:  # The server executed a request after the client's timeout.
                self.client.delete_run(run.info.run_id)
            else:
                runs_by_key[run.data.tags[KEY_TAG]] = _to_remote_run(run)
        return runs_by_key

    def _compute_key(self, identity: object) -> str:
        compute_key = compute_digest if self._has_released_tags else self._compute_keyed_digest
        return compute_key((self.directory_digest, identity))

    def get_run_id(self, identity: object) -> str | None:
        """Return the id of the run that `identity` identifies, or None if it has not been created."""
        run = self._runs.get(self._compute_key(identity))
        return run.id if run else None

    def get_run_status(self, run_id: str) -> str | None:
        """Return the status of the run directory that was last sent for a run."""
        return self._get_run(run_id).tags.get("status")

    def _get_run(self, run_id: str) -> _RemoteRun:
        return next(run for run in self._runs.values() if run.id == run_id)

    def upsert_run(self, identity: object, payload: RunPayload, parent_id: str | None = None) -> str:
        """Create or update the run that the `repr` of `identity` identifies to match `payload`. Return its id."""
        key, name = self._compute_key(identity), sanitize_text(payload.name, 240)
        tags = {tag: sanitize_text(value) for tag, value in payload.tags.items()} | {"status": payload.status}
        tags |= {DIRECTORY_TAG: self.directory_digest, KEY_TAG: key, NAME_TAG: name}
        tags |= {"mlflow.parentRunId": parent_id} if parent_id else {}
        if key not in self._runs and not self.is_listing_current:
            self._runs |= self._find_runs(KEY_TAG, key)
        if key not in self._runs:
            created = self.client.create_run(self.experiment_id, _to_ms(payload.started), tags, name)
            self._runs[key] = _to_remote_run(created)
        run = self._runs[key]
        content = tags, payload.params, payload.metrics, payload.scores, [d.fingerprint for d in payload.datasets]
        digest = compute_digest((*content, payload.status != "running" and payload.ended))
        status = MLFLOW_STATUSES.get(payload.status, "KILLED")
        if run.tags.get(DIGEST_TAG) != digest or run.status != status:
            self._log_changes(run, payload, tags)
            if status != "RUNNING":
                self.client.set_terminated(run.id, status, max(_to_ms(payload.ended), run.start_ms))
            elif run.status != status:
                self.client.update_run(run.id, status)
            run.status = status
            self._set_tag(run, DIGEST_TAG, digest)  # Set last, because it marks the update as complete.
        return run.id

    def _log_changes(self, run: _RemoteRun, payload: RunPayload, tags: dict[str, str]) -> None:
        values = {name: sanitize_text(value) for name, value in payload.params.items()}
        params = [Param(name, value) for name, value in values.items() if name not in run.params]
        tags = tags | {CHANGED_PARAM_PREFIX + name: v for name, v in values.items() if run.params.get(name, v) != v}
        new_tags = [RunTag(name, value) for name, value in tags.items() if run.tags.get(name) != value]
        metrics = [Metric(m.key, m.value, _to_ms(m.time), m.step) for m in payload.metrics if m not in run.metrics]
        scores = _list_changed_scores(run, payload)
        metrics += [Metric(key, value, _to_ms(payload.scores_time), 0) for key, value in scores.items()]
        metric_limit, limit = MAX_METRICS_PER_BATCH, MAX_PARAMS_TAGS_PER_BATCH
        while params or new_tags or metrics:
            self.client.log_batch(run.id, metrics[:metric_limit], params[:limit], new_tags[:limit], synchronous=True)
            self._on_progress()
            del metrics[:metric_limit], params[:limit], new_tags[:limit]
        inputs = {get_dataset_key(dataset): _to_dataset_input(dataset) for dataset in payload.datasets}
        if inputs.keys() - run.datasets:
            self.client.log_inputs(run.id, list(inputs.values()))
            run.datasets |= inputs.keys()
        transient_tags = (*TRANSIENT_TAGS, *(name for name in run.tags if name.startswith(CHANGED_PARAM_PREFIX)))
        self._delete_tags(run, [name for name in transient_tags if name not in tags])
        run.params = values | run.params
        run.latest_metrics |= scores
        run.tags |= tags
        run.metrics = set(payload.metrics) if payload.status == "running" else set()

    def _set_tag(self, run: _RemoteRun, name: str, value: str) -> None:
        self.client.set_tag(run.id, name, value, synchronous=True)
        run.tags[name] = value
        self._on_progress()

    def _delete_tags(self, run: _RemoteRun, names: Iterable[str]) -> None:
        for name in names:
            if run.tags.pop(name, None) is not None:
                self.client.delete_tag(run.id, name)

    def upload_artifact(self, run_id: str, name: str, content: bytes) -> None:
        """Upload `content` as the artifact `name`, unless the run already has this content."""
        run, tag = self._get_run(run_id), f"{DIGEST_TAG}.{name}"
        if run.tags.get(tag) != (digest := compute_digest(content)):
            with server.stage_upload({name: content}) as directory:
                self.client.log_artifact(run_id, str(Path(directory, name)))
            self._set_tag(run, tag, digest)

    def link_model(self, run_id: str, model_id: str) -> None:
        """Make the logged model an output of the run, unless it is one. MLflow would list it twice."""
        run = self._get_run(run_id)
        if model_id not in run.model_ids:
            # Another process may have linked it since the runs were listed.
            run.model_ids = _to_remote_run(self.client.get_run(run_id)).model_ids
        if model_id not in run.model_ids:
            self.client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
            run.model_ids.add(model_id)

    def mark_superseded_runs(self, current_identities: Iterable[object]) -> None:
        """Mark the runs of all other identities, which an extended study no longer has, in their names and tags."""
        current_keys = set(map(self._compute_key, current_identities))
        for key, run in self._runs.items():
            if key not in current_keys and SUPERSEDED_TAG not in run.tags:
                self._set_tag(run, DIGEST_TAG, SUPERSEDED_TAG)
                self._delete_tags(run, ("best", "tested_as"))
                name = run.tags[NAME_TAG].removeprefix(BEST_PREFIX).removesuffix(" (superseded)")
                self._set_tag(run, NAME_TAG, f"{name} (superseded)")
                self._set_tag(run, SUPERSEDED_TAG, "true")

    def terminate_running_runs(self) -> None:
        """Mark the remaining RUNNING runs as KILLED, such as those of stages that a resumed study omitted."""
        for run in self._runs.values():
            if run.status == "RUNNING":
                self._set_tag(run, "status", "interrupted")
                self.client.set_terminated(run.id, "KILLED", run.start_ms)
                run.status = "KILLED"
