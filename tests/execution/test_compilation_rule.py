from dataclasses import replace

import pytest

from histotune.core.errors import InputError
from histotune.core.recipes import Recipe
from histotune.core.spaces import loguniform, uniform
from histotune.execution.compilation_rule import read_compile_mode, should_compile
from histotune.search.stages import SearchTask

RECIPE = Recipe(epochs=5)
SEARCH = SearchTask(
    "search", "data", "name", RECIPE, {"lr": loguniform(1e-5, 1e-3), "lambda": uniform(0, 1)}, "random", 20
)


@pytest.mark.parametrize(
    ("mode", "task", "tile_count", "gpu_count", "expected"),
    [
        ("auto", SEARCH, 70_000, 1, True),
        ("auto", SEARCH, 3_500, 1, False),
        ("auto", SEARCH, 70_000, 20, False),
        ("auto", SEARCH, 70_000, 0, False),
        ("auto", replace(SEARCH, space={"depth": uniform(0, 1)}), 70_000, 1, False),
        ("auto", None, 70_000, 1, False),
        ("auto", None, 200_000, 1, True),
        ("off", SEARCH, 70_000, 1, False),
        ("on", None, 10, 0, True),
    ],
)
def test_only_enough_work_per_gpu_is_compiled(mode, task, tile_count, gpu_count, expected):
    assert should_compile(mode, task, RECIPE, tile_count, gpu_count) is expected


def test_the_mode_is_off_by_default_and_is_checked(monkeypatch):
    monkeypatch.delenv("HISTOTUNE_COMPILE", raising=False)
    assert read_compile_mode() == "off"
    monkeypatch.setenv("HISTOTUNE_COMPILE", "yes")
    with pytest.raises(InputError, match="off, auto, on, not 'yes'"):
        read_compile_mode()
