import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import sys
import uuid
from dataclasses import replace

import pytest

from histotune.core.recipes import Recipe
from histotune.core.records import DatasetRecord, Epoch, Summary, TrialRecord, TrialRow
from histotune.storage.run_directory import RunDirectory
from histotune.tracking import server

START_TIME = 1_700_000_000.0


class FakeStudy:
    """Writes a run directory as a driver does, and reads back its MLflow runs."""

    def __init__(self, path, **summary):
        self.directory, self.rows = RunDirectory(path), []
        self.end_times = itertools.count(START_TIME + 9000)
        dataset = DatasetRecord(
            name="demo", source="demo", classes=(), counts={}, split="tile", groups=0, fingerprint="f0"
        )
        self.summary = Summary(
            id=uuid.uuid4().hex,
            study="hybrid_b3",
            description="Searches the loss.",
            status="running",
            started=START_TIME,
            settings={"seed": 42, "models": ["a", "b"]},
            versions={"histotune": "0.1", "code": "c0de"},
            metric="mcc",
            datasets=(dataset,),
        )
        self.update_summary(**summary)

    def update_summary(self, **changes):
        self.summary = replace(self.summary, **changes)
        self.directory.write_summary(self.summary)

    def finish(self, **changes):
        self.update_summary(status="finished", ended=next(self.end_times), **changes)

    def add_trial(self, name, mccs=(0.5,), status="finished", point=None, error=None, **overrides):
        recipe = Recipe(loss="hybrid").with_hyperparameters(point or {})
        fields = {
            "stage": "search",
            "dataset": "demo",
            "trial": name.encode().hex()[:40],
            "model": recipe.model,
        } | overrides
        row = TrialRow(name=name, status=status, hyperparameters=recipe.get_hyperparameters(), **fields)
        constants = {"lr": 1e-4, "train_loss": 1, "train_accuracy": 0.5, "seconds": 10}
        epochs = tuple(
            Epoch(number=n, val_mcc=mcc, val_accuracy=mcc / 2, val_loss=1 / n, ended=START_TIME + 10 * n, **constants)
            for n, mcc in enumerate(mccs, 1)
        )
        if epochs:
            record = TrialRecord(id=row.trial, recipe=recipe, status=status, started=START_TIME + 1, epochs=epochs)
            self.directory.write_trial_record(replace(record, hardware={"processor": "Xeon"}, error=error))
        self.rows = [old for old in self.rows if (old.stage, old.name) != (row.stage, name)] + [row]
        self.directory.write_trial_rows(self.rows)
        return row

    def get_mlflow_runs(self):
        client = server.create_client()
        runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
        by_name = {run.info.run_name: run for run in runs}
        assert len(by_name) == len(runs), "duplicate MLflow run names"
        return by_name

    def get_mlflow_statuses(self):
        return {name: (run.info.status, run.data.tags["status"]) for name, run in self.get_mlflow_runs().items()}


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """An MLflow database that two processes create concurrently, at a path that needs escaping in a URI."""
    home = tmp_path_factory.mktemp("first") / "my 100%41 home?#é"
    environment = os.environ | {"HISTOTUNE_HOME": str(home), "MLFLOW_TRACKING_URI": ""}
    code = "from histotune.tracking.server import create_client; create_client().search_experiments()"
    processes = [subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    return home / "mlflow" / "mlflow.db"


@pytest.fixture(autouse=True)
def restore_environment():
    """Undo the environment variables that `initialize_mlflow` sets, so that they do not leak into other tests."""
    original = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(original)


@pytest.fixture
def make_study(tmp_path, private_home, empty_database, monkeypatch):
    (private_home / "mlflow").mkdir()
    shutil.copy(empty_database, private_home / "mlflow")
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield lambda name="run", **summary: FakeStudy(tmp_path / name, **summary)
    assert not list((tmp_path / "cwd").iterdir())


@pytest.fixture
def study(make_study):
    return make_study()


@pytest.fixture
def start_broken_server(monkeypatch):
    """Point MLFLOW_TRACKING_URI at a loopback socket that refuses connections, or accepts them and never responds."""
    with contextlib.closing(socket.socket()) as listener:
        listener.bind(("127.0.0.1", 0))

        def start_server(hangs):
            if hangs:
                listener.listen()
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://alice:s3cret@127.0.0.1:{listener.getsockname()[1]}")
            return listener

        yield start_server
