"""Measure the CPU time and the file size of the report of a synthetic run as large as CRC-BayTune's.

    PYTHONPATH=tests python -m benchmarks.report_size DIRECTORY

The run has three datasets and eight architectures, each with a search of 10 trials and a baseline.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from histotune.models.architectures import PAPER_ARCHITECTURES
from histotune.reports.page import write_report
from support.run_builder import RunBuilder


def build_run(path):
    """Write the synthetic run to `path`, and return its builder."""
    run, rng = RunBuilder(path, "abcdefgh", tile_count=750), np.random.default_rng(0)
    architecture_pairs, baseline_pairs = [], []
    for dataset in ("kather2016", "crc-val-he-7k", "hospital"):
        run.add_dataset(dataset)
        tuned = []
        for index, architecture in enumerate(PAPER_ARCHITECTURES[:8]):
            name = architecture.name
            run.add_search(name, dataset, rng.uniform(0.8, 0.98, 10).tolist())
            errors = 20 + 12 * index + rng.integers(25)
            tuned.append(run.add_model(name, dataset, errors, stage="search"))
            baseline = run.add_model(f"{name}-baseline", dataset, errors + 2 * index, stage="baseline", contender=False)
            baseline_pairs.append((tuned[-1], baseline))
        architecture_pairs += [(tuned[0], other) for other in tuned[1:]]
    return run.add_comparisons(*architecture_pairs).add_comparisons(*baseline_pairs, title="Tuned against fixed")


def main():
    """Write the run and its report, and print the measurements."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the run directory to write")
    run = build_run(parser.parse_args().directory)
    start = time.process_time()
    write_report(run.directory, run.summary)
    seconds, size_mb = time.process_time() - start, (run.path / "report.html").stat().st_size / 1e6
    print(f"{len(run.summary.models)} models, {len(run.trial_rows)} trials: {seconds:.1f} s of CPU, {size_mb:.1f} MB")


if __name__ == "__main__":
    main()
