"""Whether trials compile their training step. It follows from the planned work, so that no timing changes a result."""

import math
import os

from histotune.core.errors import InputError
from histotune.core.recipes import RUNTIME_FIELDS, Recipe
from histotune.search.stages import SearchTask, Task

MODES = ("off", "auto", "on")
MIN_TILES_PER_COMPILATION = 1_000_000
"""Compiling is assumed to take four minutes, and to save a quarter of a millisecond per tile on a GPU."""


def read_compile_mode() -> str:
    """Return HISTOTUNE_COMPILE, which is one of `MODES`."""
    mode = os.environ.get("HISTOTUNE_COMPILE", "").strip().lower() or "off"
    if mode not in MODES:
        raise InputError(f"HISTOTUNE_COMPILE must be one of {', '.join(MODES)}, not {mode!r}.")
    return mode


def should_compile(mode: str, task: Task | None, recipe: Recipe, train_tile_count: int, gpu_count: float) -> bool:
    """Return whether the trials of `task` compile. With `auto`, that takes enough tiles per GPU and compilation."""
    if mode != "auto" or not gpu_count or recipe.seconds is not None:  # A timed trial would spend its time on it.
        return mode == "on"
    trial_count = 1
    # Every batch size is compiled separately.
    if isinstance(task, SearchTask) and {name.rstrip("_") for name in task.space} <= {
        name.rstrip("_") for name in RUNTIME_FIELDS - {"batch_size"}
    }:
        trial_count = math.ceil(task.trials / gpu_count)
    epoch_count = 1 if isinstance(task, SearchTask) and task.prune else recipe.epochs
    return trial_count * epoch_count * train_tile_count >= MIN_TILES_PER_COMPILATION
