"""What the Tuner needs from a stage. Importing this module does not import Ray."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

from histotune.core.recipes import Point
from histotune.core.records import TrialRecord
from histotune.execution.resources import ResourceRequest

if TYPE_CHECKING:
    from histotune.execution.failures import JobFailure


class TrialJob(Protocol):
    """Trains one kind of trial."""

    def with_hyperparameters(self, hyperparameters: Point) -> Self:
        """Return this job with `hyperparameters` applied to its recipe."""

    def iterate_epochs(self) -> Generator[TrialRecord, None, None]:
        """Continue the trial from its directory, and yield its record after each epoch."""


@dataclass(frozen=True)
class TrialSpec:
    """A trial that must train."""

    name: str
    hyperparameters: Point
    job: TrialJob
    request: ResourceRequest
    trunk_key: str
    priority: tuple[int, ...]
    """Lower values start first."""


class TrialSource(Protocol):
    """The state of a stage, by histotune's trial ids."""

    @property
    def runnable_trials(self) -> Mapping[str, TrialSpec]:
        """The trials that must train for another epoch now. The stage has ended when there is none."""

    def is_paused(self, trial_id: str) -> bool:
        """Return whether a trial that is not runnable waits at a rung, and so may become runnable again."""

    def on_trial_start(self, trial_id: str) -> None:
        """Handle the start of a trial on a worker."""

    def on_trial_result(self, record: TrialRecord) -> None:
        """Handle the end of an epoch."""

    def on_trial_failure(self, trial_id: str, failure: "JobFailure") -> None:
        """Handle a failure that will not be retried."""
