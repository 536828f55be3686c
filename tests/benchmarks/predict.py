"""The speed of `histotune predict` and of `Classifier.predict` against an expert's script, on a GPU if there is one.

    PYTHONPATH=platform:tests python -m benchmarks.predict [--model DenseNet201] [--tiles N] [--data DIR]

It needs neither Ray nor MLflow, nor a network unless `--pretrained` is given. Each side has a new process, every core,
an empty cache, and the same weights and files. A command is timed from its start to its exit. An API call is timed from
the end of the imports, and includes loading the model. The expert (peer_predict.py) runs once for both rows.
"""

import argparse
import csv
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import peer_training
from benchmarks.markdown_table import print_header, print_row
from histotune.core.recipes import Recipe
from histotune.data.readers.images import SUFFIXES
from histotune.data.transforms.augment import to_float_tensor
from histotune.data.transforms.preprocessing import preprocess_tile
from histotune.inference.saved_model import load_classifier, serialize_model
from histotune.models.hardware import detect_hardware
from histotune.models.network import build_network

CLASSES = tuple("abcdefgh")
CALIBRATION_TILES = 16
LOGIT_STANDARD_DEVIATION = 3


def generate_tiles(directory, count, size):
    generator = np.random.default_rng(0)
    for index in range(count):
        side_length = int(generator.integers(4, max(5, size // 2)))
        coarse = generator.integers(0, 128, 3) + generator.integers(0, 128, (side_length, side_length, 3))
        Image.fromarray(coarse.astype(np.uint8)).resize((size, size)).save(directory / f"{index:07}.tif")


def copy_tiles(source, directory, count):
    paths = sorted(path for path in source.rglob("*") if path.suffix.lower() in SUFFIXES)
    if len(paths) < count:
        sys.exit(f"--tiles is {count}, but {source} has only {len(paths)} image files.")
    for index in range(count):
        path = paths[index * len(paths) // count]
        shutil.copyfile(path, directory / f"{index:07}{path.suffix}")


@torch.no_grad()
def write_model(args, directory, paths):
    """Save a network whose random head is scaled so that the tiles get different classes."""
    # With a depth, the batch norms of random weights are calibrated.
    recipe = Recipe(model=args.model, pretrained=args.pretrained, image_size=args.image_size, head="linear", depth=1)
    network = build_network(recipe, len(CLASSES)).eval()
    sample = paths[:: max(1, len(paths) // CALIBRATION_TILES)]
    pixels = np.stack([preprocess_tile(path, args.image_size, None, None) for path in sample])
    layer = network.head.classes
    layer.weight.normal_(generator=torch.Generator().manual_seed(0))
    logits = network(to_float_tensor(torch.from_numpy(pixels)))
    scale = LOGIT_STANDARD_DEVIATION / logits.std(0).mean()
    layer.weight *= scale
    layer.bias -= scale * logits.mean(0)
    for name, content in serialize_model(network, CLASSES, None).items():
        (directory / name).write_bytes(content)


def call_api(root):
    start_time, paths = time.perf_counter(), sorted((root / "tiles").iterdir())
    probabilities = load_classifier(root / "model").to(detect_hardware().device).predict(paths)
    print(time.perf_counter() - start_time)
    np.save(root / "api.npy", probabilities)


def run_process(arguments, environment):
    """Return the wall-clock seconds, the CPU seconds and the last line of output of a new Python process."""
    start_time, start_cpu_seconds = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as home_directory:
        environment = os.environ | environment | {"HISTOTUNE_HOME": home_directory}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        seconds = time.perf_counter() - start_time
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds, output.splitlines()[-1]


def measure_sides(root, batch_size):
    """Return histotune's and the expert's seconds for each row of the table."""
    model, tiles = root / "model", root / "tiles"
    command_seconds, command_cpu_seconds, _ = run_process(
        ["-m", "histotune", "predict", model, tiles, "--out", root / "command.csv"], {}
    )
    peer_seconds, peer_cpu_seconds, peer_call_seconds = run_process(
        ["-m", "benchmarks.peer_predict", model, tiles, root / "expert.csv", batch_size],
        peer_training.MALLOC_ENVIRONMENT,
    )
    *_, call_seconds = run_process(["-m", __spec__.name, "--root", root], {})
    return {
        "command": (command_seconds, peer_seconds),
        "command, CPU time": (command_cpu_seconds, peer_cpu_seconds),
        "Python API": (float(call_seconds), float(peer_call_seconds)),
    }


def read_probabilities(path):
    with path.open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["path"])
    return np.array([[float(row[f"p_{name}"]) for name in CLASSES] for row in rows])


def print_results(root, runs):
    expected = read_probabilities(root / "expert.csv")
    print_header(["Interface", "histotune, s", "Expert, s", "Ratio", "Same class", "Largest probability difference"])
    for name in runs[0]:
        seconds, peer_seconds = (statistics.median(run[name][side] for run in runs) for side in (0, 1))
        actual = np.load(root / "api.npy") if name == "Python API" else read_probabilities(root / "command.csv")
        agreement = f"{(actual.argmax(1) == expected.argmax(1)).sum():,} of {len(expected):,}"
        times = f"{seconds:.1f}", f"{peer_seconds:.1f}", f"{peer_seconds / seconds:.2f}×"
        print_row([name, *times, agreement, f"{np.abs(actual - expected).max():.1g}"])
    print(f"\nThe expert predicted {len(set(expected.argmax(1)))} of the {len(CLASSES)} classes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="EfficientNet-B3", help="a paper's name for a timm network, or timm's")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--tiles", type=int, default=5000)
    parser.add_argument("--data", type=Path, help="a directory of tiles (default: generated tiles)")
    parser.add_argument("--pretrained", action="store_true", help="use ImageNet weights under the random head")
    parser.add_argument("--repeats", type=int, default=1, help="interleaved runs, of which the median is printed")
    default_batch_size = 128 if torch.cuda.is_available() else 32
    parser.add_argument("--batch-size", type=int, default=default_batch_size, help="the expert's")
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.tiles < 2 or args.repeats < 1:
        parser.error(f"it takes at least 2 tiles and 1 repeat, not {args.tiles} and {args.repeats}")
    if args.root:
        call_api(args.root)
        return
    print(f"{args.model}, {args.tiles:,} tiles at {args.image_size} px, {detect_hardware().processor}\n", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for name in ("model", "tiles"):
            (root / name).mkdir()
        if args.data:
            copy_tiles(args.data, root / "tiles", args.tiles)
        else:
            generate_tiles(root / "tiles", args.tiles, args.image_size)
        write_model(args, root / "model", sorted((root / "tiles").iterdir()))
        print_results(root, [measure_sides(root, args.batch_size) for _ in range(args.repeats)])


if __name__ == "__main__":
    main()
