"""Kills the driver of a model-based search with SIGKILL, once during the search and once during evaluation."""

import csv
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

from support.loopback import kill_process_tree
from support.waiting import wait_until

pytestmark = pytest.mark.slow

FLAGS = "--models test_efficientnet --no-pretrained --image-size 32 --trials 5 --epochs 2"


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(60):
        (directory := tmp_path / "tiles" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 200, (32, 32, 3), np.uint8) + np.uint8(10 * (index % 2))
        Image.fromarray(pixels).save(directory / f"{index}.png")
    uninterrupted, interrupted = tmp_path / "whole", tmp_path / "broken"

    def start_study(out):
        command = [sys.executable, "-m", "histotune", "run", "crc_baytune", "--data", tmp_path / "tiles", "--out", out]
        environment = {"RAY_ADDRESS": "local", "HISTOTUNE_HOME": f"{out}-home"}
        return subprocess.Popen([*command, *FLAGS.split()], env=os.environ | environment)

    def read_results(out):
        rows = [
            row | {"seconds": ""} for row in csv.DictReader((out / "trials.csv").read_text("utf-8-sig").split("\n"))
        ]
        files = [*out.glob("predictions/*"), *out.glob("models/*/model.safetensors")]
        return rows, {path.relative_to(out): path.read_bytes() for path in files}

    assert start_study(uninterrupted).wait(300) == 0
    for pattern, count in (("trials/*/record.json", 4), ("models/*", 1)):
        driver = start_study(interrupted)
        try:
            wait_until(lambda: len(list(interrupted.glob(pattern))) >= count, pattern)  # noqa: B023
            assert psutil.Process(driver.pid).status() != psutil.STATUS_ZOMBIE
        finally:
            kill_process_tree(driver)
        (interrupted / "lease.json").unlink()  # Lease expiry has its own test.
    assert start_study(interrupted).wait(300) == 0
    assert read_results(interrupted) == read_results(uninterrupted) and len(read_results(uninterrupted)[1]) == 4
