"""Measure the wall-clock time of each command, on a small and a large generated input.

    PYTHONPATH=tests python -m benchmarks.interfaces [small] [large]

The study is Hybrid-B3's search and final stage: one epoch of MobileNetV2 at 32 px from random weights, on random tiles.
The time of the first training step is not recorded: it lies between the start of the first trial and the end of its
epoch. The overhead per trial is the median time from one trial's last epoch to the start of the next trial. Building a
trial's network counts as training.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.data_scaling import CACHE_PIXELS_SOURCE, write_tiles
from benchmarks.markdown_table import print_header, print_row
from benchmarks.timing import CommandError, time_command
from histotune.core.predictions import Predictions
from histotune.storage.run_directory import RunDirectory
from support.loopback import BIN_DIRECTORY

HISTOTUNE = BIN_DIRECTORY / "histotune"
TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class InputSize:
    """The sizes of the generated inputs."""

    tile_count: int
    trial_count: int
    recorded_trial_count: int
    """Trials in the run directory that `report` and `sync` read."""
    prediction_count: int
    table_shape: tuple
    """Datasets and models in the score table that `stats` reads."""


SIZES = {"small": InputSize(200, 12, 20, 500, (3, 8)), "large": InputSize(5000, 4, 1000, 100_000, (30, 20))}


def write_score_table(path, dataset_count, model_count):
    """Write a CSV table of random scores."""
    scores = np.random.default_rng(0).uniform(0.8, 1, (dataset_count, model_count))
    header = ["dataset", *(f"model{index}" for index in range(model_count))]
    rows = [[f"set{index}", *(f"{score:.4f}" for score in row)] for index, row in enumerate(scores)]
    path.write_text("".join(",".join(row) + "\n" for row in [header, *rows]))


def write_predictions(path, tile_count, seed):
    """Write a predictions file with 9 classes and 50 slides."""
    labels, rng = np.arange(tile_count) % 9, np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(9), tile_count) * 0.8 + 0.2 * np.eye(9)[labels]
    paths = tuple(f"{index}.tif" for index in range(tile_count))
    groups = tuple(f"slide{index % 50}" for index in range(tile_count))
    predictions = Predictions(tuple("abcdefghi"), paths, groups, labels, probabilities.argmax(1), probabilities)
    path.write_bytes(predictions.to_csv())


def write_extended_run(run_path, destination, trial_count):
    """Copy a run directory, and pad its search to `trial_count` trials with copies of the first one."""
    run_directory, rng = RunDirectory(shutil.copytree(run_path, destination)), np.random.default_rng(0)
    rows = run_directory.read_trial_rows()
    search_rows = [row for row in rows if row.search]
    first_row, record = search_rows[0], run_directory.read_trial_record(search_rows[0].trial)
    for trial_number in range(len(search_rows) + 1, trial_count + 1):
        point, trial_id = {"lambda": rng.uniform(0, 1), "gamma": rng.uniform(0.5, 5)}, f"{trial_number:016x}"
        recipe = record.recipe.with_hyperparameters(point)
        run_directory.write_trial_record(replace(record, id=trial_id, recipe=recipe, checkpoint=None))
        identity = {"name": f"{first_row.search} #{trial_number}", "number": trial_number, "trial": trial_id}
        rows.append(replace(first_row, **identity, hyperparameters=first_row.hyperparameters | point))
    run_directory.write_trial_rows(rows)


def iterate_trial_latencies(run_path, study_start_time):
    """Yield the name and the seconds of each latency that the trial records give."""
    run_directory = RunDirectory(run_path)
    records = [run_directory.read_trial_record(row.trial) for row in run_directory.read_trial_rows() if row.search]
    starts, ends = sorted(record.started for record in records), sorted(record.epochs[-1].ended for record in records)
    yield "a study, to its first trial's start", starts[0] - study_start_time
    yield "a study, to the end of its first epoch", ends[0] - study_start_time
    gaps = []
    for end in ends:  # The next trial starts on the first idle worker.
        if starts := [start for start in starts if start > end]:
            gaps.append(starts.pop(0) - end)
    yield "overhead per trial", statistics.median(gaps) if gaps else None


def measure_commands(size, work_directory):
    """Yield the name and the seconds of each measurement. The seconds are None if the command failed."""

    def run_command(*command, home="home"):
        try:
            return time_command(command, work_directory / home, TIMEOUT_SECONDS)
        except CommandError as error:
            print(f"{' '.join(map(str, command))} failed: {error}", file=sys.stderr)
            return None

    def measure_seconds(*command, home="home"):
        timing = run_command(*command, home=home)
        return timing and timing.seconds

    tile_directory, run_path, extended_path = (work_directory / name for name in ("tiles", "run", "extended"))
    table_path, *prediction_paths = (work_directory / name for name in ("table.csv", "a.csv", "b.csv"))
    write_tiles(tile_directory, size.tile_count, 64)
    write_score_table(table_path, *size.table_shape)
    for seed, path in enumerate(prediction_paths, 1):
        write_predictions(path, size.prediction_count, seed)
    study = [HISTOTUNE, "run", "hybrid_b3", "--data", tile_directory, "--out", run_path, "--stages", "search,final"]
    study += ["--models", "MobileNetV2", "--no-pretrained", "--image-size", 32]
    study += ["--trials", size.trial_count, "--epochs", 1, "--final-epochs", 1]
    cache_pixels = [sys.executable, "-c", CACHE_PIXELS_SOURCE, tile_directory, 224]

    yield "`--help`", measure_seconds(HISTOTUNE, "--help")
    yield "`run STUDY --help`", measure_seconds(HISTOTUNE, "run", "hybrid_b3", "--help")
    yield "`--dry-run`, on new tiles", measure_seconds(*study, "--dry-run", home="dry")
    yield "checking new tiles and caching them at 224 px", measure_seconds(*cache_pixels, home="new")
    shutil.rmtree(work_directory / "new")
    yield "`stats`", measure_seconds(HISTOTUNE, "stats", table_path)
    yield "`compare`", measure_seconds(HISTOTUNE, "compare", *prediction_paths)
    study_timing = run_command(*study)
    yield "a study, in total", study_timing and study_timing.seconds
    if study_timing:
        yield from iterate_trial_latencies(run_path, study_timing.start_time)
        yield "a resume of the finished study", measure_seconds(*study)
        write_extended_run(run_path, extended_path, size.recorded_trial_count)
        yield "`report`", measure_seconds(HISTOTUNE, "report", extended_path)
        yield "`sync`, to a new database", measure_seconds(HISTOTUNE, "sync", extended_path, home="mirror")
        yield "`sync`, with nothing to add", measure_seconds(HISTOTUNE, "sync", extended_path, home="mirror")


def main():
    """Print one column for each size. The exit status is 1 if a command failed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", help="small or large (default: both)")
    names = parser.parse_args().sizes or list(SIZES)
    if unknown := set(names) - set(SIZES):
        parser.error(f"SIZE must be small or large, not {min(unknown)}")
    rows = {}
    for name in names:
        size = SIZES[name]
        print(
            f"{name.capitalize()}: {size.tile_count:,} tiles and {size.trial_count} trials; `stats` on "
            f"{size.table_shape[0]} datasets by {size.table_shape[1]} models; `compare` on {size.prediction_count:,} "
            f"tiles; `report` and `sync` on {size.recorded_trial_count:,} trials.",
            flush=True,
        )
        with tempfile.TemporaryDirectory(prefix="histotune-bench-") as work_directory:
            for step, seconds in measure_commands(size, Path(work_directory)):
                rows.setdefault(step, {})[name] = "failed" if seconds is None else f"{seconds:.2f}"
    print()
    print_header(["Seconds", *names])
    for step, cells in rows.items():
        print_row([step, *(cells.get(name, "–") for name in names)])
    sys.exit(any("failed" in cells.values() for cells in rows.values()))


if __name__ == "__main__":
    main()
