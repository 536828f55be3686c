"""Runs stages in a `tune.Tuner`, through a `Searcher`, a `TrialScheduler` and a `Callback`.

These adapters hold no search logic. The stage says which trials must train, and Tune queues, places, reuses and
retries them.
"""

import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle, tune
from ray.exceptions import RayError
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from histotune.execution.failures import JobFailure, classify_exception, make_startup_failure
from histotune.execution.trainable import CONTEXT_KEY, Trainable, TrialContext
from histotune.execution.trial_source import TrialSource, TrialSpec

if TYPE_CHECKING:
    from histotune.execution.executor import JobExecutor

IDLE_TIMEOUT_SECONDS = 30
"""How long an idle trial keeps its actor on a cluster that others may use. A new actor takes about 10 s."""


class TunerState:
    """What the three adapters share. `wait_for_next_stage` blocks after a stage, and returns None after the last."""

    def __init__(
        self, source: TrialSource, executor: "JobExecutor", wait_for_next_stage: Callable[[], TrialSource | None]
    ) -> None:
        self.source, self.executor, self.policy = source, executor, executor.retry_policy
        self._wait_for_next_stage = wait_for_next_stage
        self.is_closed = False
        self.trial_ids: dict[str, str] = {}
        """histotune's id of each unfinished Tune trial of this stage, by Tune's id."""
        self.actors: dict[Trial, Any] = {}
        """The actor of each running or idle trial."""
        self.reusing: set[Trial] = set()
        """Pending trials that were handed the actor of an idle trial."""
        self.error: BaseException | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {}  # A Tuner pickles its arguments for `Tuner.restore`, which is never used.

    def get_spec(self, trial: Trial) -> TrialSpec | None:
        """Return the specification of `trial`, or None unless it must train now."""
        return self.source.runnable_trials.get(self.trial_ids.get(trial.trial_id, ""))

    def advance_stage(self) -> None:
        """If the stage has ended, wait for the next."""
        while not (self.source.runnable_trials or self.is_closed):
            self.trial_ids.clear()
            source = self._wait_for_next_stage()
            self.source, self.is_closed = source or self.source, source is None

    def handle_failure(self, trial: Trial, failure: JobFailure) -> None:
        """Apply the retry policy, and report a final failure to the stage."""
        trial_id, spec = self.trial_ids.get(trial.trial_id, ""), self.get_spec(trial)
        if spec and not self.policy.should_retry(trial_id, spec.name, spec.request, failure):
            self.source.on_trial_failure(trial_id, failure)

    def kill_actors(self) -> None:
        """End the actors without waiting for their work."""
        for actor in list(self.actors.values()):
            ray.kill(actor)

    @contextlib.contextmanager
    def stop_on_error(self) -> Iterator[None]:
        """Keep the exception, which Tune would replace, and kill the actors, whose epochs Tune would wait for."""
        try:
            yield
        except BaseException as error:
            self.error = self.error or error
            self.kill_actors()
            raise RuntimeError("The stage was stopped.") from error  # Tune cleans up only after an `Exception`.


class StageSearcher(tune.search.Searcher):
    """Suggests each runnable trial that Tune does not have yet."""

    def __init__(self, state: TunerState) -> None:
        super().__init__()
        self._state = state

    def set_search_properties(self, *args: Any, **kwargs: Any) -> bool:
        """Accept Tune's empty search space."""
        return True

    def suggest(self, trial_id: str) -> Any:
        """Return the next trial's config, None if it depends on running trials, or FINISHED."""
        state, runnable = self._state, self._state.source.runnable_trials
        live = set(state.trial_ids.values())
        key = min((key for key in runnable if key not in live), key=lambda key: runnable[key].priority, default=None)
        if key is None:
            return self.FINISHED if state.is_closed else None
        state.trial_ids[trial_id], spec = key, runnable[key]
        request = state.policy.get_request(key, spec.request)
        context = TrialContext(spec.name, spec.job, request, state.executor.shared_environment)
        return {**spec.hyperparameters, CONTEXT_KEY: context}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Forget the Tune trial. If its trial is still runnable, it is suggested again."""
        self._state.trial_ids.pop(trial_id, None)

    def save(self, checkpoint_path: str) -> None:
        """Save nothing, because the run directory holds the state of the search."""


class RungScheduler(FIFOScheduler):
    """Continues, pauses and stops trials as the stage's rung decisions require.

    Tune stops an actor unless a trial is already pending for it. A trial that ends or reaches a rung therefore stays
    idle on its actor, and is stopped or paused only when the actor can be handed to the next trial.
    """

    def __init__(self, state: TunerState) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._state = state
        self._idle_since: dict[Trial, float] = {}
        self._last_trunk_key: str | None = None

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        """Report an epoch to the stage, and continue the trial if it is still runnable."""
        self._report_result(trial, result)
        if result["is_last"]:
            self._state.trial_ids.pop(trial.trial_id, None)
        if self._state.get_spec(trial):
            return self.CONTINUE
        self._idle_since[trial] = time.monotonic()
        return self.NOOP

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        """Forget the actor of a trial that this scheduler has stopped."""
        self._state.actors.pop(trial, None)

    def _report_result(self, trial: Trial, result: dict[str, Any]) -> None:
        state = self._state
        with state.stop_on_error():
            if spec := state.get_spec(trial):
                self._last_trunk_key = spec.trunk_key
            if "failure" in result:
                state.handle_failure(trial, result["failure"])
            else:
                state.executor.node_caches[result["node_id"]] = result["trunk_caches"]
                state.policy.record_progress(result["record"].id)
                state.source.on_trial_result(result["record"])

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        """Apply the retry policy. Tune requeues the trial after this call."""
        state = self._state
        was_running, was_reusing = state.actors.pop(trial, None) is not None, trial in state.reusing
        state.reusing.discard(trial)
        if trial.status != Trial.ERROR or was_reusing:  # An idle actor had died, which is no failure of this trial.
            return
        with state.stop_on_error():
            if was_running and trial.pickled_error_file:
                failure = classify_exception(cloudpickle.loads(Path(trial.pickled_error_file).read_bytes()))
            else:
                failure = make_startup_failure(
                    Path(trial.error_file).read_text().rpartition("Failure # ")[2].partition("\n")[2]
                )
            state.handle_failure(trial, failure)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        """Stop a requeued trial that has failed for good or needs more resources. Tune's retry keeps the resources."""
        state, spec = self._state, self._state.get_spec(trial)
        request = spec and state.policy.get_request(state.trial_ids[trial.trial_id], spec.request)
        if request != trial.config[CONTEXT_KEY].request:
            tune_controller.stop_trial(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Return the trial that gets the next free actor, preferring one whose trunk cache is on that actor's node."""
        state, ranks = self._state, {}
        for trial in list(tune_controller.get_live_trials()):
            spec, is_idle = state.get_spec(trial), trial in self._idle_since
            if spec and (is_idle or (trial.status in (Trial.PENDING, Trial.PAUSED) and trial not in state.reusing)):
                # A paused trial comes before pending ones, because only this method can make it pending again.
                ranks[trial] = (
                    not is_idle,
                    trial.status != Trial.PAUSED,
                    spec.trunk_key != self._last_trunk_key,
                    spec.priority,
                )
            elif not spec and trial.status == Trial.PAUSED:
                self._release_trial(tune_controller, trial)
        chosen = min(ranks, key=ranks.__getitem__, default=None)
        if idle := chosen if chosen in self._idle_since else next(iter(self._idle_since), None):
            expired = time.monotonic() - self._idle_since[idle] > IDLE_TIMEOUT_SECONDS
            if chosen or state.is_closed or (expired and not state.executor.has_private_cluster):
                self._release_trial(tune_controller, idle)
                if chosen and chosen.placement_group_factory == idle.placement_group_factory:
                    state.reusing.add(chosen)
        return chosen

    def _release_trial(self, tune_controller: Any, trial: Trial) -> None:
        state = self._state
        self._idle_since.pop(trial, None)
        state.actors.pop(trial, None)
        if not (
            state.get_spec(trial) or ((key := state.trial_ids.get(trial.trial_id)) and state.source.is_paused(key))
        ):
            tune_controller.stop_trial(trial)
        elif trial.status == Trial.RUNNING:
            tune_controller.pause_trial(trial, should_checkpoint=False)


class StageCallback(tune.Callback):
    """Reports the start of trials, and gives the driver its heartbeat."""

    def __init__(self, state: TunerState) -> None:
        self._state = state

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Report that a trial has an actor."""
        state = self._state
        state.actors[trial] = trial.temporary_state.ray_actor
        # The dashboard reads an actor's repr only once, so a reused actor shows its trial as the name of a task.
        state.actors[trial].get_config.options(name=str(trial)).remote()
        state.reusing.discard(trial)
        with state.stop_on_error():
            state.source.on_trial_start(state.trial_ids[trial.trial_id])

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Wait between stages, and call the heartbeat, which raises after an interruption or the loss of the lease."""
        state = self._state
        with state.stop_on_error():
            if state.error:  # Tune has caught it, as it does while it stops a trial.
                raise state.error
            state.advance_stage()
            if state.is_closed:
                return
            spec = None if state.actors or not trials else next(iter(state.source.runnable_trials.values()), None)
            state.executor.send_heartbeat(spec.request if spec else None)


def run_tuner(state: TunerState) -> None:
    """Train until `state` is closed, or until Ray ends the Tuner with a failure that is retried."""
    with tempfile.TemporaryDirectory(prefix="histotune-tune-", ignore_cleanup_errors=True) as storage_path:
        tuner = tune.Tuner(
            Trainable,
            tune_config=tune.TuneConfig(
                search_alg=StageSearcher(state),
                scheduler=RungScheduler(state),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config[CONTEXT_KEY].name,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=storage_path,
                verbose=0,
                callbacks=[StageCallback(state)],
                failure_config=tune.FailureConfig(max_failures=-1),  # The retry policy sets the limits.
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            tuner.fit()
        except Exception as error:
            if state.error is None and not state.is_closed:
                _handle_tuner_crash(state, error)
    if state.error:
        raise state.error


def _handle_tuner_crash(state: TunerState, error: Exception) -> None:
    """Tune ends all trials on an error of Ray's that it does not know, such as the memory monitor's kill."""
    if not isinstance(cause := error.__cause__, RayError):
        raise error
    failure = classify_exception(cause)
    # The message also lists the workers that were spared. An actor handle's repr ends with the actor's id.
    killed = "".join(re.findall(r"Selected to kill.*?worker ID", str(cause)))
    for trial, actor in state.actors.items():
        if not killed or repr(actor).split()[-1].rstrip(")") in killed:
            state.handle_failure(trial, failure)
