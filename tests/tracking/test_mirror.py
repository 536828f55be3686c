import math
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from histotune.cli import main
from histotune.core import records
from histotune.storage import lease
from histotune.storage.pseudonyms import SECRET_FILE
from histotune.storage.run_directory import RunDirectory
from histotune.tracking import server
from histotune.tracking.mirror import Mirror, sync_run
from histotune.tracking.payloads import build_study_payload, build_trial_payload
from histotune.tracking.sanitize import compute_digest

SPECIAL_NAME = '=é 100% <b>[x](y) `a\' "or" ../\\'


def make_tested_model(row, **changes):
    fields = {"name": row.name, "label": row.name, "hyperparameters": {}, "validation": {}, "contender": True}
    fields |= {name: getattr(row, name) for name in ("dataset", "stage", "model", "trial")}
    fields |= {"test": {"mcc": 0.71}, "ms_per_tile": 2, "parameters": 9, "trainable_parameters": 9, "best": True}
    return records.TestedModel(**fields | changes)


def make_search_record(name, trials=1):
    fields = {"stage": "search", "dataset": "demo", "searcher": "gp", "metric": "mcc", "space": {}}
    return records.SearchRecord(name=name, trials=trials, **fields)


def get_metric_history(run, key):
    return [(m.step, m.value, m.timestamp) for m in server.create_client().get_metric_history(run.info.run_id, key)]


@pytest.fixture
def write_calls(study, monkeypatch):
    """A list that records the names of the MLflow client's write methods as they are called."""
    calls, client_class = [], type(server.create_client())
    for name in ("create_run", "log_batch", "set_tag", "set_terminated", "update_run", "log_artifact"):
        method = getattr(client_class, name)
        monkeypatch.setattr(client_class, name, lambda *a, name=name, f=method, **k: calls.append(name) or f(*a, **k))
    return calls


def test_finished_study_syncs_params_tags_metrics_and_artifacts(study, private_home):
    searched = study.add_trial("#1", (0.4, 0.8, 0.6), point={"lambda": 0.9, "gamma": 4})
    final = study.add_trial("hybrid", (), stage="final", trial=searched.trial, reused=True)
    study.directory.write_file("report.html", b"<p>report")
    study.finish(
        models=(make_tested_model(final, external={"7k": {"mcc": 0.6}}),), verdict={"text": "Better, p < 0.05."}
    )
    assert main(["sync", study.directory.location]) == 0

    runs = study.get_mlflow_runs()
    parent, trial, reused = runs["run"], runs["search: #1"], runs["[best] final: hybrid"]
    assert server.create_client().get_experiment(parent.info.experiment_id).name == "hybrid_b3"
    assert set(study.get_mlflow_statuses().values()) == {("FINISHED", "finished")}
    assert parent.data.tags["mlflow.note.content"].endswith("is hybrid. Test scores: MCC 0.7100.\n\nBetter, p < 0.05.")
    for run in runs.values():
        assert [(item.dataset.name, item.dataset.digest) for item in run.inputs.dataset_inputs] == [("demo", "f0")]
        assert run.data.tags["mlflow.source.name"] == "hybrid_b3"
    assert parent.data.params == {"seed": "42", "models": '["a", "b"]'}
    assert parent.data.metrics["test_mcc"] == reused.data.metrics["test_mcc"] == 0.71
    assert reused.data.metrics["external/7k/mcc"] == 0.6 and "test_mcc" not in trial.data.metrics
    assert (reused.data.tags["reused"], reused.data.tags["best"]) == ("true", "true")

    params = {"lambda": "0.9", "gamma": "4.0", "lr": "0.0001", "augment.flips": "none", "keep_best": "mcc"}
    tags = {"stage": "search", "model": "efficientnet_b0", "dataset": "demo", "code_version": "c0de"}
    tags |= {"processor": "Xeon", "reused": "false", "mlflow.parentRunId": parent.info.run_id}
    assert params.items() <= trial.data.params.items() and tags.items() <= trial.data.tags.items()
    assert {"val_mcc": 0.8, "val_accuracy": 0.4, "val_loss": 0.5, "kept_epoch": 2}.items() <= trial.data.metrics.items()
    start = parent.info.start_time
    assert start == 1_700_000_000_000 and (trial.info.start_time, trial.info.end_time) == (start + 1000, start + 30_000)
    assert get_metric_history(trial, "epoch/val_mcc") == [
        (n, mcc, start + 10_000 * n) for n, mcc in enumerate((0.4, 0.8, 0.6), 1)
    ]
    assert sorted(file.name for file in private_home.rglob("artifacts/*.*")) == ["report.html", "summary.json"]


def test_repeated_sync_sends_only_changes(study, write_calls, private_home):
    study.add_trial("#1")
    study.finish()
    study.directory.write_file("trials.csv", b"old")
    sync_run(study.directory)
    write_calls.clear()
    sync_run(study.directory)
    assert write_calls == []
    study.directory.write_file("trials.csv", b"new")
    sync_run(study.directory)
    assert write_calls == ["log_artifact", "set_tag"]
    assert [file.read_bytes() for file in private_home.rglob("trials.csv")] == [b"new"]


def test_update_rereads_only_non_terminal_trials(study, monkeypatch):
    study.add_trial("#1")
    running = study.add_trial("#2", (), "running")
    mirror = Mirror(study.directory)
    mirror.send_updates(driver_exited=False)
    study.add_trial("#2", (0.1, 0.2), "running")
    read_ids, read_record = [], study.directory.read_trial_record
    monkeypatch.setattr(
        study.directory, "read_trial_record", lambda trial: read_ids.append(trial) or read_record(trial)
    )
    mirror.send_updates(driver_exited=False)
    assert read_ids == [running.trial]
    assert study.get_mlflow_runs()["search: #2"].data.params["keep_best"] == "mcc"


def test_statuses_through_a_kill_a_failure_and_a_resume(study):
    study.add_trial("nan", status="diverged")
    study.add_trial("oom", status="failed", error="Out of memory")
    study.add_trial("partial", (0.1,), "running")
    study.add_trial("dropped", (), "running")
    study.directory.write_json(
        lease.LEASE_FILE, lease.Lease("token", "a killed driver", time.time() + 0.5), lease.Lease
    )
    sync_run(study.directory)
    killed = ("KILLED", "interrupted")
    assert study.get_mlflow_statuses() == {
        "run": killed,
        "search: nan": ("FAILED", "diverged"),
        "search: oom": ("FAILED", "failed"),
        "search: partial": killed,
        "search: dropped": killed,
    }
    assert study.get_mlflow_runs()["search: oom"].data.tags["error"] == "Out of memory"

    study.add_trial("oom")
    study.add_trial("partial", (0.1, 0.3), "running")
    study.directory.remove_file(lease.LEASE_FILE)
    with lease.hold_lease(study.directory, print):
        sync_run(study.directory)
    runs = study.get_mlflow_runs()
    assert {runs[name].info.status for name in ("run", "search: partial", "search: dropped")} == {"RUNNING"}
    assert [point[:2] for point in get_metric_history(runs["search: partial"], "val_mcc")] == [(1, 0.1), (2, 0.3)]
    assert "error" not in runs["search: oom"].data.tags

    study.directory.write_trial_rows([row for row in study.rows if row.name != "dropped"])
    study.update_summary(status="failed", error="The disk is full.")
    sync_run(study.directory)
    statuses = study.get_mlflow_statuses()
    assert (statuses["run"], statuses["search: dropped"]) == (("FAILED", "failed"), killed)
    assert "The disk is full." in study.get_mlflow_runs()["run"].data.tags["mlflow.note.content"]


def test_several_searches_are_parents_of_their_trials(study):
    mirror = Mirror(study.directory)
    study.update_summary(searches=(make_search_record("A"),))
    study.add_trial("A #1", search="A")
    mirror.send_updates(driver_exited=False)
    assert set(study.get_mlflow_runs()) == {"run", "search: A #1"}
    study.update_summary(searches=(make_search_record("A"), make_search_record("B", trials=2), make_search_record("C")))
    study.add_trial("B #1", search="B")
    study.add_trial("C #1", (), "failed", search="C")
    study.add_trial("A", stage="baseline")
    mirror.send_updates(driver_exited=False)
    runs = study.get_mlflow_runs()
    by_id = {run.info.run_id: name for name, run in runs.items()}
    assert {name: by_id.get(run.data.tags.get("mlflow.parentRunId")) for name, run in runs.items()} == {
        "run": None,
        **dict.fromkeys(("A", "B", "C", "baseline: A"), "run"),
        **{f"search: {name} #1": name for name in "ABC"},
    }
    assert [runs[name].info.status for name in "ABC"] == ["FINISHED", "RUNNING", "FAILED"]


def test_concurrent_sync_and_delayed_request_create_no_duplicates(study):
    mirror = Mirror(study.directory)
    mirror.send_updates(driver_exited=False)
    study.add_trial("#1")
    Mirror(study.directory).send_updates(driver_exited=False)
    mirror.send_updates(driver_exited=False)
    first = study.get_mlflow_runs()["search: #1"]
    tags = {name: value for name, value in first.data.tags.items() if name != "histotune.digest"}
    server.create_client().create_run(first.info.experiment_id, tags=tags)
    sync_run(study.directory)
    assert study.get_mlflow_runs()["search: #1"].info.run_id == first.info.run_id


def test_runs_of_one_study_share_an_experiment_until_it_is_deleted(make_study):
    first, second = (make_study(name, study="aggregate_stats", datasets=(), status="finished") for name in "ab")
    sync_run(first.directory)
    sync_run(second.directory)
    (experiment,) = {run.info.experiment_id for run in first.get_mlflow_runs().values()}
    assert set(first.get_mlflow_runs()) == {"a", "b"}
    server.create_client().delete_experiment(experiment)
    sync_run(second.directory)
    assert set(first.get_mlflow_runs()) == {"b"}


def test_special_characters_and_long_metric_histories(make_study):
    settings = {SPECIAL_NAME: "x" * 9000, "data": "s3://key:s3cret@bucket/tiles"} | {f"flag{n}": n for n in range(150)}
    study = make_study("it's 100%", study=SPECIAL_NAME, id=SPECIAL_NAME, settings=settings)
    study.update_summary(datasets=tuple(replace(study.summary.datasets[0], name=name) for name in (SPECIAL_NAME, "..")))
    row = study.add_trial(SPECIAL_NAME, [math.sin(n) for n in range(100)], dataset=SPECIAL_NAME)
    external = {source: {"mcc": n} for n, source in enumerate(("a?", "a!", "..", SPECIAL_NAME * 20))}
    study.finish(models=(make_tested_model(row, external=external),))
    sync_run(study.directory)
    sync_run(study.directory)
    runs = study.get_mlflow_runs()
    parent, trial = runs["it's 100%"], runs[f"[best] search: {SPECIAL_NAME} on {SPECIAL_NAME}"]
    assert server.create_client().get_experiment(parent.info.experiment_id).name == SPECIAL_NAME
    assert len(parent.data.params) == 152 and parent.data.params["data"].startswith("path-")
    assert trial.data.tags["dataset"] == SPECIAL_NAME and len(get_metric_history(trial, "epoch/val_mcc")) == 100
    assert sorted(value for key, value in trial.data.metrics.items() if key.startswith("external/")) == [0, 1, 2, 3]


def test_configured_database_stores_artifacts_in_the_home_directory(study, private_home, monkeypatch):
    (private_home / "mlflow/mlflow.db").rename(private_home / "own.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{private_home}/own.db")
    sync_run(study.directory)
    assert study.get_mlflow_runs()["run"].info.artifact_uri.startswith(private_home.as_uri())
    assert not (private_home / "mlflow/mlflow.db").exists() and not list(Path.cwd().iterdir())


@pytest.mark.parametrize(("hangs", "reason"), [(False, "Connection refused"), (True, "TimeoutError")])
def test_server_error_is_one_line_without_credentials(study, start_broken_server, capsys, monkeypatch, hangs, reason):
    port = start_broken_server(hangs).getsockname()[1]
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    assert main(["sync", study.directory.location]) == 1
    assert capsys.readouterr().err == (
        f"error: Cannot use MLflow at http://127.0.0.1:{port}: {reason}. Check the server and MLFLOW_TRACKING_URI.\n"
    )


def test_sync_rejects_a_directory_without_summary(tmp_path, capsys):
    assert main(["sync", str(tmp_path)]) == 2
    assert "no summary.json" in capsys.readouterr().err


def test_first_fold_has_its_own_test_scores(study):
    row = study.add_trial("final", dataset="fold1")
    fold = make_tested_model(row, test={"mcc": 0.58})
    pooled = make_tested_model(row, name="pooled", dataset="demo", test={"mcc": 0.53}, folds=(fold.name,))
    payload = build_trial_payload(study.summary, row, None, [pooled, fold], 0)
    assert payload.scores["test_mcc"] == 0.58
    assert payload.tags["tested_as"] == fold.name
    (dataset,) = study.summary.datasets
    study.finish(models=(pooled, fold), datasets=(replace(dataset, folds=("fold1",)), replace(dataset, name="fold1")))
    scores = build_study_payload(study.summary, "run", {}).scores
    assert (scores["test_mcc"], scores["fold1/test_mcc"]) == (0.53, 0.58)


def test_copied_run_directory_gets_its_own_mlflow_runs(study, tmp_path):
    study.add_trial("a")
    study.update_summary(status="interrupted")
    sync_run(study.directory)
    copy = RunDirectory(shutil.copytree(study.directory.location, tmp_path / "copy"))
    copy.write_summary(replace(study.summary, status="finished"))
    (tmp_path / "link").symlink_to(tmp_path)
    for directory in (copy, RunDirectory(tmp_path / "link" / "copy")):
        sync_run(directory)
    assert list_run_statuses() == [("copy", "FINISHED"), ("run", "KILLED"), *[("search: a", "FINISHED")] * 2]


def test_identifying_tags_depend_on_the_secret_of_the_run(study):
    study.add_trial("a")
    study.update_summary(status="interrupted")
    for secret in (b"first", b"first", b"second"):
        study.directory.write_file(SECRET_FILE, secret)
        sync_run(study.directory)
    client = server.create_client()
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert len(runs) == 4
    for tags in (run.data.tags for run in runs):
        assert tags["histotune.key"] != compute_digest((tags["histotune.folder"], "study"))


def test_read_only_run_directory_without_a_secret_keeps_its_mlflow_run(study, monkeypatch):
    def refuse_write(name, content):
        raise PermissionError(name)

    study.update_summary(status="interrupted")
    monkeypatch.setattr(study.directory, "create_file", refuse_write)
    for _ in range(2):
        sync_run(study.directory)
    assert study.directory.read_file(SECRET_FILE) is None
    assert list_run_statuses() == [("run", "KILLED")]


def list_run_statuses():
    client = server.create_client()
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return sorted((run.info.run_name, run.info.status) for run in runs)


def test_mlflow_run_of_histotune_0_2_stays_with_its_directory(study, tmp_path):
    client, digest = server.create_client(), compute_digest(study.summary.id)
    tags = {"histotune.folder": digest, "histotune.key": compute_digest((digest, "study"))}
    experiment_id = client.create_experiment("hybrid_b3", server.get_artifact_root())
    client.create_run(experiment_id, tags=tags | {"run_folder": study.directory.location})
    study.finish()
    copy = RunDirectory(shutil.copytree(study.directory.location, tmp_path / "copy"))
    for directory in (copy, study.directory, copy, study.directory):
        sync_run(directory)
    assert list_run_statuses() == [("copy", "FINISHED"), ("run", "FINISHED")]
