"""Estimate the epochs that `--prune` saves and the score that it loses, from the curves of unpruned searches.

    PYTHONPATH=tests python -m benchmarks.replay_pruning RUN...

Each replay samples `--trials` finished trials of a search, and applies histotune's successive halving to them.
"""

import argparse
import random
from statistics import fmean

from benchmarks.markdown_table import print_header, print_row
from histotune.search import pruning
from histotune.storage.run_directory import RunDirectory


def replay_search(records, metric):
    """Return the fraction of the epochs that pruning would train, and the validation score that it would lose."""
    survivors, completed, epoch_count = list(range(len(records))), [], 0
    for rung in pruning.compute_rungs(records[0].recipe.epochs, 0):
        completed += [index for index in survivors if len(records[index].epochs) <= rung]
        ranking_keys = {
            index: pruning.get_ranking_key_at_rung(records[index], rung, metric)
            for index in survivors
            if index not in completed
        }
        survivors = pruning.select_survivors(ranking_keys)
        epoch_count += rung * (len(ranking_keys) - len(survivors))
    completed += survivors
    epoch_count += sum(len(records[index].epochs) for index in completed)
    scores = [record.best.get_ranking_key(metric)[0] for record in records]
    regret = max(scores) - max(scores[index] for index in completed)
    return epoch_count / sum(len(record.epochs) for record in records), regret


def main():
    """Print one row for each search."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help="run directories")
    parser.add_argument("--trials", type=int, default=15, help="trials per replay (default: 15)")
    parser.add_argument("--draws", type=int, default=1000, help="replays per search (default: 1000)")
    args = parser.parse_args()
    print_header(
        ["Search", "Metric", "Epochs trained", "Mean score lost", "Maximum score lost", "Replays with no loss"]
    )
    for run_directory in map(RunDirectory, args.runs):
        for search in run_directory.read_summary().searches:
            records = [
                run_directory.read_trial_record(row.trial)
                for row in run_directory.read_trial_rows()
                if (row.dataset, row.search, row.status) == (search.dataset, search.name, "finished")
            ]
            samples = (
                random.Random(seed).sample(records, min(args.trials, len(records))) for seed in range(args.draws)
            )
            fractions, regrets = zip(*(replay_search(sample, search.metric) for sample in samples), strict=True)
            cells = [f"{search.name} on {search.dataset}", search.metric, f"{fmean(fractions):.0%}"]
            cells += [f"{fmean(regrets):.4f}", f"{max(regrets):.4f}", f"{regrets.count(0) / len(regrets):.0%}"]
            print_row(cells)


if __name__ == "__main__":
    main()
