"""Lets a Tune scheduler continue, pause and stop the trials of one search."""

import copy
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ray.tune.experiment import Trial

from histotune.core.errors import HistotuneError
from histotune.core.recipes import Metric, Point
from histotune.execution.tune_objects.results import get_default_mode
from histotune.execution.tune_objects.validation import OWN_TUNER_HINT


class UnsupportedSchedulerError(HistotuneError, AttributeError):
    """A scheduler uses a part of Tune's controller or trial that a study does not provide."""

    def __init__(self, attribute: str) -> None:
        super().__init__(f"The scheduler uses {attribute}, which a study does not provide. {OWN_TUNER_HINT}")


@dataclass(eq=False)
class ScheduledTrial:
    """The part of Tune's `Trial` that a scheduler may read."""

    trial_id: str
    config: Point
    status: str = Trial.RUNNING
    last_result: dict[str, Any] = field(default_factory=dict)
    is_saving: bool = False

    def is_finished(self) -> bool:
        """Return whether the scheduler has been told that the trial ended."""
        return self.status in (Trial.TERMINATED, Trial.ERROR)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedSchedulerError(f"Trial.{name}")


class SchedulerAdapter:
    """Drives a private copy of a Tune `TrialScheduler`, to which it is the `tune_controller`."""

    def __init__(self, scheduler: Any, metric: Metric) -> None:
        self._scheduler = copy.deepcopy(scheduler)
        self._trials: list[ScheduledTrial] = []
        metric_name = scheduler.metric or f"val_{metric}"
        # A scheduler ignores a whole call that would replace its metric or its mode, so each has its own call.
        self._scheduler.set_search_properties(metric_name, None)
        self._scheduler.set_search_properties(None, get_default_mode(metric_name))

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedSchedulerError(f"tune_controller.{name}")

    def add_trial(self, number: int, point: Point) -> ScheduledTrial:
        """Return a new running trial, of which the scheduler has been told."""
        self._trials.append(trial := ScheduledTrial(str(number), dict(point)))
        self._scheduler.on_trial_add(self, trial)
        return trial

    def report_result(self, trial: ScheduledTrial, result: dict[str, Any], point: Point) -> None:
        """Report an epoch of a running trial that was added with `point`, and apply the scheduler's decision."""
        trial.last_result = result
        action = self._scheduler.on_trial_result(self, trial, result)
        if trial.config != point:
            raise UnsupportedSchedulerError("a change of Trial.config")
        if action == self._scheduler.STOP:
            self.stop_trial(trial)
        elif action == self._scheduler.PAUSE:
            self.pause_trial(trial)

    def fail_trial(self, trial: ScheduledTrial) -> None:
        """Report that a trial diverged or failed."""
        if not trial.is_finished():
            trial.status = Trial.ERROR
            self._scheduler.on_trial_error(self, trial)

    def resume_chosen_trials(self) -> None:
        """Set the paused trials that the scheduler chooses to running."""
        while (trial := self._scheduler.choose_trial_to_run(self)) and trial.status == Trial.PAUSED:
            trial.status = Trial.RUNNING

    def get_trials(self) -> list[ScheduledTrial]:
        """See Tune's `TuneController`."""
        return list(self._trials)

    def get_live_trials(self) -> set[ScheduledTrial]:
        """See Tune's `TuneController`."""
        return {trial for trial in self._trials if not trial.is_finished()}

    def pause_trial(self, trial: ScheduledTrial, should_checkpoint: bool = True) -> None:
        """See Tune's `TuneController`. Every epoch has a checkpoint."""
        if not trial.is_finished():
            trial.status = Trial.PAUSED

    def stop_trial(self, trial: ScheduledTrial) -> None:
        """See Tune's `TuneController`."""
        previous_status = trial.status
        if trial.is_finished():
            return
        trial.status = Trial.TERMINATED
        if previous_status == Trial.PAUSED:
            self._scheduler.on_trial_remove(self, trial)
        else:
            self._scheduler.on_trial_complete(self, trial, trial.last_result)
