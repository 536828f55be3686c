"""The Tune trainable. A trial's `config` holds its hyperparameters, and a `step()` is an epoch."""

import math
from collections.abc import Generator
from dataclasses import asdict, dataclass
from typing import Any

import ray
from ray import tune

from histotune.core.recipes import Point
from histotune.core.records import TERMINAL_STATUSES, TrialRecord
from histotune.execution.failures import classify_exception
from histotune.execution.resources import ResourceRequest
from histotune.execution.tasks import Job
from histotune.execution.trial_source import TrialJob
from histotune.execution.worker import SharedObjectRef, prepare_worker
from histotune.execution.worker_environment import WorkerEnvironment
from histotune.storage import chunk_cache

CONTEXT_KEY = "histotune"
"""The one entry of a study's `config` that is not a hyperparameter."""
_NO_METRICS = dict.fromkeys(("val_loss", "val_accuracy", "val_mcc"), math.nan)


@dataclass(frozen=True)
class TrialContext:
    """All that a worker needs for a trial, apart from its hyperparameters."""

    name: str
    job: TrialJob
    request: ResourceRequest
    environment: SharedObjectRef[WorkerEnvironment] | None = None


class Trainable(tune.Trainable):
    """Steps through a trial. It needs no Tune checkpoint, because it resumes from the trial's directory.

    An error in the trial's own code is returned as the result's `failure`, which keeps the actor for the next trial.
    Any other exception is raised, and Tune retries the trial. The last result has `is_last` and not Tune's `done`,
    which would end the actor unless another trial is pending.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory | None:
        """Return the resources that the study has chosen. Outside a study, the user chooses them."""
        context = config.get(CONTEXT_KEY)
        return tune.PlacementGroupFactory([context.request.to_bundle()]) if context else None

    def setup(self, config: dict[str, Any]) -> None:
        """Prepare the trial. Its work starts in the first step, where a failure does not end the actor."""
        hyperparameters = dict(config)
        self._context: TrialContext = hyperparameters.pop(CONTEXT_KEY)
        self._records = self._iterate_records(hyperparameters)

    def _iterate_records(self, hyperparameters: Point) -> Generator[TrialRecord, None, None]:
        print(f"Running the trial {self._context.name}", flush=True)  # The actor's log, in Ray's dashboard.
        with prepare_worker(self._context.environment, self._context.request.threads):
            yield from self._context.job.with_hyperparameters(hyperparameters).iterate_epochs()

    def step(self) -> dict[str, Any]:
        """Train for one epoch, and return its metrics with the trial's `record`."""
        try:
            record = next(self._records)
        except Exception as error:
            if (failure := classify_exception(error)).kind != "error":
                raise
            return {"is_last": True, "failure": failure}
        if is_last := record.status in TERMINAL_STATUSES:
            self._records.close()
        epoch = record.epochs[-1] if record.epochs else record.glimpse
        metrics = asdict(epoch) if epoch and record.status != "diverged" else _NO_METRICS
        node = {"node_id": ray.get_runtime_context().get_node_id(), "trunk_caches": chunk_cache.list_cache_keys()}
        return metrics | node | {"epoch": record.epochs_run, "is_last": is_last, "record": record}

    def run_job(self, job: Job[Any], threads: int) -> Any:
        """Run a job that is not a trial, while this actor is idle between stages."""
        with prepare_worker(self._context.environment, threads):
            return job.run_job()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Reuse this actor for another trial, which saves importing torch again."""
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        """Release the network and the trunk cache."""
        self._records.close()
