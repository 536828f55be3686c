"""A study must not test on tiles that its saved starting model has seen."""

from dataclasses import replace

import pytest

from histotune import InputError, Reading, Recipe
from histotune.data.dataset import load_datasets
from histotune.evaluation.seen_tiles import check_starting_models, serialize_seen_tiles
from histotune.inference.saved_model import serialize_model
from histotune.models.network import build_network
from support.training import RECIPE


def test_test_tiles_that_any_earlier_training_saw_are_refused(tmp_path):
    (same_split,), (other_split,) = (load_datasets(["demo"], [], Reading(), seed)[0] for seed in (0, 1))
    for name, content in serialize_model(build_network(RECIPE, 2), "ab", None).items():
        (tmp_path / name).write_bytes(content)
    recipe = Recipe(model=f"local-dir:{tmp_path}")
    (warning,) = check_starting_models([recipe], [same_split])
    assert "training tiles are unknown" in warning

    hashes_path = tmp_path / "tile_hashes.txt"
    hashes_path.write_bytes(serialize_seen_tiles([RECIPE], [same_split.train, same_split.val]))
    assert serialize_seen_tiles([recipe], []) == hashes_path.read_bytes()  # A continued model inherits them.
    assert check_starting_models([recipe], [same_split]) == []
    assert check_starting_models([replace(recipe, pretrained=False)], [other_split]) == []
    expected_count = len(set(other_split.test.paths) - set(same_split.test.paths))
    with pytest.raises(InputError, match=f"trained or validated on {expected_count} tiles of"):
        check_starting_models([recipe], [same_split, other_split])
