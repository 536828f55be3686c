"""Time the papers' searches with histotune, a stock Ray Tune script and an expert's Ray Tune script.

    PYTHONPATH=tests python -m benchmarks.searches [WORKLOAD...] [--data DIR] [--smoke] [--sides a,b] [--json FILE]
    PYTHONPATH=tests python -m benchmarks.searches --sides histotune --compare-checkout DIR

The side "compiled" is the expert with torch.compile. On a GPU, the workloads have the size of Kather 2016 at 224 px.
`--data generated` needs no network: it uses tiles of noise and random weights.

The sides run sequentially, each in a new process and HISTOTUNE_HOME, on the same tiles, split and cores. histotune runs
first, and the peers (peer_search.py) receive the recipes that it trained. With --compare-checkout, the histotune in DIR
runs the same command right after this one, with the same installed libraries, and a second table compares the two.

"Total" is the time from process start to exit. For histotune it includes work that the peers skip: the data audit,
MLflow, the report and, in CRC-BayTune, test-set evaluation. "Search" is the time from process start to the end of the
last trial. The score is the best validation score of a trial that was not pruned, averaged over the architectures.
"""

import argparse
import compileall
import csv
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.markdown_table import print_header, print_row
from benchmarks.timing import REPOSITORY_ROOT, CommandError, time_command
from histotune.core.errors import HistotuneError
from histotune.data.dataset import load_datasets
from histotune.data.options import Reading
from histotune.models.architectures import PAPER_ARCHITECTURES
from histotune.models.hardware import detect_hardware
from histotune.models.registry import resolve_model

SIDES = ("histotune", "stock", "expert", "compiled")
HAS_GPU = torch.cuda.is_available()
DEFAULT_SIDES = SIDES if HAS_GPU else SIDES[:3]
"""On two cores, compiling takes longer than it saves in any workload."""
GENERATED = "generated"
CHECKOUT_SIDE = "checkout"
SEED = 42


@dataclass(frozen=True)
class Workload:
    """The search stage of one study at a fixed size. Empty `classes` selects all classes."""

    study: str
    metric: str
    models: tuple
    classes: tuple
    tiles_per_class: int
    image_size: int
    epoch_count: int
    trial_count: int
    pretrained: bool = True
    prune: bool = False


def make_workloads(smoke=False, pretrained=True):
    """Return the workloads by name. `smoke` selects the shortest useful sizes."""
    models = tuple(architecture.name for architecture in PAPER_ARCHITECTURES[:8])
    densenet = Workload(
        "crc_baytune",
        "accuracy",
        models[:1],
        ("NORM", "STR", "LYM"),
        tiles_per_class=40,
        image_size=224,
        epoch_count=20,
        trial_count=10,
        pretrained=pretrained,
    )
    # The weights of three architectures are not available on every machine, and --no-pretrained applies to all eight.
    eight = replace(densenet, models=models, pretrained=False, tiles_per_class=60, image_size=96, epoch_count=3)
    hybrid = Workload(
        "hybrid_b3", "mcc", ("EfficientNet-B3",), (), tiles_per_class=86, image_size=64, epoch_count=5, trial_count=20
    )
    hybrid = replace(hybrid, pretrained=pretrained)
    if HAS_GPU:
        size = {"tiles_per_class": 160, "trial_count": 4, "epoch_count": 3} if smoke else {"tiles_per_class": 600}
        densenet, eight, hybrid = (replace(item, image_size=224, **size) for item in (densenet, eight, hybrid))
    elif smoke:
        densenet = replace(densenet, tiles_per_class=14, image_size=64, epoch_count=2, trial_count=2)
        eight = replace(eight, tiles_per_class=7, epoch_count=1, trial_count=1)
        hybrid = replace(hybrid, tiles_per_class=7, image_size=32, epoch_count=2, trial_count=2)
    return {"densenet": densenet, "eight": eight, "hybrid": hybrid, "hybrid-prune": replace(hybrid, prune=True)}


def list_splits(workload):
    """Return the split of each tile of a class."""
    held_out_count = round(0.15 * workload.tiles_per_class)
    return ["val", "test"] * held_out_count + ["train"] * (workload.tiles_per_class - 2 * held_out_count)


def write_generated_tiles(workload, tile_directory):
    """Write tiles of noise, with a tint for each class, to `tile_directory/SPLIT/CLASS`."""
    generator = np.random.default_rng(SEED)
    for class_name in workload.classes or "abcdefgh":
        tint = generator.integers(0, 100, 3)
        for index, split in enumerate(list_splits(workload)):
            (directory := tile_directory / split / class_name).mkdir(parents=True, exist_ok=True)
            pixels = tint + generator.integers(0, 156, (150, 150, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.tif")


def write_subset(source, workload, tile_directory):
    """Copy a seeded sample of `source` to `tile_directory/SPLIT/CLASS`, which histotune and ImageFolder both read."""
    tiles = load_datasets([source], [], Reading(classes=workload.classes, split="tile"), SEED)[0][0].tiles
    for label, class_name in enumerate(tiles.classes):
        paths = {tiles.digests[index]: path for index, path in enumerate(tiles.paths) if tiles.labels[index] == label}
        sample = random.Random(SEED).sample(sorted(paths.values()), workload.tiles_per_class)
        for index, (split, path) in enumerate(zip(list_splits(workload), sample, strict=True)):
            class_directory = tile_directory / split / class_name
            class_directory.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(tiles.root, path), class_directory / f"{index}{Path(path).suffix}")


def copy_checkout(checkout, destination):
    """Copy and byte-compile the package and the studies, so that no checkout is timed while it compiles or changes."""
    for name in ("platform", "searches"):
        shutil.copytree(checkout / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(destination, quiet=1)
    return destination


def warm_library_caches():
    """Import the large libraries once, so that the first side does not pay for a cold page cache or font cache."""
    source = "import bayes_opt, matplotlib.font_manager, mlflow, optuna, ray.tune, timm"
    subprocess.run([sys.executable, "-c", source], env=os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}, check=True)


def run_histotune(workload, tile_directory, home_directory, timeout_seconds, checkout):
    """Run the workload with the histotune in `checkout`, and return the timing and the trials.

    Only the command line and the documented files of a run directory are used, so any version can run.
    """
    run_directory = home_directory / "run"
    command = [sys.executable, "-P", "-m", "histotune", "run", workload.study, "--stages", "search", "--seed", SEED]
    command += ["--data", tile_directory, "--out", run_directory, "--models", ",".join(workload.models)]
    command += ["--trials", workload.trial_count, "--epochs", workload.epoch_count, "--image-size", workload.image_size]
    command += ["--no-pretrained"] * (not workload.pretrained) + ["--prune"] * workload.prune
    timing, trials = time_command(command, home_directory, timeout_seconds, checkout), []
    for row in csv.DictReader((run_directory / "trials.csv").read_text("utf-8-sig").splitlines()):
        record_path = run_directory / "trials" / row["trial"] / "record.json"
        trials.append(
            {
                "model": row["model"],
                "score": float(row[f"val_{workload.metric}"] or "nan"),
                "epoch_count": float(row["epochs_run"] or 0),
                "finished": row["status"] == "finished",
                "end_time": record_path.stat().st_mtime,
                "recipe": json.loads(record_path.read_bytes())["recipe"],
            }
        )
    return timing, trials


def run_peer(workload, tile_directory, home_directory, timeout_seconds, side, recipes):
    """Train `recipes` with peer_search.py, and return the timing and the trials."""
    home_directory.mkdir()
    config = {"recipes": recipes, "tile_directory": str(tile_directory), "expert": side != "stock"}
    config["compile"] = side == "compiled"
    config_path = home_directory / "config.json"
    config_path.write_text(json.dumps(config | {"metric": workload.metric, "prune": workload.prune}))
    command = [sys.executable, "-m", "benchmarks.peer_search", config_path]
    timing = time_command(command, home_directory, timeout_seconds)
    return timing, json.loads((home_directory / "trials.json").read_text())


def summarize_run(timing, trials):
    """Return the result of one side as a JSON-serializable dictionary."""
    finished = [trial for trial in trials if trial["finished"]]
    models = {trial["model"] for trial in finished}
    best_scores = [max(trial["score"] for trial in finished if trial["model"] == model) for model in models]
    return asdict(timing) | {
        "search_seconds": max(trial["end_time"] for trial in trials) - timing.start_time,
        "score": statistics.mean(best_scores),
        "epoch_count": sum(trial["epoch_count"] for trial in trials),
        "trials": trials,
    }


def format_values(results, field, format_spec, unit=1):
    """Join `field` of each result with slashes. A missing result is shown as a dash."""
    return " / ".join(format(result[field] / unit, format_spec) if result else "–" for result in results)


class SearchBenchmark:
    """Runs each side of each workload at most once, and formats the results."""

    def __init__(self, args, work_directory):
        self.args = args
        self.work_directory = work_directory
        sizes = {name: value for name in ("trial_count", "tiles_per_class") if (value := getattr(args, name))}
        workloads = make_workloads(args.smoke, pretrained=args.data != GENERATED)
        self.workloads = {name: replace(workload, **sizes) for name, workload in workloads.items()}
        self.results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
        self.failure_count = 0
        self._attempted_keys = set()
        self._checkouts = {
            side: copy_checkout(checkout, work_directory / side)
            for side, checkout in {"histotune": REPOSITORY_ROOT, CHECKOUT_SIDE: args.compare_checkout}.items()
            if checkout
        }

    def ensure_result(self, name, side):
        """Return the result of `side` on the workload `name`, running it first if it is requested and has not run.

        Returns None if the side failed, or if it is not requested and the JSON file has no result of this size.
        """
        workload, key = self.workloads[name], f"{name}/{side}"
        if workload.prune and side == "stock":  # The stock script does not prune.
            return self.ensure_result("hybrid", side)
        settings = json.loads(json.dumps(asdict(workload) | {"data": self.args.data}))
        if side in self.args.sides and key not in self._attempted_keys:
            self._attempted_keys.add(key)
            self.results.pop(key, None)
            try:
                self.results[key] = result = summarize_run(*self._run_side(name, side)) | {"workload": settings}
                print(f"{key}: {result['seconds']:.1f} s, {result['cpu_seconds']:.0f} s of CPU", file=sys.stderr)
            except (CommandError, OSError, ValueError, KeyError) as error:  # The other sides still run.
                self.failure_count += 1
                print(f"{key} failed: {error}", file=sys.stderr)
            if self.args.json:
                self.args.json.write_text(json.dumps(self.results, indent=1))
        result = self.results.get(key)
        return result if result and result["workload"] == settings else None

    def _run_side(self, name, side):
        workload, unpruned_name = self.workloads[name], name.removesuffix("-prune")
        tile_directory, home_directory = self.work_directory / unpruned_name, self.work_directory / f"{name}-{side}"
        if not tile_directory.exists() and self.args.data == GENERATED:
            write_generated_tiles(workload, tile_directory)
        elif not tile_directory.exists():
            write_subset(self.args.data, workload, tile_directory)
        for model in workload.models if workload.pretrained else ():
            resolve_model(model).fetch_weights()  # Downloads are not timed.
        try:
            if side in self._checkouts:
                return run_histotune(workload, tile_directory, home_directory, self.args.timeout, self._checkouts[side])
            if not (reference := self.ensure_result(unpruned_name, "histotune")):
                raise CommandError(f"it needs the recipes of {unpruned_name}/histotune, from this run or from --json.")
            recipes = [trial["recipe"] for trial in reference["trials"]]
            return run_peer(workload, tile_directory, home_directory, self.args.timeout, side, recipes)
        finally:
            shutil.rmtree(home_directory, ignore_errors=True)  # Checkpoints take gigabytes.

    def list_sides(self):
        """Return histotune, and the peers that are requested or that the JSON file has."""
        stored = {key.partition("/")[2] for key in self.results}
        return [side for side in SIDES if side in {"histotune", *self.args.sides, *stored}]

    def compare_with_peers(self, name):
        """Return the cells of the workload's row in the table of histotune and the peers."""
        workload = self.workloads[name]
        current, *peers = results = [self.ensure_result(name, side) for side in self.list_sides()]
        cells = [
            name,
            f"{workload.tiles_per_class} tiles per class, {workload.image_size} px, "
            f"{workload.trial_count} × {workload.epoch_count} epochs",
        ]
        for field in ("seconds", "search_seconds"):
            ratios = [f"{peer[field] / current[field]:.1f}×" if peer and current else "–" for peer in peers]
            cells += [format_values(results, field, ".0f"), " / ".join(ratios)]
        score = f"{workload.metric} {format_values(results, 'score', '.3f')}"
        if workload.prune and current and (unpruned := self.ensure_result("hybrid", "histotune")):
            score += f"; {current['score'] - unpruned['score']:+.4f} against histotune without pruning"
        return [
            *cells,
            score,
            format_values(results, "epoch_count", "g"),
            format_values(results, "peak_bytes", ".2f", 1e9),
        ]

    def compare_with_checkout(self, name):
        """Return the cells of the workload's row in the table of this checkout and --compare-checkout."""
        current, other = results = [self.ensure_result(name, side) for side in ("histotune", CHECKOUT_SIDE)]
        cells = [name]
        for field in ("seconds", "search_seconds"):
            difference = f"{current[field] - other[field]:+.1f}" if current and other else "–"
            cells += [format_values(results, field, ".1f"), difference]
        cells += [format_values(results, "cpu_seconds", ".0f"), format_values(results, "score", ".3f")]
        return [*cells, format_values(results, "epoch_count", "g"), format_values(results, "peak_bytes", ".2f", 1e9)]


def parse_arguments():
    """Parse and validate the command line."""
    names = list(make_workloads())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"{', '.join(names)} (default: all)")
    parser.add_argument("--data", default="kather2016", help="Kather 2016 by name or directory, or generated")
    parser.add_argument("--smoke", action="store_true", help="use a short form")
    parser.add_argument("--trials", type=int, dest="trial_count", help="per search, in place of the workload's")
    parser.add_argument("--tiles-per-class", type=int, help="in place of the workload's")
    parser.add_argument("--sides", nargs="+", default=DEFAULT_SIDES, help=f"default: {', '.join(DEFAULT_SIDES)}")
    parser.add_argument("--compare-checkout", type=Path, metavar="DIR", help="also time the histotune in this checkout")
    parser.add_argument("--json", type=Path, help="file that stores each result, and supplies those of omitted sides")
    parser.add_argument("--timeout", type=float, default=2400, metavar="SECONDS", help="per side (default: 2400)")
    args = parser.parse_args()
    args.names, args.sides = args.names or names, ",".join(args.sides).split(",")
    if unknown := (set(args.names) - set(names)) | (set(args.sides) - set(SIDES)):
        parser.error(f"{min(unknown)} is not a workload ({', '.join(names)}) or a side ({', '.join(SIDES)})")
    if args.compare_checkout:
        if not all((args.compare_checkout / path).is_dir() for path in ("platform/histotune", "searches")):
            parser.error(f"--compare-checkout {args.compare_checkout} must contain platform/histotune and searches")
        args.sides.append(CHECKOUT_SIDE)
    return args


def main():
    """Run the benchmark and print its tables. The exit status is 1 if a side failed."""
    args, checkout_rows = parse_arguments(), []
    warm_library_caches()
    quality_columns = ["Best validation score", "Epochs", "Peak memory, GB"]
    with tempfile.TemporaryDirectory(prefix="histotune-bench-") as work_directory:
        benchmark = SearchBenchmark(args, Path(work_directory))
        sides = " / ".join(benchmark.list_sides())
        print(f"{detect_hardware().processor}. Cells are {sides}, and speedups are over each peer.\n")
        print_header(["Workload", "Size", "Total, s", "Speedup", "Search, s", "Speedup", *quality_columns])
        for name in args.names:
            if args.compare_checkout:
                checkout_rows.append(benchmark.compare_with_checkout(name))
            print_row(benchmark.compare_with_peers(name))
    if checkout_rows:
        print(f"\nCells are this checkout / {args.compare_checkout}. A positive difference is a slowdown.\n")
        print_header(["Workload", "Total, s", "Difference", "Search, s", "Difference", "CPU, s", *quality_columns])
        for cells in checkout_rows:
            print_row(cells)
    sys.exit(1 if benchmark.failure_count else 0)


if __name__ == "__main__":
    try:
        main()
    except HistotuneError as error:
        sys.exit(str(error))
