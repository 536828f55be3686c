"""One trial's speed three ways: stock, expert, and histotune's trainer. It runs on a GPU if there is one.

    PYTHONPATH=platform:tests python -m benchmarks.trainer [--model DenseNet201] [--tiles N] [--profile]

It needs only torch, torchvision, timm, numpy, PIL and safetensors. Each side has a fresh process, every core, random
weights and its paper's recipe, on tiles of noise. The peers read files, and histotune reads its pixel cache.
A lone trial shares no frozen trunk. The rate is training tiles over the seconds of the median epoch
after the first, validation included. No side writes a checkpoint.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import peer_training
from benchmarks.peer_network import NETWORKS
from histotune.models.hardware import detect_hardware
from histotune.training.batches import SplitArrays, TrainingData
from histotune.training.loop import fit

CLASSES = 8


def make_recipe(args):
    trains_all_layers = NETWORKS[args.model][1] is None
    study = Path(__file__).parents[2] / "searches" / ("hybrid_b3.py" if trains_all_layers else "crc_baytune.py")
    return replace(
        runpy.run_path(str(study))["RECIPE"],
        model=args.model,
        loss="hybrid" if trains_all_layers else "ce",
        pretrained=False,
        image_size=args.image_size,
        epochs=args.epochs,
        stop_patience=None,
    )


def write_tiles(root, training, size):
    random = np.random.default_rng(0)
    for part, count in (("train", training), ("val", max(CLASSES, training * 15 // 70))):
        pixels = random.integers(0, 256, (count, size, size, 3), np.uint8)
        np.save(root / f"{part}.npy", pixels)
        for number, tile in enumerate(pixels):
            (directory := root / part / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(tile).save(directory / f"{number}.tif")


def iterate_epochs(side, recipe, root):
    if not side.startswith("histotune"):
        workers = min(16, len(os.sched_getaffinity(0)) - 1) if torch.cuda.is_available() else 0
        return peer_training.train(asdict(recipe), root, side != "stock", workers, side.endswith("compiled"))
    stores = (np.load(root / f"{part}.npy", mmap_mode="r") for part in ("train", "val"))
    parts = [SplitArrays(pixels, np.arange(len(pixels)) % CLASSES) for pixels in stores]
    return fit(recipe, TrainingData(*parts, CLASSES), replace(detect_hardware(), compiles=side.endswith("compiled")))


def measure_epoch_seconds(epochs):
    """Each epoch ends by reading its validation scores, which waits for the device."""
    marks = [time.perf_counter(), *(time.perf_counter() for _ in epochs)]
    return np.diff(marks).tolist()


def print_profile(epochs):
    next(epochs)
    with torch.profiler.profile() as profiler:
        next(epochs)
    order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=20, max_name_column_width=48))


def run_in_new_process(side, root):
    environment = os.environ | ({} if side == "stock" else peer_training.MALLOC_ENVIRONMENT)
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side, "--root", root]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    timm_networks = [model for model, row in NETWORKS.items() if row[0]]
    parser.add_argument("--model", choices=timm_networks, default="EfficientNet-B3")
    parser.add_argument("--tiles", type=int, default=4096 if torch.cuda.is_available() else 96, help="to train on")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=3, help="2 or more")
    parser.add_argument(
        "--profile", action="store_true", help="instead, show where histotune's second epoch's time goes"
    )
    parser.add_argument("--compile", action="store_true", help="also time histotune and the expert with torch.compile")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--root", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.epochs < 2 or args.tiles < CLASSES:
        parser.error(f"it takes at least 2 epochs and {CLASSES} tiles, not {args.epochs} and {args.tiles}")
    if args.side:
        epochs = iterate_epochs(args.side, make_recipe(args), args.root)
        print_profile(epochs) if args.profile else print(json.dumps(measure_epoch_seconds(epochs)))
        return
    print(f"{args.model}, {args.tiles:,} tiles of {args.image_size} px, {detect_hardware().processor}\n", flush=True)
    with tempfile.TemporaryDirectory() as root:
        write_tiles(Path(root), args.tiles, args.image_size)
        if args.profile:
            print(run_in_new_process("histotune", root))
            return
        print("| Side | First epoch, s | Tiles a second after it | histotune against it |\n|---|---|---|---|")
        rates = {}
        for side in ("histotune", "stock", "expert", *["histotune compiled", "expert compiled"] * args.compile):
            first, *later = json.loads(run_in_new_process(side, root).splitlines()[-1])
            rates[side] = args.tiles / statistics.median(later)
            print(f"| {side} | {first:.1f} | {rates[side]:.1f} | {rates['histotune'] / rates[side]:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
