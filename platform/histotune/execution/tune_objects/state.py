"""The state of a search whose points come from a Tune searcher, or whose trials a Tune scheduler prunes."""

from collections.abc import Collection
from functools import partial

from ray.tune.experiment import Trial

from histotune.core.errors import HistotuneError
from histotune.core.recipes import Point, Recipe
from histotune.core.records import TERMINAL_STATUSES, TrialRecord
from histotune.execution.tune_objects.results import make_result
from histotune.execution.tune_objects.scheduler import ScheduledTrial, SchedulerAdapter
from histotune.execution.tune_objects.searcher import SearcherAdapter
from histotune.search.stages import Candidate, SearchTask
from histotune.search.state import SearchState
from histotune.storage.run_state import RunState


class TuneSearchState(SearchState):
    """Reports results to Tune objects as they arrive, so its decisions depend on the order in which trials finish.

    On a resume the objects receive the recorded results again, but the recorded points and stops override what they
    decide, and a finished trial is never pruned. With a scheduler, each epoch but the last is a rung.
    """

    def __init__(
        self, task: SearchTask, run_state: RunState, train_tile_count: int, baseline_recipes: Collection[Recipe] = ()
    ) -> None:
        super().__init__(task, run_state, train_tile_count, baseline_recipes)
        searcher, scheduler, metric = task.tune_searcher, task.tune_scheduler, self._metric
        self._searcher = None if searcher is None else SearcherAdapter(searcher, task.space, metric, task.trials)
        self._scheduler = None if scheduler is None else SchedulerAdapter(scheduler, metric)
        self._unreported: list[Candidate] = []
        """The candidates whose end has not been reported."""
        self._trials: dict[Candidate, ScheduledTrial] = {}

    def _is_suspended(self, candidate: Candidate) -> bool:
        """Return whether `candidate` is at a rung, and the scheduler keeps it there."""
        return candidate in self._paused and bool(self._trials) and self._trials[candidate].status == Trial.PAUSED

    def _report_end(self, candidate: Candidate, record: TrialRecord) -> None:
        if self._scheduler:
            trial = self._trials[candidate]
            if record.status == "finished":
                trial.last_result = make_result(record, record.epochs[-1])
            end_trial = self._scheduler.stop_trial if candidate.best_epoch else self._scheduler.fail_trial
            end_trial(trial)
        if self._searcher:
            self._searcher.report_trial(candidate.number, candidate.point, record)

    def _report_progress(self) -> None:
        for candidate in list(self._unreported):
            if candidate.record:
                self._unreported.remove(candidate)
                self._report_end(candidate, candidate.record)
            elif self._scheduler and candidate in self._paused:
                trial, epoch_number = self._trials[candidate], int(self._remaining_rungs[candidate][0])
                if trial.status == Trial.RUNNING and trial.last_result.get("epoch") != epoch_number:
                    record = self._paused[candidate]
                    result = make_result(record, record.epochs[epoch_number - 1])
                    self._scheduler.report_result(trial, result, candidate.point)
        if self._scheduler:
            self._scheduler.resume_chosen_trials()

    def _sample_point(self, search: SearchTask, recorded: Point | None) -> Point | None:
        if self._searcher is None:
            return super()._sample_point(search, recorded)
        self._report_progress()
        if sum(not self._is_suspended(candidate) for candidate in self._unreported) >= self.max_concurrency:
            return None
        if (point := self._searcher.suggest_point(len(self.candidates) + 1, recorded)) is not None:
            return point
        if self._searcher.is_exhausted and self.candidates:
            self.trial_count = len(self.candidates)
        elif not self._unreported and recorded is None:
            raise HistotuneError(f"{search.searcher} suggested no point, although no trial of its search is running.")
        return None if self._unreported else recorded

    def _compute_rungs(self, search: SearchTask, recipe: Recipe) -> list[float]:
        return list(range(1, recipe.epochs)) if self._scheduler else super()._compute_rungs(search, recipe)

    def propose_candidate(self) -> Candidate | None:
        """See `SearchState`."""
        if candidate := super().propose_candidate():
            self._unreported.append(candidate)
            if self._scheduler:
                self._trials[candidate] = self._scheduler.add_trial(candidate.number, candidate.point)
        return candidate

    def _record_pruning(self, number: int, point: Point, pruned_after: float | None) -> None:
        if self._scheduler is None:
            super()._record_pruning(number, point, pruned_after)
        elif pruned_after:
            self._run_state.set_decision(pruned_after, "stopped after", *self.key, f"#{number}")

    def _should_prune(self, candidate: Candidate, record: TrialRecord) -> bool:
        key, rung = ("stopped after", *self.key, f"#{candidate.number}"), self._remaining_rungs[candidate][0]
        is_exempt = record.status in TERMINAL_STATUSES or candidate.recipe in self._baseline_recipes
        if self._trials[candidate].is_finished() and not is_exempt:
            self._run_state.get_or_record(key, partial(int, rung))
        return bool(self._run_state.get_decision(*key) == rung)

    def evaluate_rung(self) -> list[tuple[Candidate, TrialRecord, bool]]:
        """Return `(candidate, record, is_promoted)` for each paused candidate on which the scheduler has decided."""
        self._report_progress()
        if self._scheduler is None:
            return super().evaluate_rung()
        if all(map(self._is_suspended, self._unreported)):  # No further result can make the scheduler resume one.
            for candidate in self._unreported:
                self._trials[candidate].status = Trial.RUNNING
        decisions = []
        for candidate, record in list(self._paused.items()):
            if is_pruned := self._should_prune(candidate, record):
                self._scheduler.stop_trial(self._trials[candidate])
            elif self._is_suspended(candidate):
                continue
            else:
                self._remaining_rungs[candidate].pop(0)
            decisions.append((candidate, self._paused.pop(candidate), not is_pruned))
        return decisions
