"""A real study, run once unbroken and once through one fault after another. Each test checks one step of that sequence.

A dead node is in tests/execution, a damaged trunk cache in tests/training, and MLflow's catching up in tests/tracking.
"""

import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from histotune.core.errors import InputError
from histotune.storage import lease
from histotune.storage.run_directory import RunDirectory
from support.loopback import find_free_port, kill_process_tree
from support.waiting import wait_until

pytestmark = pytest.mark.slow

STUDY = '''
import contextlib, dataclasses, os, pathlib, time
from histotune import Augment, Recipe, main
from histotune.execution import jobs
from histotune.study import launch

CONTROL = pathlib.Path(os.environ["CONTROL"])
UNBROKEN = CONTROL.name == "unbroken"
RECIPE = Recipe(model="test_resnet", lr=1e-3, batch_size=8, epochs=1, augment=Augment(flips="both"))


class ObservedTrainJob(jobs.TrainJob):
    """The real job. It logs each epoch, and waits at the one that the test has chosen."""

    def iterate_epochs(self):
        import ray, torch

        cpus = ray.get_runtime_context().get_assigned_resources()["CPU"]
        if self.recipe.batch_size == 12:  # No allocation suffices.
            torch.empty(2**50)
        if self.recipe.batch_size == 10 and not (CONTROL / "retried").exists():
            (CONTROL / "retried").write_text(str(cpus))
            torch.empty(2**50)
        for record in super().iterate_epochs():
            with (CONTROL / "epochs").open("a") as log:
                print(self.trial_id, len(record.epochs), self.recipe.epochs, os.getpid(), cpus, file=log)
            yield record
            while self.recipe.epochs > 1 and (CONTROL / f"hold-{len(record.epochs)}").exists():
                time.sleep(0.02)


def study(run, args):
    if UNBROKEN:
        run.grid("memory", RECIPE, batch_size=[10, 12]).best
    best = run.grid("rates", RECIPE, lr=[1e30, 1e-3]).best
    run.test(run.train("final", long=dataclasses.replace(best.recipe, epochs=6)))


jobs.TrainJob = ObservedTrainJob
if not UNBROKEN:  # Loading MLflow for each of its drivers would double the time.
    launch.sync_in_background = lambda *arguments: contextlib.nullcontext()
main(study)
'''


class StudyProcess:
    def __init__(self, root, name, out):
        self.root, self.control, self.out = root, root / name, out
        self.control.mkdir()
        self.log, self.children = self.control / "log", []

    def start_driver(self):
        settings = {"CONTROL": str(self.control), "HISTOTUNE_HOME": str(self.control / "home"), "RAY_ADDRESS": "local"}
        settings["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{find_free_port()}"  # A closed port.
        flags = ["--data", self.root / "tiles", "--out", self.out, "--no-pretrained", "--image-size", "32"]
        with self.log.open("w") as log:
            self.driver = subprocess.Popen(
                [sys.executable, self.root / "study.py", *flags],
                env=os.environ | settings | {"PYTHONUNBUFFERED": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
            )

    def read_epochs(self):
        file = self.control / "epochs"
        lines = [line.split() for line in file.read_text().splitlines()] if file.exists() else []
        return [
            SimpleNamespace(trial=trial, number=int(number), long=epoch_count != "1", pid=int(pid), cpus=float(cpus))
            for trial, number, epoch_count, pid, cpus in lines
        ]

    @contextlib.contextmanager
    def hold_after_epoch(self, number, *, start=True):
        """Let the long trial run to the end of epoch `number`, and block it there."""
        known_count = len(self.read_epochs())
        (self.control / f"hold-{number}").touch()
        for other in set(self.control.glob("hold-*")) - {self.control / f"hold-{number}"}:
            other.unlink()
        if start:
            self.start_driver()

        def find_epoch():
            assert self.driver.poll() is None, self.log.read_text()
            return [epoch for epoch in self.read_epochs()[known_count:] if epoch.long and epoch.number == number]

        epoch = wait_until(find_epoch, f"epoch {number}")[0]
        self.children = psutil.Process(self.driver.pid).children(recursive=True)
        yield epoch

    def release_holds(self):
        for file in self.control.glob("hold-*"):
            file.unlink()

    def wait_for_exit(self, seconds=200):
        def list_survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                return [
                    child for child in self.children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
                ]
            return self.children

        status = self.driver.wait(seconds)
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not list_survivors(), "the workers to end", 15)
        summary = json.loads((self.out / "summary.json").read_text())
        return SimpleNamespace(
            exit=status, output=self.log.read_text(), status=summary["status"], survivors=list_survivors()
        )

    def close(self):
        if self.driver.poll() is None:
            kill_process_tree(self.driver)

    def read_rows(self):
        with (self.out / "trials.csv").open(encoding="utf-8-sig") as file:
            return [row | {"seconds": ""} for row in csv.DictReader(file)]


@contextlib.contextmanager
def mount_small_disk(directory):
    """A real file system of 30 MB, or None where mounting is not allowed. It is gone when its holder ends."""
    script = 'mount -t tmpfs -o size=30m none "$0" && echo ready && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, directory]
    if sys.platform != "linux":
        yield None
        return
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        yield Path(f"/proc/{holder.pid}/root{directory}") if holder.stdout.readline() else None


def truncate_file(file):
    os.truncate(file, file.stat().st_size // 2)


def inject_faults(study, disk):
    observed = SimpleNamespace(refusal=None, full=None)
    with study.hold_after_epoch(1) as epoch:
        try:
            with lease.hold_lease(RunDirectory(study.out), print):
                pass
        except InputError as refusal:
            observed.refusal = str(refusal)
        os.kill(epoch.pid, signal.SIGKILL)
    with study.hold_after_epoch(2, start=False) as epoch:
        study.children = [psutil.Process(epoch.pid)]  # Ray's idle helpers take a minute to notice.
        study.driver.kill()
        observed.killed = study.wait_for_exit()
    for store in (study.control / "home").glob("cache/pixels/*.u8"):
        truncate_file(store)
    with study.hold_after_epoch(3):
        study.driver.terminate()
        observed.terminated = study.wait_for_exit(30)
    with study.hold_after_epoch(4):
        os.killpg(study.driver.pid, signal.SIGINT)  # As a terminal sends it.
        observed.interrupted = study.wait_for_exit(30)
    if disk:
        with study.hold_after_epoch(5):
            with contextlib.suppress(OSError):
                (disk / "filler").write_bytes(bytes(31 * 2**20))
            study.release_holds()
            observed.full = study.wait_for_exit()
            observed.files = {file: file.read_bytes() for file in study.out.rglob("*") if file.is_file()}
            (disk / "filler").unlink()
    observed.epochs_before_truncation = study.read_epochs()
    checkpoint = max(study.out.glob(f"trials/{epoch.trial}/*.safetensors"))
    truncate_file(checkpoint)
    study.release_holds()
    study.start_driver()
    observed.last = study.wait_for_exit()
    return observed


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("faults"), np.random.default_rng(0)
    (root / "study.py").write_text(STUDY)
    for name in ("disk", "tiles/dark", "tiles/pale"):
        (root / name).mkdir(parents=True)
    for number in range(40):
        pixels = generator.integers(0, 150, (32, 32, 3), np.uint8) + np.uint8(60 * (number % 2))
        Image.fromarray(pixels).save(root / "tiles" / ("dark", "pale")[number % 2] / f"{number}.png")
    with (
        mount_small_disk(root / "disk") as disk,
        contextlib.closing(StudyProcess(root, "unbroken", root / "run")) as unbroken,
        contextlib.closing(StudyProcess(root, "broken", (disk or root / "disk") / "run")) as broken,
    ):
        unbroken.start_driver()
        observed = inject_faults(broken, disk)
        yield SimpleNamespace(
            unbroken=unbroken, broken=broken, unbroken_exit=unbroken.wait_for_exit(), **vars(observed)
        )


def test_a_second_driver_is_refused_while_the_first_lives(runs):
    assert "is in use by process" in runs.refusal


def test_a_dead_worker_s_trial_continues_from_its_checkpoint(runs):
    first, second = [epoch for epoch in runs.epochs_before_truncation if epoch.long][:2]
    assert (first.number, second.number) == (1, 2)
    assert first.pid != second.pid
    assert "Retrying final: long" in runs.killed.output


def test_a_killed_driver_leaves_no_worker_and_its_successor_waits_out_the_lease(runs):
    assert (runs.killed.status, runs.killed.survivors) == ("running", [])
    assert "to see whether process" in runs.terminated.output


@pytest.mark.parametrize("signal_outcome", ["terminated", "interrupted"])
def test_a_signal_stops_the_study_and_says_how_to_resume(runs, signal_outcome):
    end = getattr(runs, signal_outcome)
    assert (end.exit, end.status, end.survivors) == (130, "interrupted", [])
    assert end.output.splitlines()[-1] == f"Interrupted. The same command resumes {runs.broken.out}."
    assert "Traceback" not in end.output


def test_a_full_disk_stops_the_study_with_complete_records(runs):
    if not runs.full:
        pytest.skip("needs the right to mount a small file system")
    assert (runs.full.exit, runs.full.survivors) == (1, [])
    assert runs.full.status != "finished"
    assert runs.full.output.splitlines()[-1].startswith("error: The disk is full. Cannot write")
    assert "Traceback" not in runs.full.output
    records = [json.loads(content) for file, content in runs.files.items() if file.suffix == ".json"]
    assert [len(data["epochs"]) for data in records if "recipe" in data and data["recipe"]["epochs"] == 6] == [5]
    assert not [file for file in runs.files if file.suffix == ".tmp"]


def test_no_epoch_is_trained_twice_unless_its_checkpoint_is_truncated(runs):
    trained = [(epoch.trial, epoch.number) for epoch in runs.epochs_before_truncation]
    assert len(trained) == len(set(trained))
    after = runs.broken.read_epochs()[len(trained) :]
    assert [(epoch.long, epoch.number) for epoch in after] == [(True, number) for number in (5, 6)]


def test_the_result_is_that_of_an_unbroken_run(runs):
    assert (runs.last.exit, runs.last.status) == (0, "finished"), runs.last.output
    assert runs.broken.read_rows() == [row for row in runs.unbroken.read_rows() if row["stage"] != "memory"]
    for name in ("predictions/long.csv", "models/long/model.safetensors"):
        assert (runs.broken.out / name).read_bytes() == (runs.unbroken.out / name).read_bytes()


def test_a_diverged_trial_is_a_result(runs):
    assert [row["status"] for row in runs.unbroken.read_rows() if row["stage"] == "rates"] == ["diverged", "finished"]


def test_a_trial_out_of_memory_gets_more_resources_or_fails_alone(runs):
    retried, oversized = (row for row in runs.unbroken.read_rows() if row["stage"] == "memory")
    assert (retried["status"], retried["batch_size"], oversized["status"]) == ("finished", "10", "failed")
    (cpus,) = {epoch.cpus for epoch in runs.unbroken.read_epochs() if epoch.trial == retried["trial"]}
    assert cpus > float((runs.unbroken.control / "retried").read_text()) or psutil.cpu_count() == 1
    assert RunDirectory(runs.unbroken.out).read_trial_record(oversized["trial"]).error.startswith("Out of memory")


def test_a_study_ends_without_mlflow_and_says_how_to_catch_up(runs):
    assert (runs.unbroken_exit.exit, runs.unbroken_exit.status) == (0, "finished"), runs.unbroken_exit.output
    assert runs.unbroken_exit.output.count("histotune sync") == 1


def test_a_finished_study_keeps_its_models_and_no_checkpoint(runs):
    out = runs.broken.out
    assert [str(file.relative_to(out)) for file in out.rglob("*.safetensors")] == ["models/long/model.safetensors"]
