"""Jobs and a stage that need no torch, for tests of the execution package."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ray

from histotune.core.recipes import Recipe
from histotune.core.records import Epoch, TrialRecord
from histotune.execution.resources import ResourceRequest
from histotune.execution.trial_source import TrialSpec

ONE_CPU = ResourceRequest(1, 0, 1)


def describe_worker():
    return {
        "pid": os.getpid(),
        "actor": ray.get_runtime_context().get_actor_id(),
        "home": os.environ["HOME"],
        "node": os.environ.get("NODE"),
        "cpus": ray.get_runtime_context().get_assigned_resources()["CPU"],
        "secret": os.environ.get("AWS_SECRET_ACCESS_KEY"),
    }


def make_epoch(number, score=1.0, seconds=0.0):
    scores = dict.fromkeys(("train_accuracy", "val_accuracy", "val_mcc"), score)
    return Epoch(number=number, lr=0, train_loss=1 - score, val_loss=1 - score, seconds=seconds, ended=0, **scores)


@dataclass(frozen=True, eq=False)
class FakeJob:
    """As a task, it returns `function()`. As a trial, it calls `function` between its two epochs."""

    function: Callable = describe_worker
    trial_id: str = ""
    hyperparameters: dict = field(default_factory=dict)

    def run_job(self):
        return self.function()

    def with_hyperparameters(self, hyperparameters):
        return replace(self, hyperparameters=hyperparameters)

    def iterate_epochs(self):
        worker = describe_worker() | self.hyperparameters
        record = TrialRecord(id=self.trial_id, recipe=Recipe(), status="running", started=0, hardware=worker)
        yield replace(record, epochs=(make_epoch(1),))
        self.function()
        yield replace(record, status="finished", epochs=(make_epoch(1), make_epoch(2)))


class FakeStage:
    """A `TrialSource` that runs each trial to its end, and calls `on_result(stage, record)` after each epoch."""

    def __init__(self, functions, on_result=None, request=ONE_CPU):
        self.request = request
        self.runnable_trials, self.paused, self.on_result = {}, {}, on_result
        self.workers, self.failures = {}, {}
        """By trial id: the worker of each reported epoch, and the final failure."""
        for trial_id, function in functions.items():
            self.add_trial(trial_id, function)

    def add_trial(self, trial_id, function=describe_worker, trunk_key=""):
        job, priority = FakeJob(function, trial_id), (len(self.workers),)
        self.runnable_trials[trial_id] = TrialSpec(
            f"trial {trial_id}", {"lr": 0.5}, job, self.request, trunk_key, priority
        )
        self.workers[trial_id] = []

    def is_paused(self, trial_id):
        return trial_id in self.paused

    def on_trial_start(self, trial_id):
        assert trial_id in self.runnable_trials

    def on_trial_result(self, record):
        self.workers[record.id].append(record.hardware)
        if record.status == "finished":
            del self.runnable_trials[record.id]
        if self.on_result:
            self.on_result(self, record)

    def on_trial_failure(self, trial_id, failure):
        self.failures[trial_id] = failure
        del self.runnable_trials[trial_id]
