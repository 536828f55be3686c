import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from histotune.core import records
from histotune.storage.run_directory import RunDirectory
from histotune.tracking import background_sync
from histotune.tracking.background_sync import sync_in_background
from histotune.tracking.mirror import sync_run
from histotune.tracking.server import create_client
from support.loopback import BIN_DIRECTORY, find_free_port, kill_process_tree
from support.waiting import wait_until


def find_sync_processes(pid=None):
    return [child for child in psutil.Process(pid).children() if "histotune.tracking.sync_process" in child.cmdline()]


def test_concurrent_studies_sync_their_final_statuses(make_study, capfd, monkeypatch):
    monkeypatch.setattr(background_sync, "INTERRUPT_TIMEOUT_SECONDS", 60)
    warnings, first, second = [], make_study("first"), make_study("second")
    first.add_trial("a", (0.1,), "running")
    second.add_trial("b", (0.1,), "running")
    with pytest.raises(KeyboardInterrupt), sync_in_background(second.directory, warnings.append):
        with sync_in_background(first.directory, warnings.append):
            wait_until(
                lambda: [run.info.status for run in first.get_mlflow_runs().values()] == ["RUNNING"] * 4,
                "four running MLflow runs",
            )
            first.add_trial("a", (0.1, 0.9))
            first.finish()
        raise KeyboardInterrupt
    finished, killed = ("FINISHED", "finished"), ("KILLED", "interrupted")
    assert first.get_mlflow_statuses() == {
        "first": finished,
        "search: a": finished,
        "second": killed,
        "search: b": killed,
    }
    assert first.get_mlflow_runs()["search: a"].data.metrics["val_mcc"] == 0.9
    assert (warnings, find_sync_processes(), capfd.readouterr()) == ([], [], ("", ""))


@pytest.mark.parametrize("hangs", [False, True], ids=["down", "hangs"])
def test_broken_server_warns_once_and_sync_recovers(study, start_broken_server, monkeypatch, capfd, hangs):
    monkeypatch.setattr(background_sync, "STALL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "100000")
    warnings, server = [], start_broken_server(hangs)
    with sync_in_background(study.directory, warnings.append):
        wait_until(lambda: select.select([server], [], [], 0)[0] if hangs else warnings, "the first connection attempt")
        study.finish()
    (warning,) = warnings
    assert warning.endswith(f"histotune sync {study.directory.location}")
    assert "s3cret" not in warning and "alice" not in warning
    assert (find_sync_processes(), capfd.readouterr()) == ([], ("", ""))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    sync_run(study.directory)
    assert study.get_mlflow_statuses() == {"run": ("FINISHED", "finished")}


def test_sync_after_a_server_hang_creates_no_duplicate_runs(study, private_home, monkeypatch):
    port, warnings = find_free_port(), []
    command = [BIN_DIRECTORY / "histotune", "ui", "--port", str(port)]
    monkeypatch.setattr(background_sync, "STALL_TIMEOUT_SECONDS", 1)
    with contextlib.ExitStack() as stack:
        server = subprocess.Popen(command, start_new_session=True, stdout=subprocess.PIPE, text=True)
        stack.callback(server.stdout.close)
        stack.callback(kill_process_tree, server)
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", re.search(r"token=(\w+)", server.stdout.readline())[1])
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        study.add_trial("a", (0.1,), "running")
        with sync_in_background(study.directory, warnings.append):
            wait_until(lambda: len(study.get_mlflow_runs()) == 2, "two MLflow runs")
            os.killpg(server.pid, signal.SIGSTOP)
            study.add_trial("a", (0.1, 0.9))
            study.add_trial("b")
            study.finish()
        os.killpg(server.pid, signal.SIGCONT)
        assert len(warnings) == 1
        sync_run(study.directory)
        assert study.get_mlflow_statuses() == dict.fromkeys(["run", "search: a", "search: b"], ("FINISHED", "finished"))


def test_model_reaches_an_artifact_server_that_is_slower_than_both_timeouts(study, monkeypatch):
    monkeypatch.setattr(background_sync, "STALL_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(background_sync, "NOTICE_DELAY_SECONDS", 0.1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    model_bytes, received_sizes, warnings, messages = 20 * 10**6, [], [], []

    class SlowArtifactHandler(BaseHTTPRequestHandler):
        def do_PUT(self):
            received_sizes.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            time.sleep(4 if received_sizes[-1] == model_bytes else 0)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    row = study.add_trial("a")
    fields = {name: getattr(row, name) for name in ("name", "dataset", "stage", "model", "trial")}
    fields |= {"label": "a", "hyperparameters": {}, "validation": {}, "test": {}, "contender": True, "best": True}
    study.finish(models=(records.TestedModel(ms_per_tile=2, parameters=9, trainable_parameters=9, **fields),))
    study.directory.write_file("models/a/model.safetensors", bytes(model_bytes))
    study.directory.write_file("models/a/model.json", b'{"classes": ["a", "b"]}')
    with HTTPServer(("127.0.0.1", 0), SlowArtifactHandler) as artifact_server, contextlib.ExitStack() as stack:
        threading.Thread(target=artifact_server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(artifact_server.shutdown)
        create_client().create_experiment("hybrid_b3", f"http://127.0.0.1:{artifact_server.server_port}/root")
        with sync_in_background(study.directory, warnings.append, messages.append):
            wait_until(lambda: received_sizes, "the first upload")
    assert (warnings, received_sizes.count(model_bytes)) == ([], 1)
    assert len(messages) == 1 and "Waiting for the upload" in messages[0]


def test_ctrl_c_does_not_wait_for_a_server_that_hangs(study, start_broken_server, monkeypatch):
    monkeypatch.setattr(background_sync, "INTERRUPT_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(background_sync, "STALL_TIMEOUT_SECONDS", 100_000)
    start_broken_server(hangs=True)
    warnings = []
    with pytest.raises(KeyboardInterrupt), sync_in_background(study.directory, warnings.append):
        raise KeyboardInterrupt
    assert len(warnings) == 1 and "not up to date" in warnings[0] and not find_sync_processes()


def test_error_before_the_first_summary_propagates_without_warning(tmp_path):
    warnings = []
    with pytest.raises(ZeroDivisionError), sync_in_background(RunDirectory(tmp_path), warnings.append):
        raise ZeroDivisionError
    assert (warnings, find_sync_processes()) == ([], [])


def test_driver_imports_no_mlflow_and_its_death_ends_the_sync_process(study):
    code = """
import sys
from histotune.storage.run_directory import RunDirectory
from histotune.tracking.background_sync import sync_in_background
with sync_in_background(RunDirectory(sys.argv[1]), print):
    print("mlflow" in sys.modules, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, study.directory.location], **pipes) as driver:
        assert driver.stdout.readline() == "False\n"
        (sync_process,) = find_sync_processes(driver.pid)
        driver.kill()

    def has_exited():
        try:
            return sync_process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_exited, "the sync process to exit")
