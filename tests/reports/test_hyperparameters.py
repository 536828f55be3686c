import csv
from xml.etree import ElementTree

import numpy as np
import pytest

from histotune.core.records import SearchRecord
from histotune.reports.page import write_report

SPACE = {
    "lr": {"kind": "loguniform", "low": 1e-6, "high": 1e-1},
    "optimizer": {"kind": "choice", "values": ["adam", "adamw", "sgd"]},
    "pretrained": {"kind": "choice", "values": [True, False]},
    "batch_size": {"kind": "integer", "low": 8, "high": 64},
    "augment.stain": {"kind": "uniform", "low": 0.0, "high": 0.3},
}


def add_search(run, trial_count, compute_outcome):
    """Add a random search whose trials have the (status, score) that `compute_outcome` returns for a point."""
    rng = np.random.default_rng(0)
    run.add_dataset("d")
    for number in range(1, trial_count + 1):
        point = {"lr": 10 ** rng.uniform(-6, -1), "optimizer": str(rng.choice(SPACE["optimizer"]["values"]))}
        point |= {"pretrained": bool(rng.integers(2)), "batch_size": int(rng.integers(8, 65))}
        point |= {"augment.stain": rng.uniform(0, 0.3)}
        status, score = compute_outcome(point)
        fields = {"stage": "search", "search": "A", "number": number, "hyperparameters": point}
        run.add_trial(f"#{number}", "d", status, (score,), pruned_after=1 if status == "pruned" else None, **fields)
    fields = {"stage": "search", "dataset": "d", "name": "A", "searcher": "random", "metric": "accuracy"}
    return run.update_summary(searches=(SearchRecord(trials=trial_count, space=SPACE, **fields),))


def render_page(run):
    write_report(run.directory, run.summary)
    return (run.path / "report.html").read_text("utf-8")


def read_figure_texts(run, name):
    return {node.text for node in ElementTree.parse(run.path / f"figures/{name}.svg").iterfind(".//{*}text")}


def test_pruned_and_diverged_trials_count_towards_importances(new_run):
    def compute_outcome(point):
        # `lr` and `optimizer` act only through the status, and the scores of unfinished trials are misleading.
        if point["lr"] > 3e-3:
            return "diverged", 0.99
        return "pruned" if point["optimizer"] == "adamw" else "finished", 0.5 + point["augment.stain"]

    run = add_search(new_run(), 80, compute_outcome)
    assert "cannot be told" not in render_page(run)
    rows = csv.DictReader((run.path / "tables/importances-search-d.csv").read_text().splitlines())
    importances = {row["Hyperparameter"]: float(row["Importance"]) for row in rows}
    assert list(importances)[:3] == ["lr", "optimizer", "augment.stain"]
    assert abs(importances["pretrained"]) < 0.03 and abs(importances["batch_size"]) < 0.03
    assert {*SPACE, "pruned", "diverged", "adamw", "True", "False"} <= read_figure_texts(run, "parallel-search-d")
    assert {"Training accuracy", "Training loss", "Validation accuracy"} <= read_figure_texts(run, "curves-search-d")


@pytest.mark.parametrize(("trial_count", "reason"), [(19, "it has 19 distinct trials"), (30, "better than chance")])
def test_few_trials_or_noise_show_no_importances(new_run, trial_count, reason):
    rng = np.random.default_rng(1)
    run = add_search(new_run(), trial_count, lambda _: ("finished", rng.random()))
    page = render_page(run)
    assert "importances cannot be told" in page and reason in page
    assert not list(run.path.glob("*/importances*")) and (run.path / "figures/parallel-search-d.svg").exists()
