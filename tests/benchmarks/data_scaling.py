"""Measure how the time and memory to audit, cache and classify tiles grow with the tile count.

    PYTHONPATH=tests python -m benchmarks.data_scaling --tiles 10000 100000

Each step runs in a new process, start-up included, on random tiles in 9 classes and 100 slides. The model is tiny, so
that data handling dominates. Peak memory is sampled every 10 ms, and excludes mapped files.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.timing import get_private_memory_bytes

CACHE_PIXELS_SOURCE = """
import sys
from histotune.data.dataset import load_datasets
from histotune.data.options import Reading
from histotune.data.pixel_cache import load_pixels
load_pixels(load_datasets([sys.argv[1]], [], Reading(), 42)[0][0].tiles, int(sys.argv[2]))
"""
SAVE_MODEL_SOURCE = """
import sys
from histotune import Recipe
from histotune.inference.saved_model import serialize_model
from histotune.models.network import build_network
from histotune.storage.files import Directory
recipe = Recipe(model="test_efficientnet", pretrained=False, image_size=int(sys.argv[2]))
for name, content in serialize_model(build_network(recipe, 9), [f"class{index}" for index in range(9)], None).items():
    Directory(sys.argv[1]).write_file(name, content)
"""


def write_tiles(tile_directory, tile_count, tile_size):
    """Write random TIFF tiles of `tile_size` pixels to `tile_directory/CLASS/SLIDE`."""
    rng = np.random.default_rng(0)
    for index in range(tile_count):
        directory = tile_directory / f"class{rng.integers(9)}" / f"slide{rng.integers(100)}"
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (tile_size, tile_size, 3), np.uint8)).save(directory / f"{index}.tif")


def measure_process(arguments, home_directory):
    """Run Python with `arguments`, and return the wall-clock seconds, the CPU seconds and the peak memory in MB."""
    start = time.perf_counter()
    environment = os.environ | {"HISTOTUNE_HOME": str(home_directory)}
    process = psutil.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, get_private_memory_bytes(process))
        time.sleep(0.01)
    _, wait_status, usage = wait_result
    if wait_status:
        sys.exit(f"{arguments} failed with exit status {os.waitstatus_to_exitcode(wait_status)}.")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6


def main():
    """Print one row for each tile count and step."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiles", type=int, nargs="+", default=[10_000, 100_000], help="tile counts")
    parser.add_argument("--tile-size", type=int, default=32, help="in pixels; also the model's input size")
    args = parser.parse_args()
    first_cpu_seconds = {}
    print(f"{'tiles':>8}  {'step':<13}{'seconds':>8}{'CPU s':>8}{'peak MB':>9}{'CPU growth':>12}")
    for tile_count in args.tiles:
        with tempfile.TemporaryDirectory() as directory:
            tile_directory, home_directory, model_directory = (
                Path(directory, name) for name in ("tiles", "home", "model")
            )
            write_tiles(tile_directory, tile_count, args.tile_size)
            measure_process(["-c", SAVE_MODEL_SOURCE, model_directory, args.tile_size], home_directory)
            check = ["-m", "histotune", "data", "check", tile_directory, "--json"]
            predict = [
                "-m",
                "histotune",
                "predict",
                model_directory,
                tile_directory,
                "--out",
                Path(directory, "out.csv"),
            ]
            steps = {
                "first check": (check, home_directory),
                "second check": (check, home_directory),
                "pixel cache": (["-c", CACHE_PIXELS_SOURCE, tile_directory, args.tile_size], home_directory),
                "predict": (predict, Path(directory, "empty")),  # Tiles to predict have no cached scan.
            }
            for name, step in steps.items():
                seconds, cpu_seconds, peak_mb = measure_process(*step)
                growth = cpu_seconds / first_cpu_seconds.setdefault(name, cpu_seconds)
                values = f"{seconds:>8.1f}{cpu_seconds:>8.1f}{peak_mb:>9.0f}{growth:>11.1f}×"
                print(f"{tile_count:>8,}  {name:<13}{values}", flush=True)


if __name__ == "__main__":
    main()
