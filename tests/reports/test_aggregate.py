import json
import os
import sqlite3
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from histotune.cli import main
from histotune.cli.aggregate import aggregate_runs
from histotune.core.errors import InputError
from histotune.reports.aggregate import join_runs

SCRIPT = Path(__file__).parents[2] / "searches" / "aggregate_stats.py"
ROW = {"A": 2, "B": 20, "C": 40}


def join_summaries(*runs):
    return join_runs([str(run.path) for run in runs], "").summary


def test_script_writes_report_and_mlflow_run(new_run, tmp_path, private_home, capsys, page):
    runs = [new_run(f"r{n}").add_results({f"d{n}": {"A": n, "B": 20 + 3 * n, "C": 40 - n}}) for n in range(3)]
    runs.append(new_run("part").add_results({"part": {"A": 50, "B": 9, "C": 0}}, digests=["d10"]))
    output_directory = tmp_path / "out"
    command = [sys.executable, "-X", "importtime", SCRIPT, *(run.path for run in runs), "--out", output_directory]
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr[-2000:]
    assert not {"torch", "ray"} & {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert os.access(SCRIPT, os.X_OK)
    summary = json.loads((output_directory / "summary.json").read_text())
    assert (summary["format"], summary["status"], summary["verdict"]["different"]) == (3, "finished", True)
    assert "part was left out" in summary["verdict"]["text"] and summary["verdict"]["text"] in process.stdout

    assert main(["stats", str(output_directory / "tables/mcc.csv"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["datasets"] == ["d0", "d1", "d2"] and result["friedman"]["p_permutation"] == pytest.approx(6 / 6**3)

    database = sqlite3.connect(private_home / "mlflow" / "mlflow.db")
    assert database.execute("select name, status from runs").fetchall() == [("out", "FINISHED")]
    database.close()
    assert list(private_home.rglob("report.html"))

    first = (output_directory / "report.html").read_bytes()
    (output_directory / "report.html").unlink()
    assert main(["report", str(output_directory)]) == 0 and (output_directory / "report.html").read_bytes() == first
    assert "part shares tiles with d1" in page(output_directory / "report.html").inner_text("body")


def test_runs_on_same_split_are_merged(new_run):
    first, other = (
        new_run("one").add_results({"d": {"A": 1, "B": 2}}),
        new_run("other").add_dataset("moved", fingerprint="d"),
    )
    other.add_model("C", "moved", 3, validation={"accuracy": 0.9, "mcc": 0.9, "loss": 1})
    summary = join_summaries(first, other)
    assert [dataset.name for dataset in summary.datasets] == ["d"]
    assert [(model.label, model.best) for model in summary.models] == [("A", False), ("B", False), ("C", True)]


def test_datasets_with_equal_names_get_unique_names(new_run):
    runs = [new_run(fingerprint).add_results({"tiles": ROW}, fingerprint=fingerprint) for fingerprint in ("aa", "bb")]
    assert [dataset.name for dataset in join_summaries(*runs).datasets] == ["tiles-aa", "tiles-bb"]


def test_flag_without_effect_does_not_change_protocol(new_run):
    other = new_run("other", settings={"seed": 1, "epochs": 5}).add_results({"e": ROW})
    assert len(join_summaries(new_run().add_results({"d": ROW}), other).models) == 6


@pytest.mark.parametrize(
    ("make_run", "message"),
    [
        (lambda create_run, _: create_run(status="interrupted").add_results({"e": ROW}), "has not finished"),
        (lambda create_run, _: create_run().add_dataset("e"), "has tested no model"),
        (lambda create_run, _: create_run(study="hybrid_b3").add_results({"e": ROW}), "different studies"),
        (lambda create_run, _: create_run(study="aggregate_stats"), "itself an aggregate"),
        (lambda create_run, _: create_run().add_results({"e": {"A": 1, "B": 2}}), "lacks C"),
        (lambda create_run, _: create_run().add_results({"d": ROW}), "both tested A on the same data"),
        (lambda create_run, first: first, "the same run"),
        (
            lambda create_run, first: create_run(recipe=replace(first.recipe, image_size=96)).add_results({"e": ROW}),
            "image_size: 224",
        ),
    ],
)
def test_incomparable_runs_raise_input_error(new_run, tmp_path, make_run, message):
    first = new_run("first").add_results({"d": ROW})
    with pytest.raises(InputError, match=message):
        aggregate_runs([str(first.path), str(make_run(new_run, first).path)], str(tmp_path / "out"), "")
    assert not (tmp_path / "out").exists()


def test_single_model_raises_input_error(new_run):
    with pytest.raises(InputError, match="2 to 50 models"):
        join_summaries(new_run().add_results({"d": {"A": 1}}))


def test_existing_directory_is_not_overwritten(new_run, tmp_path):
    run = new_run().add_results({"d": ROW})
    for output_directory, message in ((run.path, "holds a run of crc_baytune"), (tmp_path, "not empty")):
        with pytest.raises(InputError, match=message):
            aggregate_runs([str(run.path)], str(output_directory), "")
    assert run.directory.read_summary() == run.summary and not list(tmp_path.rglob("report.html"))
