"""`histotune status` and `histotune list`."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from histotune import cli
from histotune.storage import lease, run_index, run_status
from support.run_builder import RunBuilder


def run_command(capsys, *arguments):
    assert cli.main(list(map(str, arguments))) == 0
    output = capsys.readouterr().out
    return json.loads(output) if "--json" in arguments else output


def build_running_run(path, **overrides):
    builder = RunBuilder(path, status="running", planned_trial_count=10, **overrides).add_dataset("data")
    builder.add_trial("low", "data", scores=(0.5, 0.6))
    builder.add_trial("high", "data", scores=(0.9, 0.7), point={"lr": 0.01})
    builder.add_trial("pruned", "data", status="pruned", scores=(0.95,))
    builder.add_trial("current", "data", status="running", scores=(0.99,))
    return builder


def test_status_of_a_live_run_shows_progress_and_the_best_finished_trial(tmp_path, capsys):
    builder = build_running_run(tmp_path)
    with lease.hold_lease(builder.directory, print):
        output, status = run_command(capsys, "status", tmp_path), run_command(capsys, "status", tmp_path, "--json")
    assert "running, in process" in output and "3 of 10" in output and "current, 1 of" in output
    assert "final: high, validation accuracy 0.9000" in output and "lr=0.01" in output
    assert status["driver_alive"] and status["trial_counts"] == {"finished": 2, "pruned": 1, "running": 1}
    assert [trial["name"] for trial in (*status["best_trials"], *status["running_trials"])] == ["high", "current"]


def test_killed_driver_is_detected_before_its_lease_expires(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run_status, "RENEWAL_TIMEOUT_SECONDS", 0.1)
    directory = build_running_run(tmp_path).directory
    directory.write_json(lease.LEASE_FILE, lease.Lease("token", "a driver", time.time() + 15), lease.Lease)
    status = run_command(capsys, "status", tmp_path, "--json")
    assert (status["status"], status["driver_alive"], status["running_trials"]) == ("interrupted", False, [])
    assert "the same command resumes" in run_command(capsys, "status", tmp_path)


def test_list_shows_default_indexed_released_and_damaged_runs(tmp_path, private_home, capsys):
    assert "no run yet" in run_command(capsys, "list")
    for archive in (Path(__file__).parents[1] / "formats").glob("format*.zip"):
        shutil.unpack_archive(archive, tmp_path / archive.stem)
        shutil.move(tmp_path / archive.stem / "released", private_home / "runs" / archive.stem)
        assert "Best model" in run_command(capsys, "status", private_home / "runs" / archive.stem)
    for name, started in (("elsewhere", 2e9), ("deleted", 1), ("damaged", 1)):
        run_index.register_run(build_running_run(tmp_path / name, started=started).directory)
    shutil.rmtree(tmp_path / "deleted")
    (tmp_path / "damaged/summary.json").write_text("{")
    (private_home / "runs/notes.txt").write_text("")
    runs = [(Path(run["location"]).name, run["status"]) for run in run_command(capsys, "list", "--json")]
    assert runs == [
        ("elsewhere", "interrupted"),
        ("format2", "finished"),
        ("format1", "finished"),
        ("damaged", "unreadable"),
    ]
    assert cli.main(["list", str(tmp_path)]) == 0
    output, warning = capsys.readouterr()
    assert len(output.splitlines()) == 3 and "accuracy 0.9000" in output and "summary.json is corrupt" in warning


@pytest.mark.parametrize("command", ["status", "list"])
def test_directory_without_a_run_is_invalid_input(tmp_path, capsys, command):
    assert cli.main([command, str(tmp_path / "missing")]) == 2
    assert "is not a run directory" in capsys.readouterr().err


def test_commands_import_no_heavy_library(tmp_path):
    build_running_run(tmp_path)
    script = (
        "import sys; from histotune import cli\n"
        "assert [cli.main([command, sys.argv[1]]) for command in ('status', 'list')] == [0, 0]\n"
        "assert not {'torch', 'ray', 'mlflow', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)
