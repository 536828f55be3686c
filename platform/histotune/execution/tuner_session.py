"""Keeps one Tuner, and with it the actors, from one stage to the next.

Actors end with their Tuner, and `Tuner.fit` returns only at its end. It therefore runs in a thread of its own, which
alternates with the study's thread like a coroutine: one of the two always waits for the other.
"""

import contextlib
import queue
import threading
from typing import TYPE_CHECKING, Any

import ray

from histotune.execution.resources import ResourceRequest
from histotune.execution.trainable import CONTEXT_KEY
from histotune.execution.trial_source import TrialSource
from histotune.execution.tuning import TunerState, run_tuner

if TYPE_CHECKING:
    from histotune.execution.executor import JobExecutor

ACTOR_TIMEOUT_SECONDS = 30
"""The longest wait for idle actors to release their trials, or to stop."""


class TunerSession:
    """A Tuner that is suspended between stages."""

    def __init__(self, executor: "JobExecutor") -> None:
        self._executor = executor
        self._state: TunerState | None = None
        self._sources: queue.SimpleQueue[TrialSource | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_tuners, name="Tuner", daemon=True)
        self._thread.start()

    def _run_tuners(self) -> None:
        try:
            source = self._sources.get()
            while source:  # Another Tuner follows only if Ray's memory monitor has ended one.
                self._state = TunerState(source, self._executor, self._wait_for_next_stage)
                run_tuner(self._state)
                source = None if self._state.is_closed else self._state.source
                if source and not source.runnable_trials:
                    self._state = None
                    source = self._wait_for_next_stage()
        except BaseException as error:
            self._outcomes.put(error)

    def _wait_for_next_stage(self) -> TrialSource | None:
        self._outcomes.put(None)
        return self._sources.get()

    def _wait_for_outcome(self) -> BaseException | None:
        while True:
            with contextlib.suppress(queue.Empty):  # A signal that another thread receives would not end the wait.
                return self._outcomes.get(timeout=0.2)

    def run_stage(self, source: TrialSource) -> None:
        """Resume the Tuner until `source` has no runnable trial. After an exception, call `close`."""
        try:
            self._sources.put(source)
            if error := self._wait_for_outcome():
                raise error
        except BaseException as cause:
            if self._state:  # After an interruption of this thread, the Tuner is still running.
                self._state.error = self._state.error or cause
            raise
        # A trial that was pruned on its actor still holds its network and its trunk cache.
        calls = [actor.cleanup.remote() for actor in self.get_idle_actors()]
        ray.wait(calls, num_returns=len(calls), timeout=ACTOR_TIMEOUT_SECONDS)

    def get_idle_actors(self) -> dict[Any, ResourceRequest]:
        """Return the actors that the last stage has left, with their resources."""
        actors = self._state.actors if self._state else {}
        return {actor: trial.config[CONTEXT_KEY].request for trial, actor in actors.items()}

    def close(self) -> None:
        """End the Tuner and its actors, which returns their resources to the cluster."""
        self._sources.put(None)
        self._thread.join(ACTOR_TIMEOUT_SECONDS)
