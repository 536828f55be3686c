"""Every ```python example in the README and the manual runs as written.

A page's examples run in order in one namespace, like the cells of a notebook, in a directory that has the files they
name. An example that starts with `#!` is a study file, and also runs as a program.
"""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from histotune import cli

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: examples
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    if (examples := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))
}
SMALL_STUDY_FLAGS = "--quick --data tiles --no-pretrained --trials 2 --epochs 1 --image-size 32 --out runs/program"
SMALL_SETTINGS = """
import functools
Settings = functools.partial(Settings, pretrained=False, epochs=1, image_size=32)
"""
# A Ray with its own defaults would query cloud metadata addresses.
PRIVATE_RAY = """
import atexit, contextlib, functools, os, histotune
from histotune.execution.cluster import connect_to_cluster
os.environ["HOME"] = os.getcwd()
atexit.register((stack := contextlib.ExitStack()).close)
stack.enter_context(connect_to_cluster())
histotune.Recipe = functools.partial(histotune.Recipe, pretrained=False)
"""


def starts_ray(example):
    return "#!" in example or "tune.Tuner" in example


def run_python(*arguments):
    environment = os.environ | {"RAY_ADDRESS": "local", "MLFLOW_DISABLE_TELEMETRY": "true"}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


def write_tiles():
    generator = np.random.default_rng(0)
    for index in range(24):
        file = Path("tiles", "ab"[index % 2], f"{index}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(file)
        Image.open(file).save(f"{file.parent.name}.tif")


def write_saved_model():
    with zipfile.ZipFile(ROOT / "tests/formats/format2.zip") as archive:
        archive.extractall("archive")
    Path("RUN/models").mkdir(parents=True)
    min(Path("archive/released/models").iterdir()).rename("RUN/models/NAME")


@pytest.mark.parametrize(
    "page_name",
    [pytest.param(name, marks=[pytest.mark.slow] * any(map(starts_ray, EXAMPLES[name]))) for name in EXAMPLES],
)
def test_examples_run(page_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiles()
    write_saved_model()
    cells = []
    for example in EXAMPLES[page_name]:
        if example.startswith("#!"):
            Path("study.py").write_text(example, "utf-8")
            run_python("-m", "histotune", "run", "study.py", *SMALL_STUDY_FLAGS.split())
            assert Path("runs/program/report.html").is_file()
            example = example.partition('if __name__ == "__main__":')[0] + SMALL_SETTINGS
        if '"model.onnx"' in example:
            assert cli.main(["export", "RUN/models/NAME", "--out", "model.onnx"]) == 0
        cells.append(PRIVATE_RAY * ("tune.Tuner" in example) + example)
    Path("notebook.py").write_text("\n".join(cells), "utf-8")
    run_python("notebook.py")
