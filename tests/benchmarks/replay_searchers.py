"""Compare the samplers on recorded grid searches, without training.

    PYTHONPATH=tests python -m benchmarks.replay_searchers RUN/trials.csv... [--seeds 200]

For each dataset and model, the tables must have the full grid of learning rates and batch sizes. Regret is the grid's
best validation accuracy minus the best that a search has found. It is averaged over the grids for each seed, and its
standard error is over the seeds, so it describes these grids only.
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.markdown_table import print_header, print_row
from histotune.core.spaces import choice
from histotune.search.samplers import SAMPLERS, cap_trial_count, propose_point

GRID_SIZE = 20
TRIAL_COUNT = 10
REPORTED_TRIAL_COUNTS = (5, 7, 10)


def read_grids(paths, stage):
    """Return one `{(lr, batch_size): outcome}` for each dataset and model. An outcome is an accuracy or "diverged"."""
    grids = defaultdict(dict)
    for path in paths:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                if row["stage"] == stage and row["status"] in ("finished", "diverged"):
                    outcome = float(row["val_accuracy"]) if row["status"] == "finished" else "diverged"
                    grids[path, row["dataset"], row["model"]][float(row["lr"]), int(row["batch_size"])] = outcome
    if not grids:
        raise SystemExit(f"The tables have no finished trial in the stage {stage!r}.")
    for (path, dataset, model), grid in grids.items():
        if len(grid) != GRID_SIZE or cap_trial_count(make_space(grid), 100) != GRID_SIZE:
            raise SystemExit(f"{path}: {model} on {dataset} needs a full grid of {GRID_SIZE} points; got {len(grid)}.")
    return list(grids.values())


def make_space(grid):
    """Return the search space that contains the points of `grid`."""
    learning_rates, batch_sizes = (sorted(set(values)) for values in zip(*grid, strict=True))
    return {"lr": choice(*learning_rates), "batch_size": choice(*batch_sizes)}


def get_best_accuracy(outcomes):
    """Return the highest accuracy, or 0 if every trial diverged."""
    return max((outcome for outcome in outcomes if outcome != "diverged"), default=0.0)


def compute_regrets(sampler_name, grid, seed):
    """Return the regret of one search in percentage points, after each of `REPORTED_TRIAL_COUNTS`."""
    space, history = make_space(grid), []
    for _ in range(TRIAL_COUNT):
        point = propose_point(sampler_name, space, seed, TRIAL_COUNT, history)
        history.append((point, grid[point["lr"], point["batch_size"]]))
    optimum, outcomes = get_best_accuracy(grid.values()), [outcome for _, outcome in history]
    return [100 * (optimum - get_best_accuracy(outcomes[:count])) for count in REPORTED_TRIAL_COUNTS]


def evaluate_sampler(sampler_name, grids, seed_count):
    """Return the cells of the sampler's row."""
    regrets_by_seed = [[compute_regrets(sampler_name, grid, seed) for grid in grids] for seed in range(seed_count)]
    cells = [sampler_name]
    for column in range(len(REPORTED_TRIAL_COUNTS)):
        means = [statistics.mean(regrets[column] for regrets in by_grid) for by_grid in regrets_by_seed]
        cells.append(f"{statistics.mean(means):.3f} ± {statistics.stdev(means) / math.sqrt(seed_count):.3f}")
    success_rate = statistics.mean(regrets[-1] == 0 for by_grid in regrets_by_seed for regrets in by_grid)
    return [*cells, f"{success_rate:.0%}"]


def main():
    """Print one row for each sampler."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", type=Path, help="trials.csv files")
    parser.add_argument("--seeds", type=int, default=200, help="searches per sampler and grid (default: 200)")
    parser.add_argument("--stage", default="search", help="the stage that ran the grids (default: search)")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error(f"--seeds must be at least 2 for a standard error; got {args.seeds}")
    grids = read_grids(args.tables, args.stage)
    print(f"Regret in points of validation accuracy, mean ± standard error: {len(grids)} grids, {args.seeds} seeds.\n")
    regret_columns = [f"After {count} trials" for count in REPORTED_TRIAL_COUNTS]
    print_header(["Searcher", *regret_columns, f"Found the best in {TRIAL_COUNT}"])
    for sampler_name in SAMPLERS:
        print_row(evaluate_sampler(sampler_name, grids, args.seeds))


if __name__ == "__main__":
    main()
