"""Real Ray Tune distributions, searchers and schedulers in `Run.search`."""

import csv
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from ray import tune
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from ray.tune.search.optuna import OptunaSearch

from histotune import HistotuneError, InputError, Recipe, Settings, choice, integer, launch, loguniform, uniform
from histotune.core.records import Epoch, Summary, TrialRecord
from histotune.core.spaces import contains_value
from histotune.execution.tune_objects.spaces import make_domain
from histotune.execution.tune_objects.state import TuneSearchState
from histotune.storage.run_directory import RunDirectory
from histotune.storage.run_state import RunState
from histotune.study.definition import Study
from histotune.study.planner import plan_study

EPOCHS = 9
SUMMARY = Summary(
    id="", study="", description="", status="running", started=0, settings={}, versions={}, metric="mcc", datasets=()
)
SCHEDULERS = {
    "asha": lambda: schedulers.ASHAScheduler(max_t=EPOCHS, reduction_factor=2),
    "asha on loss": lambda: schedulers.ASHAScheduler(metric="val_loss", reduction_factor=2),
    "median": lambda: schedulers.MedianStoppingRule(grace_period=2, min_samples_required=2),
    "hyperband": lambda: schedulers.HyperBandScheduler(max_t=EPOCHS),
}


def plan_search(space=None, settings=None, **arguments):
    def study(run, args):
        space_or_default = space or {"lambda": tune.uniform(0, 1)}
        run.search("search", Recipe(loss="hybrid", epochs=EPOCHS), space_or_default, **{"trials": 12, **arguments})

    return plan_study(Study.from_function(study, "mcc", False), settings or Settings(), [["data"]]).tasks[0]


def train_epoch(recipe, record):
    """Return the record after another epoch. A higher lambda is better, and a pruned trial starts again."""
    epochs = record.epochs if record and record.status == "running" else ()
    scores = {"lr": 0, "train_loss": 0, "train_accuracy": 0, "val_accuracy": 0, "seconds": 1, "ended": 0}
    epochs += (Epoch(number=len(epochs) + 1, val_mcc=recipe.lambda_, val_loss=1 - recipe.lambda_, **scores),)
    status = "finished" if len(epochs) == EPOCHS else "running"
    return TrialRecord(id="", recipe=recipe, status=status, started=0, epochs=epochs)


def simulate_search(directory, task, records, seed=0, epoch_limit=math.inf):
    """Drive a search as `StageRunner` does, on the trial `records` by recipe. Return its candidates and epoch count."""
    run_state, rng = RunState(RunDirectory(directory), SUMMARY, []), random.Random(seed)
    state, waiting, epoch_count = TuneSearchState(task, run_state, 100), [], 0

    def schedule_candidate(candidate):
        record = records.get(candidate.recipe)
        if record and state.pause_at_rung(candidate, record):
            return
        if record and record.status == "finished":
            candidate.record = record
        else:
            waiting.append(candidate)

    while True:
        if candidate := state.propose_candidate() or state.resume_best_pruned_trial():
            schedule_candidate(candidate)
        elif decisions := state.evaluate_rung():
            for candidate, record, is_promoted in decisions:
                if is_promoted:
                    schedule_candidate(candidate)
                else:
                    candidate.record = records[candidate.recipe] = replace(record, status="pruned")
        elif waiting and epoch_count < epoch_limit:
            candidate, epoch_count = waiting.pop(rng.randrange(len(waiting))), epoch_count + 1
            records[candidate.recipe] = train_epoch(candidate.recipe, records.get(candidate.recipe))
            schedule_candidate(candidate)
        else:
            assert waiting or state.is_finished
            run_state.flush()
            return state.candidates, epoch_count


def list_outcomes(candidates):
    return [(c.recipe.lambda_, c.record.status, len(c.record.epochs)) for c in candidates]


class ListSearcher(Searcher):
    def __init__(self, *configs):
        super().__init__()
        self.configs = list(configs)

    def suggest(self, trial_id):
        return self.configs.pop(0) if self.configs else Searcher.FINISHED

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (tune.loguniform(1e-5, 1e-2), loguniform(1e-5, 1e-2)),
        (tune.uniform(0, 1), uniform(0, 1)),
        (tune.randint(2, 6), integer(2, 5)),
        (tune.randint(2, 3), choice(2)),
        (tune.qrandint(2, 6), integer(2, 5)),
        (tune.qrandint(6, 32, 8), choice(8, 16, 24, 32)),
        (tune.quniform(0.25, 1, 0.25), choice(0.25, 0.5, 0.75, 1.0)),
        (tune.choice(np.array([8, 16])), choice(8, 16)),
    ],
)
def test_tune_distribution_has_the_values_that_tune_samples(domain, expected):
    name = "lr" if isinstance(domain.sample(), float) else "batch_size"
    assert plan_search({name: domain}).space == {name: expected}
    samples, converted = ({*map(float, d.sample(size=300, random_state=0))} for d in (domain, make_domain(expected)))
    assert samples == converted or (len(samples) == 300 and all(contains_value(expected, x) for x in samples))


def test_list_and_decimal_steps_become_choices():
    space = plan_search({"batch_size": [16, 32], "dropout": tune.quniform(0.1, 0.3, 0.1)}).space
    assert space == {"batch_size": choice(16, 32), "dropout": choice(0.1, 0.2, 0.3)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {"lr": tune.randn()}}, "axis 'lr': it must be a list"),
        ({"space": {"lr": tune.sample_from(lambda: 1)}}, "axis 'lr': it must be a list"),
        ({"space": {"lr": (1e-5, 1e-3)}}, "axis 'lr': it must be a list"),
        ({"space": {"lr": tune.grid_search([1e-3])}}, "Run.grid"),
        (
            {"scheduler": schedulers.PopulationBasedTraining(hyperparam_mutations={"lr": [1e-3]})},
            "changes the hyperparameters.*make_trainable",
        ),
        ({"scheduler": schedulers.ResourceChangingScheduler()}, "make_trainable"),
        ({"scheduler": schedulers.ASHAScheduler}, "must be an instance"),
        ({"scheduler": schedulers.ASHAScheduler(metric="accuracy")}, "val_accuracy.*not 'accuracy'"),
        ({"scheduler": schedulers.ASHAScheduler(), "settings": Settings(prune=True)}, "--prune conflicts"),
        ({"searcher": Repeater(OptunaSearch(), 2)}, "make_trainable"),
        ({"searcher": BasicVariantGenerator()}, "searcher='random'"),
    ],
)
def test_unsupported_object_is_rejected_by_the_plan(arguments, message):
    with pytest.raises(InputError, match=message):
        plan_search(**arguments)


@pytest.mark.parametrize("searcher", ["random", "tpe", OptunaSearch(seed=0)], ids=["random", "tpe", "optuna"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_scheduler_prunes_weak_trials_and_resume_trains_nothing(tmp_path, scheduler, searcher):
    parallel_trials = 12 if scheduler == "hyperband" else 3  # HyperBand halves only brackets that are nearly full.
    task, records = (
        plan_search(searcher=searcher, scheduler=SCHEDULERS[scheduler](), parallel_trials=parallel_trials),
        {},
    )
    outcomes = list_outcomes(simulate_search(tmp_path, task, records)[0])
    assert len(outcomes) == 12 and max(outcomes)[1:] == ("finished", EPOCHS)
    assert {(status, epochs == EPOCHS) for _, status, epochs in outcomes} == {("finished", True), ("pruned", False)}
    resumed, epoch_count = simulate_search(tmp_path, task, records, seed=1)
    assert (list_outcomes(resumed), epoch_count) == (outcomes, 0)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_interrupted_search_keeps_its_points_and_repeats_no_epoch(tmp_path, scheduler):
    task = plan_search(searcher=OptunaSearch(seed=0), scheduler=SCHEDULERS[scheduler](), parallel_trials=3)
    records = {}
    interrupted, first_count = simulate_search(tmp_path, task, records, epoch_limit=20)
    resumed, second_count = simulate_search(tmp_path, task, records, seed=1)
    assert [c.point for c in interrupted] == [c.point for c in resumed[: len(interrupted)]]
    assert len(records) == 12 and first_count + second_count == sum(len(record.epochs) for record in records.values())


@pytest.mark.parametrize(("metric", "is_maximized"), [(None, True), ("val_loss", True), ("val_mcc", False)])
def test_searcher_learns_from_results_recorded_before_a_resume(tmp_path, metric, is_maximized):
    records, mode = {}, None if is_maximized else "min"
    for seed, epoch_limit in ((0, 19 * EPOCHS), (1, math.inf)):  # The second searcher suggests other points.
        task = plan_search(searcher=OptunaSearch(metric=metric, mode=mode, seed=seed), trials=28, parallel_trials=1)
        candidates, _ = simulate_search(tmp_path, task, records, epoch_limit=epoch_limit)
    assert np.median([abs(candidate.recipe.lambda_ - is_maximized) for candidate in candidates[20:]]) < 0.15


@pytest.mark.parametrize(
    ("searcher", "expected"), [(OptunaSearch(seed=0), 8), (ConcurrencyLimiter(OptunaSearch(seed=0), 2), 2)]
)
def test_running_trials_are_limited(tmp_path, searcher, expected):
    task, records = plan_search(searcher=searcher, parallel_trials=8), {}
    assert len(simulate_search(tmp_path, task, records, epoch_limit=0)[0]) == expected
    assert len(simulate_search(tmp_path, task, records)[0]) == 12


def test_best_trial_is_completed_if_the_scheduler_stops_all(tmp_path):
    task, records = plan_search(scheduler=schedulers.ASHAScheduler(max_t=2)), {}
    best, *others = sorted(list_outcomes(simulate_search(tmp_path, task, records)[0]), reverse=True)
    assert best[1:] == ("finished", EPOCHS) and {status for _, status, _ in others} == {"pruned"}


def test_exhausted_searcher_ends_the_search(tmp_path):
    task = plan_search(searcher=ListSearcher({"lambda": np.float32(0.5)}, {"lambda": 0.25}))
    assert [outcome[:2] for outcome in list_outcomes(simulate_search(tmp_path, task, {})[0])] == [
        (0.5, "finished"),
        (0.25, "finished"),
    ]


@pytest.mark.parametrize(
    ("config", "message"), [({"lambda": 2.0}, "outside uniform"), ({"lr": 0.1}, "the space has"), (None, "no point")]
)
def test_invalid_suggestion_is_reported(tmp_path, config, message):
    with pytest.raises(HistotuneError, match=message):
        simulate_search(tmp_path, plan_search(searcher=ListSearcher(config)), {})


def test_custom_scheduler_that_changes_a_config_is_reported(tmp_path):
    class MutatingScheduler(schedulers.FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            trial.config["lambda"] = 0
            return self.CONTINUE

    with pytest.raises(HistotuneError, match=r"Trial\.config.*make_trainable"):
        simulate_search(tmp_path, plan_search(scheduler=MutatingScheduler()), {})


@pytest.mark.slow
def test_study_runs_with_optuna_and_asha_and_resumes_without_training(tmp_path, monkeypatch):
    def study(run, args):
        space = {"lr": tune.loguniform(1e-5, 1e-1), "batch_size": [16, 32]}
        recipe, scheduler = Recipe(model="test_resnet", epochs=3), schedulers.ASHAScheduler(metric="val_loss")
        objects = {"searcher": OptunaSearch(seed=0), "scheduler": scheduler}
        run.test(run.search("search", recipe, space, trials=8, **objects))

    def read_rows():
        with (tmp_path / "run/trials.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    monkeypatch.setenv("RAY_ADDRESS", "local")
    settings = Settings(data="demo", pretrained=False, image_size=32, out=str(tmp_path / "run"))
    summary, rows = launch(study, settings), read_rows()
    assert [(s.searcher, s.scheduler) for s in summary.searches] == [("OptunaSearch", "AsyncHyperBandScheduler")]
    assert {(row["status"], row["epochs_run"]) for row in rows} == {("finished", "3"), ("pruned", "1")}
    assert {row["status"] for row in rows if row["trial"] == summary.models[0].trial} == {"finished"}
    monkeypatch.setattr("histotune.execution.cluster.connect_to_cluster", lambda: pytest.fail("Ray was started."))
    launch(study, settings)
    assert read_rows() == rows
