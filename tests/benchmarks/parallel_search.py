"""Measure the regret of searches in rounds against that of sequential searches, on standard test functions.

    PYTHONPATH=tests python -m benchmarks.parallel_search [--searcher tpe] [--seeds 100]

Regret is the best value found minus the function's global minimum. A sequential search needs one round per trial.
"""

import argparse
import math
import statistics

import numpy as np

from benchmarks.markdown_table import print_header, print_row
from histotune.core.spaces import uniform
from histotune.search.samplers import propose_point

SEQUENTIAL_TRIALS = 32
PARALLEL_TRIALS = 8
ROUND_COUNTS = (4, 6, 7, 8)

HARTMANN_WEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
HARTMANN_3_SCALES = np.array([[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]])
HARTMANN_3_CENTRES = 1e-4 * np.array([[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]])
HARTMANN_6_SCALES = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
HARTMANN_6_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def compute_branin_regret(x):
    """Return the regret of the Branin function."""
    square = (x[1] - 5.1 / (4 * math.pi**2) * x[0] ** 2 + 5 / math.pi * x[0] - 6) ** 2
    return square + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x[0]) + 10 - 0.397887


def compute_camel_regret(x):
    """Return the regret of the six-hump camel function."""
    return (4 - 2.1 * x[0] ** 2 + x[0] ** 4 / 3) * x[0] ** 2 + x[0] * x[1] + (4 * x[1] ** 2 - 4) * x[1] ** 2 + 1.031628


def compute_hartmann_regret(x):
    """Return the regret of the Hartmann function in three or six dimensions."""
    scales, centres, minimum = {
        3: (HARTMANN_3_SCALES, HARTMANN_3_CENTRES, -3.86278),
        6: (HARTMANN_6_SCALES, HARTMANN_6_CENTRES, -3.32237),
    }[len(x)]
    return float(-HARTMANN_WEIGHTS @ np.exp(-(scales * (np.array(x) - centres) ** 2).sum(axis=1))) - minimum


FUNCTIONS = {
    "Branin": (compute_branin_regret, [(-5, 10), (0, 15)]),
    "six-hump camel": (compute_camel_regret, [(-3, 3), (-2, 2)]),
    "Hartmann 3": (compute_hartmann_regret, [(0, 1)] * 3),
    "Hartmann 6": (compute_hartmann_regret, [(0, 1)] * 6),
}


def run_search(function_name, searcher, seed, trial_count, parallel_trials):
    """Return the regret of each trial. No score of a round is known until the sampler waits for it."""
    compute_regret, bounds = FUNCTIONS[function_name]
    space = {f"x{index}": uniform(*bound) for index, bound in enumerate(bounds)}
    history, regrets = [], []
    while len(history) < trial_count:
        if point := propose_point(searcher, space, seed, trial_count, history, parallel_trials):
            history.append((point, "running"))
            regrets.append(compute_regret(list(point.values())))
        else:
            history = [(point, -regret) for (point, _), regret in zip(history, regrets, strict=True)]
    return regrets


def format_mean(values):
    """Return the mean of `values` with its standard error."""
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / math.sqrt(len(values)):.3f}"


def main():
    """Print one row for each function."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--searcher", choices=["tpe", "gp"], default="tpe", help="the sampler (default: tpe)")
    parser.add_argument("--seeds", type=int, default=100, help="searches per function and method (default: 100)")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error(f"--seeds must be at least 2 for a standard error; got {args.seeds}")
    trial_count, seeds = PARALLEL_TRIALS * ROUND_COUNTS[-1], range(args.seeds)
    round_columns = [f"{count} rounds of {PARALLEL_TRIALS}" for count in ROUND_COUNTS]
    print_header(["Function", f"{SEQUENTIAL_TRIALS} sequential trials", *round_columns, f"{trial_count} random trials"])
    for name in FUNCTIONS:
        sequential = [min(run_search(name, args.searcher, seed, SEQUENTIAL_TRIALS, 1)) for seed in seeds]
        parallel = [run_search(name, args.searcher, seed, trial_count, PARALLEL_TRIALS) for seed in seeds]
        by_round = [[min(regrets[: PARALLEL_TRIALS * count]) for regrets in parallel] for count in ROUND_COUNTS]
        random = [min(run_search(name, "random", seed, trial_count, 1)) for seed in seeds]
        print_row([name, *map(format_mean, [sequential, *by_round, random])])


if __name__ == "__main__":
    main()
