from dataclasses import replace

import pytest

from benchmarks.driver_scaling import measure_search
from histotune.core.records import Summary, TrialRow
from histotune.storage import run_state
from histotune.storage.run_directory import RunDirectory
from histotune.storage.run_state import RunState


@pytest.fixture
def open_state(tmp_path):
    """Return a function that opens the same run directory again, as a resumed driver does."""
    fields = {"id": "0", "study": "study", "description": "", "settings": {}, "versions": {}, "datasets": ()}
    summary = Summary(status="running", started=0, metric="mcc", **fields)
    return lambda: RunState(RunDirectory(tmp_path), summary, ["search", "final"])


@pytest.mark.parametrize("value", ["bf16", False, 0, []])
def test_get_or_record_computes_once_and_survives_a_resume(open_state, value):
    state = open_state()
    assert state.get_or_record(("winner", "search"), lambda: value) == value
    assert state.get_or_record(("winner", "search"), pytest.fail) == value
    assert open_state().get_or_record(("winner", "search"), pytest.fail) == value
    assert open_state().get_decision("winner", "search") == value


def test_get_or_record_can_defer_the_write(open_state):
    state = open_state()
    assert state.get_or_record(("threads",), lambda: 4, flush=False) == 4
    assert open_state().get_decision("threads") is None
    state.flush()
    assert open_state().get_decision("threads") == 4


def test_rows_are_ordered_by_stage_and_position_and_later_uses_are_reused(open_state):
    state = open_state()
    row = TrialRow(stage="search", dataset="demo", name="#1", trial="a", model="m", status="failed", hyperparameters={})
    state.upsert_trial_row(replace(row, stage="final", name="best"), (0, 0))
    state.upsert_trial_row(replace(row, name="#2", trial="b"), (0, 2))
    state.upsert_trial_row(row, (0, 1))
    assert [(row.name, row.reused) for row in state.get_trial_rows()] == [("#1", False), ("#2", False), ("best", True)]


def add_trial(state, number, status="finished"):
    fields = {"stage": "search", "dataset": "demo", "model": "m", "hyperparameters": {}}
    if status == "running":
        state.append_to_decision({"lr": number}, "points")
    state.upsert_trial_row(TrialRow(name=f"#{number}", trial=str(number // 2), status=status, **fields), (0, number))
    state.flush()


def test_every_flush_is_durable_and_the_summary_completes_the_snapshot(open_state, monkeypatch, tmp_path):
    monkeypatch.setattr(run_state, "SNAPSHOT_BYTES_PER_FLUSH", 200)
    state = open_state()
    for number in range(20):
        for status in ("running", "finished"):
            add_trial(state, number, status)
            assert state.directory.read_trial_rows() == state.get_trial_rows()
            assert open_state().get_decision("points") == [{"lr": index} for index in range(number + 1)]
    assert state.directory.list_journal_files()
    open_state().update_summary(status="interrupted")
    assert not state.directory.list_journal_files()
    assert state.directory.read_trial_rows() == state.get_trial_rows()
    assert (tmp_path / "trials.csv").read_bytes().count(b"finished") == 20


@pytest.mark.parametrize("removed_count", [0, 1, 2])
def test_crash_during_journal_removal_loses_nothing(open_state, monkeypatch, removed_count):
    monkeypatch.setattr(run_state, "SNAPSHOT_BYTES_PER_FLUSH", 1)
    state = open_state()
    for number, status in ((0, "running"), (1, "running"), (2, "running")):
        add_trial(state, number, status)
    remove_file = state.directory.remove_file

    def remove_or_crash(name):
        if name == f"journal/{removed_count:08}.json":
            raise SystemExit
        remove_file(name)

    monkeypatch.setattr(run_state, "SNAPSHOT_BYTES_PER_FLUSH", 10**6)
    monkeypatch.setattr(state.directory, "remove_file", remove_or_crash)
    with pytest.raises(SystemExit):
        add_trial(state, 1, "finished")
    assert [row.status for row in open_state().get_trial_rows()] == ["running", "finished", "running"]
    assert open_state().get_decision("points") == [{"lr": 0}, {"lr": 1}, {"lr": 2}]


def test_bytes_written_grow_linearly_with_trials(bucket):
    small, large = (measure_search(bucket.get_path(str(count)), count) for count in (100, 1000))
    assert large.written_bytes <= 11 * small.written_bytes
