"""Runs the tasks of a stage. A trial that has a stored result is read and not trained, so resuming is running again."""

import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from histotune.core.records import FIRST_RUNG_EPOCH_FRACTION, TERMINAL_STATUSES, TrialRecord, TrialStatus
from histotune.evaluation.context import StudyContext
from histotune.execution.resources import ResourceRequest
from histotune.execution.trial_source import TrialSpec
from histotune.search.stages import Candidate, SearchTask, make_placeholder_candidates
from histotune.search.state import SearchState

if TYPE_CHECKING:
    from histotune.execution.failures import JobFailure


class StageRunner:
    """Advances a stage's searches as results arrive, and tells the Tuner which trials must train.

    Earlier searches have priority, so that few trunk caches exist at once.

    Args:
        searches: The state of each task.
        context: The study.
        failed_trials: The trials that have failed under this driver. Those of an earlier driver are retried.
    """

    def __init__(self, searches: Sequence[SearchState], context: StudyContext, failed_trials: set[str]) -> None:
        self._searches, self._failed_trials = searches, failed_trials
        self._run_state, self._executor = context.run_state, context.executor
        self._factory, self._progress = context.trial_factory, context.progress
        self.runnable_trials: dict[str, TrialSpec] = {}
        self._positions: dict[Candidate, tuple[int, int]] = {}
        """The index of each candidate's search, and its number there."""
        self._candidates: defaultdict[str, set[Candidate]] = defaultdict(set)
        """By trial id. Candidates with equal recipes share a trial."""
        self._waiting: defaultdict[str, list[Candidate]] = defaultdict(list)
        """The candidates that need another epoch of each trial."""
        self._changed_trial_ids: list[str] = []
        """The trials that may have entered or left `_waiting` since `runnable_trials` was updated."""
        self._trained: set[Candidate] = set()
        self._trunk_users: defaultdict[str, set[int]] = defaultdict(set)
        """The indices of the searches that use each trunk cache."""
        self._logged_statuses = {None, "on"}
        self._logged_cache_warnings = {""}

    def run_stage(self) -> None:
        """Run until every candidate has a record."""
        self._progress.on_stage_start([search.task for search in self._searches])
        for index in range(len(self._searches)):
            self._advance_search(index)
        self._update_runnable_trials()
        if self.runnable_trials:
            self._executor.run_trials(self)
            self._executor.release_trunk_caches(self._executor.trunk_keys)  # An idle actor may have held one.

    def is_paused(self, trial_id: str) -> bool:
        """See `TrialSource`."""
        return any(candidate.record is None for candidate in self._candidates[trial_id])

    def on_trial_start(self, trial_id: str) -> None:
        """See `TrialSource`."""
        self._progress.on_trial_start(self._waiting[trial_id][0], self._run_state.get_trial_record(trial_id))
        for candidate in self._waiting[trial_id]:
            self._write_row(candidate, "running")
        self._run_state.flush()

    def on_trial_result(self, record: TrialRecord) -> None:
        """See `TrialSource`."""
        self._progress.on_epoch_end(self._waiting[record.id][0], record)
        for key, subject in {"cuda_graphs": "CUDA graphs are", "compilation": "compilation is"}.items():
            if (status := record.hardware.get(key)) not in self._logged_statuses:
                self._logged_statuses.add(status)
                self._progress.print_message(f"  {self.runnable_trials[record.id].name}: {subject} {status}.")
        if (warning := record.hardware.get("cache_warning", "")) not in self._logged_cache_warnings:
            self._logged_cache_warnings.add(warning)
            self._progress.print_message(f"  {warning}")
        self._reschedule_trial(record)

    def on_trial_failure(self, trial_id: str, failure: "JobFailure") -> None:
        """See `TrialSource`."""
        directory, recipe = self._run_state.directory, self._waiting[trial_id][0].recipe
        record = directory.read_trial_record(trial_id)
        record = record or TrialRecord(id=trial_id, recipe=recipe, status="running", started=time.time())
        if record.status not in TERMINAL_STATUSES:
            directory.write_file(f"trials/{trial_id}/error.txt", (failure.details or failure.message).encode())
            directory.write_trial_record(record := replace(record, status="failed", error=failure.message))
            self._failed_trials.add(trial_id)
        self._reschedule_trial(record)

    def _reschedule_trial(self, record: TrialRecord) -> None:
        self._run_state.cache_trial_record(record)
        candidates = self._waiting.pop(record.id)
        for candidate in candidates:
            self._schedule_candidate(candidate)
        if candidates == self._waiting.get(record.id):  # The trial just continues.
            return
        self._changed_trial_ids.append(record.id)
        for candidate in candidates:
            self._advance_search(self._positions[candidate][0])
        self._update_runnable_trials()
        if finished_keys := [
            key for key, users in self._trunk_users.items() if all(self._searches[user].is_finished for user in users)
        ]:
            self._executor.release_trunk_caches(self._executor.trunk_keys.intersection(finished_keys))
        for key in finished_keys:
            del self._trunk_users[key]

    def _advance_search(self, index: int) -> None:
        """Propose candidates and decide rungs, until the search needs further results."""
        search = self._searches[index]
        while True:
            if candidate := search.propose_candidate() or search.resume_best_pruned_trial():
                self._positions.setdefault(candidate, (index, len(search.candidates)))
                self._schedule_candidate(candidate)
            elif decisions := search.evaluate_rung():
                for candidate, record, is_promoted in decisions:
                    self._schedule_candidate(candidate) if is_promoted else self._prune_candidate(candidate, record)
            else:
                return

    def _schedule_candidate(self, candidate: Candidate) -> None:
        """Pause or finalize the candidate if its trial's record allows that, and otherwise wait for an epoch."""
        index, trial_id = self._positions[candidate][0], self._factory.get_trial_id(candidate)
        search, record = self._searches[index], self._run_state.get_trial_record(trial_id)
        self._candidates[trial_id].add(candidate)
        if record and search.pause_at_rung(candidate, record):
            self._progress.on_trial_pause(candidate, record)
            return
        if trial_id not in self._waiting:
            is_abandoned = search.is_decided or trial_id in self._failed_trials
            if record and (record.status in TERMINAL_STATUSES or (record.status == "failed" and is_abandoned)):
                self._finalize_candidate(candidate, record)
                return
            self._trained.add(candidate)
        self._waiting[trial_id].append(candidate)
        self._changed_trial_ids.append(trial_id)
        self._trunk_users[self._factory.get_trunk_key(candidate)].add(index)

    def _prune_candidate(self, candidate: Candidate, record: TrialRecord) -> None:
        record = replace(record, status="pruned", error=None)
        stored = self._run_state.get_trial_record(record.id)
        if stored and stored.status == "running" and record.id not in self._waiting:  # No baseline needs the trial.
            self._run_state.directory.write_trial_record(record := replace(record, checkpoint=None))
            self._run_state.directory.remove_checkpoints(record.id)
            self._run_state.cache_trial_record(record)
        # An earlier revision or a baseline may have trained the trial beyond this rung.
        rung = self._searches[self._positions[candidate][0]].get_next_rung(candidate) or 0
        self._finalize_candidate(candidate, replace(record, epochs=record.epochs[: int(rung)]))

    def _finalize_candidate(self, candidate: Candidate, record: TrialRecord) -> None:
        candidate.record = record
        self._write_row(candidate, record.status)
        self._progress.on_trial_end(candidate, trained=candidate in self._trained)

    def _write_row(self, candidate: Candidate, status: TrialStatus) -> None:
        position = self._positions[candidate]
        pruned_after = self._searches[position[0]].get_next_rung(candidate) if status == "pruned" else None
        row = candidate.make_trial_row(self._factory.get_trial_id(candidate), status, pruned_after)
        self._run_state.upsert_trial_row(row, position)

    def _update_runnable_trials(self) -> None:
        self._run_state.flush()  # Decisions are stored before any trial acts on them.
        for trial_id in self._changed_trial_ids:
            if trial_id not in self._waiting:
                self.runnable_trials.pop(trial_id, None)
            elif trial_id not in self.runnable_trials:
                self.runnable_trials[trial_id] = self._make_spec(self._waiting[trial_id][0])
        self._changed_trial_ids.clear()

    def _make_spec(self, candidate: Candidate) -> TrialSpec:
        index, number = self._positions[candidate]
        trunk_key, first_rung = self._factory.get_trunk_key(candidate), self._searches[index].get_next_rung(candidate)
        if candidate.recipe.depth is not None:
            self._executor.trunk_keys.add(trunk_key)
        hyperparameters = {"model": candidate.recipe.model} | candidate.get_hyperparameters()
        return TrialSpec(
            name=f"{candidate.stage}: {candidate.name}"
            + f" on {candidate.dataset}" * (len(self._factory.datasets) > 1),
            hyperparameters={"seconds" if name == "allowance" else name: v for name, v in hyperparameters.items()},
            job=self._factory.make_train_job(
                candidate, task=self._searches[index].task, partial_epoch_first=first_rung == FIRST_RUNG_EPOCH_FRACTION
            ),
            request=self._request,
            trunk_key=trunk_key,
            priority=(min(self._trunk_users[trunk_key]), index, number),
        )

    @functools.cached_property
    def _request(self) -> ResourceRequest:
        """Computed from all the stage's trials, not from the remaining ones, so that a resume gets the same."""
        # Baselines are not counted: they end long before their searches, and would leave their cores idle.
        searches = [search for search in self._searches if isinstance(search.task, SearchTask)] or self._searches
        concurrency = sum(search.max_concurrency for search in searches)
        placeholders = [c for search in self._searches for c in make_placeholder_candidates(search.task)]
        # Stages that run together may have started one after the other, under `--stages` or in histotune 0.2.
        keys = [("threads", *search.key) for search in self._searches]
        stored_threads = next(filter(None, (self._run_state.get_decision(*key) for key in reversed(keys))), None)
        memory_bytes = self._factory.estimate_memory_bytes(placeholders)
        host_memory_bytes = self._factory.estimate_host_memory_bytes(placeholders)
        request = self._executor.compute_resource_request(concurrency, memory_bytes, stored_threads, host_memory_bytes)
        # A search shares its cores among many short runs, and a timed trial's length is planned for this request.
        is_fixed = not any(candidate.number or candidate.recipe.seconds for candidate in placeholders)
        if is_fixed and not stored_threads:
            request = self._executor.balance_request(request, len({(c.dataset, c.recipe) for c in placeholders}))
        self._run_state.get_or_record(keys[0], lambda: request.threads)  # A resume may find other nodes.
        return self._executor.match_idle_actors(request, len(placeholders))
