"""Chooses how many trials a model-based search runs at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from histotune.search.stages import SearchTask, Task, make_selection_key
from histotune.storage.run_state import RunState

MIN_ROUNDS = 4
"""The minimum number of rounds under the default `parallel_trials`, so that most points are model-based."""


def resolve_parallel_trials(
    tasks: Sequence[Task], run_state: RunState, count_slots: Callable[[Sequence[SearchTask], int], int]
) -> list[Task]:
    """Return a stage's `tasks`, with `parallel_trials` set in each model-based search.

    The value is stored before the first proposal, so that a resume on other hardware proposes the same points.

    Args:
        tasks: The tasks that run concurrently. Their searches share the cluster equally.
        run_state: Stores the decisions.
        count_slots: Returns how many trials of the given searches fit on the cluster, given how many could run at
            once. It needs Ray, so it is called only for a new search that could run several trials.
    """
    searches = [task for task in tasks if isinstance(task, SearchTask)]

    def get_limit(search: SearchTask) -> int:
        return search.parallel_trials or max(1, search.trials // MIN_ROUNDS)

    @cache
    def count_slots_per_search() -> int:
        return max(1, count_slots(searches, sum(map(get_limit, searches))) // len(searches))

    def choose_count(search: SearchTask, key: tuple[str, ...]) -> int:
        if run_state.get_decision("points", *key):  # The search began in histotune 0.2, which was sequential.
            return 1
        limit = min(get_limit(search), search.trials)
        return limit if search.parallel_trials or limit == 1 else min(limit, count_slots_per_search())

    def resolve_task(task: Task) -> Task:
        if not (isinstance(task, SearchTask) and task.is_model_based):
            return task
        key = make_selection_key(task.stage, task.dataset, task.name)
        count = run_state.get_or_record(("parallel trials", *key), partial(choose_count, task, key), flush=False)
        return replace(task, parallel_trials=count)

    return list(map(resolve_task, tasks))
