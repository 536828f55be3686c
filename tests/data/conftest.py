import itertools

import numpy as np
import pytest
from PIL import Image

from histotune.data.dataset import load_datasets
from histotune.data.options import Reading
from histotune.data.readers.sources import read_sources


@pytest.fixture
def write_tile():
    """Return a function that writes a unique noise tile and returns its pixels."""
    seeds = itertools.count()

    def write_tile(file, size=(8, 8), **options):
        values = np.random.default_rng(next(seeds)).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(file, **options)
        return values

    return write_tile


@pytest.fixture
def make_source(tmp_path, write_tile):
    """Return a function that writes `count` tiles into each of `directories` and returns their root."""

    def make_source(directories=("a", "b"), count=6, name="tiles", size=(8, 8)):
        for directory, index in itertools.product(directories, range(count)):
            write_tile(tmp_path / name / directory / f"{index:02}.png", size)
        return tmp_path / name

    return make_source


@pytest.fixture
def load_dataset():
    """Return a function that loads one training source."""
    return lambda source, seed=0, **flags: load_datasets([str(source)], [], Reading(**flags), seed)[0][0]


@pytest.fixture
def load_with_external():
    """Return a function that loads a training source and an external one."""

    def load_with_external(source, external, **flags):
        (training,), (external,) = load_datasets([str(source)], [str(external)], Reading(**flags), 0)
        return training, external

    return load_with_external


@pytest.fixture
def read_new_tiles():
    """Return a function that reads a source's tiles as `predict` does, with optional labels."""
    return lambda source, reading, classes=(): read_sources([(source, "new")], reading, classes)[0].tiles
