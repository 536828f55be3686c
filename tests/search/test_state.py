"""Proposals and pruning decisions, on synthetic learning curves."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from histotune.core.custom_losses import own_loss
from histotune.core.recipes import Recipe
from histotune.core.records import Epoch, Summary, TrialRecord
from histotune.core.spaces import choice, uniform
from histotune.search import pruning
from histotune.search.parallelism import resolve_parallel_trials
from histotune.search.stages import SearchTask
from histotune.search.state import SearchState
from histotune.storage.run_directory import RunDirectory
from histotune.storage.run_state import RunState

SUMMARY = Summary(
    id="", study="", description="", status="running", started=0, settings={}, versions={}, metric="mcc", datasets=()
)


def make_record(recipe, epoch_count, status):
    scores = {"lr": 0, "train_loss": 0, "train_accuracy": 0, "val_loss": 1, "val_accuracy": 0, "seconds": 0, "ended": 0}
    epochs = tuple(Epoch(number=n, val_mcc=recipe.lambda_ * n, **scores) for n in range(1, epoch_count + 1))
    return TrialRecord(id="", recipe=recipe, status=status, started=0, epochs=epochs)


def simulate_search(directory, searcher, rng, trials=12, diverges=lambda recipe: False, parallel_trials=1):
    """Return each candidate's lambda, status and epoch count. Trials finish in random order."""
    run_state = RunState(RunDirectory(directory), SUMMARY, [])
    task = SearchTask(
        "search", "data", "net", Recipe(epochs=5), {"lambda": uniform(0, 1)}, searcher, trials, True, parallel_trials
    )
    state, running = SearchState(task, run_state, train_tile_count=100), []
    while (
        not state.is_finished
        or running
        or (running := [candidate for candidate in [state.resume_best_pruned_trial()] if candidate])
    ):
        running += iter(state.propose_candidate, None)
        for candidate, record, is_promoted in state.evaluate_rung():
            running += [candidate] * is_promoted
            candidate.record = None if is_promoted else make_record(record.recipe, len(record.epochs), "pruned")
        if running:
            candidate = running.pop(rng.randrange(len(running)))
            if rung := state.get_next_rung(candidate):
                assert state.pause_at_rung(candidate, make_record(candidate.recipe, rung, "running"))
            else:
                candidate.record = make_record(
                    candidate.recipe, 5, "diverged" if diverges(candidate.recipe) else "finished"
                )
    run_state.flush()
    return [
        (candidate.recipe.lambda_, candidate.record.status, len(candidate.record.epochs))
        for candidate in state.candidates
    ]


def test_quarter_of_trials_survives_each_rung(tmp_path):
    results = sorted(simulate_search(tmp_path, "random", random.Random(0), trials=20), reverse=True)
    assert [result[1:] for result in results] == [("finished", 5)] * 2 + [("pruned", 2)] * 3 + [("pruned", 1)] * 15


@pytest.mark.parametrize("searcher", ["random", "gp", "tpe"])
def test_completion_order_and_resume_do_not_change_search(tmp_path, searcher):
    first = simulate_search(tmp_path / "a", searcher, random.Random(0), trials=8)
    assert simulate_search(tmp_path / "b", searcher, random.Random(1), trials=8) == first
    assert simulate_search(tmp_path / "a", searcher, random.Random(2), trials=8) == first
    assert max(first)[1] == "finished" and min(first)[1] == "pruned"


@pytest.mark.parametrize("searcher", ["gp", "tpe"])
def test_completion_order_does_not_change_pruned_rounds(tmp_path, searcher):
    first, second, resumed = (
        simulate_search(tmp_path / name, searcher, random.Random(seed), trials=11, parallel_trials=3)
        for seed, name in enumerate("aba")
    )
    assert first == second == resumed != simulate_search(tmp_path / "c", searcher, random.Random(0), trials=11)


@pytest.mark.parametrize(
    ("trials", "requested", "slot_count", "expected"),
    [(40, None, 7, 3), (40, None, 64, 10), (40, None, 1, 1), (40, 16, 2, 16)],
)
def test_parallel_trials_fit_the_cluster_and_survive_a_resume(tmp_path, trials, requested, slot_count, expected):
    tasks = [SearchTask("search", "data", name, Recipe(), {}, "tpe", trials, False, requested) for name in "ab"]
    for count_slots in (lambda *_: slot_count, lambda *_: pytest.fail("A resume asked the cluster.")):
        run_state = RunState(RunDirectory(tmp_path), SUMMARY, [])
        resolved = resolve_parallel_trials(tasks, run_state, count_slots)
        assert [SearchState(task, run_state, 100).max_concurrency for task in resolved] == [expected] * 2
        run_state.flush()


def test_released_search_stays_sequential(tmp_path):
    run_state = RunState(RunDirectory(tmp_path), SUMMARY, [])
    run_state.append_to_decision({"lr": 0.1}, "points", "search", "data", "net")
    task = SearchTask("search", "data", "net", Recipe(), {"lr": uniform(0, 1)}, "tpe", 40)
    assert resolve_parallel_trials([task], run_state, lambda *_: 64)[0].parallel_trials == 1


def test_best_pruned_trial_resumes_when_survivors_diverge(tmp_path):
    _, second, third, *_ = sorted(simulate_search(tmp_path / "a", "random", random.Random(0)), reverse=True)
    results = simulate_search(
        tmp_path / "b", "random", random.Random(0), diverges=lambda recipe: recipe.lambda_ >= second[0]
    )
    assert third[1] == "pruned"
    assert [result[1] for result in sorted(results, reverse=True)[:4]] == ["diverged", "diverged", "finished", "pruned"]


@pytest.mark.parametrize(
    ("epochs", "tile_count", "rungs"),
    [(1, 99, []), (2, 99, [1]), (5, 3199, [1, 2]), (20, 99, [4, 8]), (1, 3200, [0.25]), (20, 3200, [0.25, 1, 2, 4, 8])],
)
def test_compute_rungs(epochs, tile_count, rungs):
    assert pruning.compute_rungs(epochs, tile_count) == rungs


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(-9, 0)), min_size=1, max_size=40))
def test_no_pruned_trial_outranks_a_survivor(ranking_keys):
    survivors = pruning.select_survivors(dict(enumerate(ranking_keys)))
    assert len(survivors) >= min(2, len(ranking_keys))
    assert all(
        key <= ranking_keys[survivor]
        for index, key in enumerate(ranking_keys)
        if index not in survivors
        for survivor in survivors
    )


def test_custom_loss_keeps_its_function_on_resume(tmp_path):
    def return_logits(logits, labels):
        return logits

    def return_labels(logits, labels):
        return labels

    losses = choice(own_loss(return_logits), own_loss(return_labels))
    for _ in range(2):
        run_state = RunState(RunDirectory(tmp_path), SUMMARY, [])
        state = SearchState(
            SearchTask("search", "data", "net", Recipe(), {"loss": losses}, "random", 2), run_state, 100
        )
        assert {candidate.recipe.loss.function(1, 2) for candidate in iter(state.propose_candidate, None)} == {1, 2}
        run_state.flush()
