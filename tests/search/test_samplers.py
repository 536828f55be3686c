"""The random, TPE and Gaussian-process samplers, and the unit cube."""

import math
import statistics
import subprocess
import sys

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import parallel_search
from histotune.core.spaces import choice, integer, loguniform, uniform
from histotune.search import unit_cube
from histotune.search.samplers import SAMPLERS, cap_trial_count, propose_point

pytestmark = pytest.mark.filterwarnings("error")

GRID = {"lr": choice(1e-3, 3e-4, 1e-4, 5e-5, 1e-5), "batch_size": choice(10, 16, 32, 64)}
MIXED = {
    "lr": loguniform(1e-5, 1e-2),
    "gamma": uniform(0.5, 5),
    "epochs": integer(1, 9),
    "loss": choice("wce", "focal", "dice"),
    "depth": choice(None, 1.0),
    "weighted_focal": choice(True, False),
    "seed": choice(7),
}
all_searchers = pytest.mark.parametrize("searcher", SAMPLERS)
model_based_searchers = pytest.mark.parametrize("searcher", ["tpe", "gp"])


def score_learning_rate(point):
    return -abs(math.log10(point["lr"] / 3e-4))


def run_search(searcher, space, trials, score=score_learning_rate, seed=42):
    history = []
    for _ in range(cap_trial_count(space, trials)):
        point = propose_point(searcher, space, seed, trials, history)
        history.append((point, score(point)))
    return [point for point, _ in history]


@all_searchers
def test_points_are_seeded_builtin_typed_in_range_and_not_logged(searcher, capfd):
    points = run_search(searcher, MIXED, 6)
    assert points == run_search(searcher, MIXED, 6) != run_search(searcher, MIXED, 6, seed=43)
    for point in points:
        assert [type(point[name]) for name in ("lr", "gamma", "epochs", "weighted_focal")] == [float, float, int, bool]
        assert 1e-5 <= point["lr"] <= 1e-2 and 0.5 <= point["gamma"] <= 5 and 1 <= point["epochs"] <= 9
        assert all(point[name] in MIXED[name].values for name in ("loss", "depth", "seed"))
    assert capfd.readouterr() == ("", "")


@all_searchers
@pytest.mark.parametrize(
    "score", [score_learning_rate, lambda _: 0.7, lambda _: "diverged"], ids=["peak", "equal", "diverged"]
)
def test_finite_space_is_covered_without_repeats(searcher, score):
    space = {"lr": GRID["lr"], "epochs": integer(1, 2)}
    points = run_search(searcher, space, 50, score)
    assert len(points) == len({tuple(point.values()) for point in points}) == 10
    with pytest.raises(ValueError, match="All 10 points"):
        propose_point(searcher, space, 42, 50, [(point, 0.0) for point in points])


@all_searchers
@pytest.mark.parametrize("finish_index", [0, -1], ids=["oldest first", "newest first"])
def test_completion_order_does_not_change_points(searcher, finish_index):
    history = []
    while len(history) < 8:
        running = [index for index, (_, outcome) in enumerate(history) if outcome == "running"]
        if len(running) < 3 and (point := propose_point(searcher, GRID, 42, 8, history)):
            history.append((point, "running"))
        else:
            point = history[running[finish_index]][0]
            history[running[finish_index]] = (point, score_learning_rate(point))
    assert [point for point, _ in history] == run_search(searcher, GRID, 8)


@model_based_searchers
def test_round_depends_only_on_earlier_rounds(searcher):
    def run_rounds(get_outcome):
        history = []
        for index in range(13):
            if index in (5, 9):  # Five startup trials, then rounds of four.
                assert propose_point(searcher, GRID, 42, 13, [*history[:-1], (history[-1][0], "running")], 4) is None
                history = [(point, score_learning_rate(point)) for point, _ in history]
            point = propose_point(searcher, GRID, 42, 13, history, 4)
            history.append((point, get_outcome(point)))
        return [tuple(point.values()) for point, _ in history]

    points = run_rounds(lambda _: "running")
    assert points == run_rounds(score_learning_rate) and len(set(points)) == 13


def test_first_round_is_filled_with_random_points():
    history = [(point, "running") for point in run_search("random", GRID, 9)]
    assert propose_point("tpe", GRID, 42, 20, history[:7], 8) == history[7][0]
    assert propose_point("tpe", GRID, 42, 20, history[:8], 8) is None


@model_based_searchers
@pytest.mark.parametrize("side", [-1, 1])
def test_constant_liar_avoids_running_points(searcher, side):
    history = [({"x": x}, -abs(x - 0.5)) for x in (0.0, 0.1, 0.5, 0.9, 1.0)]
    history += [({"x": 0.5 + side * offset}, "running") for offset in (0.05, 0.1, 0.2, 0.3)]
    points = [propose_point(searcher, {"x": uniform(0, 1)}, seed, 20, history, 5) for seed in range(4)]
    assert all(side * (point["x"] - 0.5) < 0 for point in points)


def test_eight_rounds_of_tpe_reach_the_regret_of_32_sequential_trials():
    def compute_mean_regret(searcher, trial_count, parallel_trials):
        runs = [parallel_search.run_search("Hartmann 6", searcher, s, trial_count, parallel_trials) for s in range(8)]
        return statistics.mean(map(min, runs))

    assert compute_mean_regret("tpe", 64, 8) < compute_mean_regret("tpe", 32, 1) < compute_mean_regret("random", 64, 1)


@pytest.mark.parametrize(
    ("name", "minimizer"),
    [
        ("Branin", (math.pi, 2.275)),
        ("six-hump camel", (0.0898, -0.7126)),
        ("Hartmann 3", (0.114614, 0.555649, 0.852547)),
        ("Hartmann 6", (0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573)),
    ],
)
def test_benchmark_function_has_no_regret_at_its_minimizer(name, minimizer):
    assert parallel_search.FUNCTIONS[name][0](minimizer) == pytest.approx(0, abs=1e-5)


@model_based_searchers
@pytest.mark.parametrize(("trials", "start"), [(20, 5), (10, 5), (4, 2), (3, 2)])
def test_startup_points_are_random_and_only_model_based_points_wait(searcher, trials, start):
    history = [(point, "running") for point in run_search("random", GRID, trials, lambda _: "running")]
    assert [propose_point(searcher, GRID, 42, trials, history[:n]) for n in range(start)] == [
        p for p, _ in history[:start]
    ]
    assert propose_point(searcher, GRID, 42, trials, history[:start]) is None


@model_based_searchers
def test_model_based_points_beat_random_points(searcher):
    def compute_mean_late_score(name):
        runs = [run_search(name, {"lr": loguniform(1e-6, 1)}, 10, seed=seed) for seed in range(4)]
        return statistics.mean(score_learning_rate(point) for points in runs for point in points[5:])

    assert compute_mean_late_score(searcher) > compute_mean_late_score("random") + 0.3


@model_based_searchers
@pytest.mark.parametrize("bad_outcome", ["diverged", math.nan])
def test_divergence_ranks_below_every_score(searcher, bad_outcome):
    history = [({"x": x}, -50.0 if x < 0.5 else bad_outcome) for x in (0.95, 0.85, 0.75, 0.65, 0.55, 0.3, 0.2)]
    assert all(propose_point(searcher, {"x": uniform(0, 1)}, seed, 10, history)["x"] < 0.5 for seed in range(3))


def test_random_point_costs_one_draw(monkeypatch):
    draws, ask = [], optuna.Study.ask
    monkeypatch.setattr(optuna.Study, "ask", lambda *args: draws.append(1) or ask(*args))
    rates = [point["lr"] for point in run_search("random", {"lr": loguniform(1e-5, 1e-1)}, 300)]
    assert len(draws) == len(set(rates)) == 300
    assert 120 < sum(rate < 1e-3 for rate in rates) < 180


def test_wide_numeric_choices_use_log_scale():
    assert unit_cube.normalize_value(GRID["lr"], 1e-4) == pytest.approx(0.5)
    assert unit_cube.normalize_value(choice(64, 8, 16, 32), 16) == pytest.approx(1 / 3)
    assert unit_cube.normalize_value(choice(0, 10, 100), 10) == pytest.approx(0.1)
    assert unit_cube.normalize_value(choice(2, 3, 4), 3) == pytest.approx(0.5)


@given(st.lists(st.integers(-1000, 1000), min_size=2, max_size=8, unique=True))
def test_denormalize_inverts_normalize(values):
    for axis in (choice(*values), integer(min(values), max(values))):
        assert [unit_cube.denormalize_value(axis, unit_cube.normalize_value(axis, value)) for value in values] == values


def test_trial_count_is_capped_by_space_size():
    assert [cap_trial_count(GRID, 10), cap_trial_count(GRID, 30), cap_trial_count(MIXED, 30)] == [10, 20, 30]


def test_import_loads_no_search_library():
    code = "import sys, histotune.search.samplers; print({'optuna', 'bayes_opt', 'sklearn', 'ray'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
