"""The state of one task: its proposed candidates and their progress through the pruning rungs."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

from histotune.core.recipes import Point, Recipe
from histotune.core.records import TrialRecord, TrialRow
from histotune.core.spaces import Choice
from histotune.search import pruning, unit_cube
from histotune.search.samplers import TrialOutcome, must_wait, propose_point, propose_random_point
from histotune.search.stages import Candidate, FixedRecipesTask, SearchTask, Task, make_selection_key
from histotune.storage.run_state import RunState


class SearchState:
    """Proposes a task's candidates and promotes or prunes them. Each decision is recorded, and replayed on resume.

    Args:
        task: The search, or the fixed recipes.
        run_state: Stores the decisions. The caller must flush it before it acts on one.
        train_tile_count: The size of the training split, which determines the rungs.
        baseline_recipes: Recipes that are never pruned, because a baseline trains them to the end anyway.

    Attributes:
        key: The decision key of the task's winner.
        candidates: The candidates proposed so far, in order.
    """

    def __init__(
        self, task: Task, run_state: RunState, train_tile_count: int, baseline_recipes: Collection[Recipe] = ()
    ) -> None:
        self.task, self._run_state, self._metric = task, run_state, run_state.summary.metric
        self._train_tile_count, self._baseline_recipes = train_tile_count, baseline_recipes
        self.trial_count = len(task.recipes) if isinstance(task, FixedRecipesTask) else task.trials
        self.key = make_selection_key(task.stage, task.dataset, "" if isinstance(task, FixedRecipesTask) else task.name)
        self.candidates: list[Candidate] = []
        self._tried_points: set[unit_cube.PointValues] = set()
        self._remaining_rungs: dict[Candidate, list[float]] = {}
        self._paused: dict[Candidate, TrialRecord] = {}
        self._rung_results: defaultdict[float, dict[Candidate, pruning.RankingKey]] = defaultdict(dict)

    @property
    def max_concurrency(self) -> int:
        """The number of trials to size resources for, which is one round in a model-based search."""
        if isinstance(self.task, SearchTask) and self.task.is_model_based:
            return self.task.parallel_trials or 1
        return self.trial_count

    @property
    def is_finished(self) -> bool:
        """Whether all candidates have been proposed and have a final record."""
        # The latest candidates are the last to finish, so starting there avoids a full scan after each trial.
        return len(self.candidates) == self.trial_count and all(c.record for c in reversed(self.candidates))

    @property
    def is_decided(self) -> bool:
        """Whether the winner is recorded, after which no result of the task may change."""
        return self._run_state.get_decision("winner", *self.key) is not None

    def _get_pruning_result(self, candidate: Candidate) -> tuple[float, pruning.RankingKey]:
        """Return the rung at which `candidate` was pruned, and its ranking key there."""
        rung = self._remaining_rungs[candidate][0]
        return rung, self._rung_results[rung][candidate]

    def _get_outcome(self, candidate: Candidate) -> TrialOutcome:
        if candidate.record is None:
            return "running"
        if candidate.record.status == "pruned":
            return self._get_pruning_result(candidate)[1][0]
        return candidate.best_epoch.get_ranking_key(self._metric)[0] if candidate.best_epoch else "diverged"

    def _sample_point(self, search: SearchTask, recorded: Point | None) -> Point | None:
        """Return the `recorded` point or else a new one, or None if the sampler must wait for running trials."""
        space, seed, parallel_trials = search.space, search.recipe.seed, search.parallel_trials or 1
        history = [(c.point, self._get_outcome(c)) for c in self.candidates] if search.is_model_based else []
        # A recorded point waits like a new one, so that a resumed search compares the same trials at each rung.
        if must_wait(search.searcher, space, search.trials, history, parallel_trials):
            return None
        if recorded is not None:
            return recorded
        if search.is_model_based:
            return propose_point(search.searcher, space, seed, search.trials, history, parallel_trials)
        return propose_random_point(space, seed, len(self.candidates), self._tried_points)

    def _get_next_point(self, search: SearchTask) -> Point | None:
        points: list[Point] = self._run_state.get_decision("points", *self.key) or []
        index = len(self.candidates)
        if (point := self._sample_point(search, points[index] if index < len(points) else None)) is None:
            return None
        if index == len(points):
            self._run_state.append_to_decision(point, "points", *self.key)
        self._tried_points.add(unit_cube.get_point_values(search.space, point))
        # A recorded custom loss is a plain string. The equal value on the axis also carries the function.
        choices = {value: value for axis in search.space.values() if isinstance(axis, Choice) for value in axis.values}
        return {name: choices[value] if isinstance(value, str) else value for name, value in point.items()}

    def _compute_rungs(self, search: SearchTask, recipe: Recipe) -> list[float]:
        # A timed epoch is not a pass over the training split, so it gets the rungs of small data.
        tile_count = self._train_tile_count if recipe.seconds is None else 0
        return pruning.compute_rungs(recipe.epochs, tile_count) if search.prune else []

    def _get_rung_key(self, number: int, rung: float) -> tuple[str, ...]:
        return "goes on", *self.key, f"#{number} after {rung:g}"

    def adopt_trials(self, trials: Sequence[tuple[Point, TrialRow]]) -> None:
        """Record earlier trials as the first points, with their pruning decisions, so that none is trained again."""
        for number, (point, row) in enumerate(trials, 1):
            self._run_state.append_to_decision(point, "points", *self.key)
            if row.status in ("finished", "pruned"):
                self._record_pruning(number, point, row.pruned_after)

    def _record_pruning(self, number: int, point: Point, pruned_after: float | None) -> None:
        """Record that trial `number` passes every rung before `pruned_after`, or every rung if that is None."""
        assert isinstance(self.task, SearchTask)
        for rung in self._compute_rungs(self.task, self.task.make_candidate(point, number).recipe):
            self._run_state.set_decision(pruned_after is None or rung < pruned_after, *self._get_rung_key(number, rung))

    def propose_candidate(self) -> Candidate | None:
        """Return the next candidate, or None if all are proposed or the sampler must wait for running trials."""
        task, index = self.task, len(self.candidates)
        if index == self.trial_count:
            return None
        if isinstance(task, FixedRecipesTask):
            candidate = task.make_candidate(list(task.recipes)[index])
        elif (point := self._get_next_point(task)) is None:
            return None
        else:
            candidate = task.make_candidate(point, index + 1)
            self._remaining_rungs[candidate] = self._compute_rungs(task, candidate.recipe)
        self.candidates.append(candidate)
        return candidate

    def get_next_rung(self, candidate: Candidate) -> float | None:
        """Return the epoch at which `candidate` must pause, or None if it may train to the end."""
        return next(iter(self._remaining_rungs.get(candidate, ())), None)

    def pause_at_rung(self, candidate: Candidate, record: TrialRecord) -> bool:
        """Pause `candidate` if `record` has reached its next rung, and return whether it has."""
        rung = self.get_next_rung(candidate)
        if rung is None or (record.status == "finished" and len(record.epochs) <= rung):
            return False
        if ranking_key := pruning.get_ranking_key_at_rung(record, rung, self._metric):
            self._rung_results[rung][candidate], self._paused[candidate] = ranking_key, record
        return ranking_key is not None

    def evaluate_rung(self) -> list[tuple[Candidate, TrialRecord, bool]]:
        """Return `(candidate, record, is_promoted)` for the lowest rung, or nothing while a candidate is training."""
        if not self._paused or not all(c.record or c in self._paused for c in reversed(self.candidates)):
            return []
        rung = min(self._remaining_rungs[candidate][0] for candidate in self._paused)
        results = self._rung_results[rung]
        results = {candidate: results[candidate] for candidate in self.candidates if candidate in results}
        survivors, decisions = pruning.select_survivors(results), []
        for candidate in results:
            if candidate in self._paused and self._remaining_rungs[candidate][0] == rung:
                key = self._get_rung_key(candidate.number, rung)
                decide = partial(bool, candidate in survivors or candidate.recipe in self._baseline_recipes)
                if is_promoted := self._run_state.get_or_record(key, decide, flush=False):
                    self._remaining_rungs[candidate].pop(0)
                decisions.append((candidate, self._paused.pop(candidate), is_promoted))
        return decisions

    def resume_best_pruned_trial(self) -> Candidate | None:
        """If every survivor diverged or failed, return the best pruned candidate, which then trains to the end."""
        if not self.is_finished:
            return None
        pruned = [
            candidate for candidate in self.candidates if candidate.record and candidate.record.status == "pruned"
        ]
        if not pruned or any(candidate.best_epoch for candidate in self.candidates):
            return None
        best = max(pruned, key=self._get_pruning_result)
        best.record, self._remaining_rungs[best] = None, []
        return best
