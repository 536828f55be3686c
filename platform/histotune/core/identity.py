"""Content hashes that identify trials and frozen trunks. A trial's id covers every input that affects its result."""

import hashlib
import json
from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from typing import Any

from histotune.core.recipes import Recipe
from histotune.core.version import TRAINER_VERSION


def _serialize_dataclass(value: Any) -> Any:
    # Fields at their default are omitted, so that adding a field keeps existing ids. A default must never change.
    if is_dataclass(value):
        compared = (f for f in fields(value) if f.compare)
        return {f.name: getattr(value, f.name) for f in compared if getattr(value, f.name) != f.default}
    raise TypeError(f"Cannot hash {value!r} into an id: it is neither a JSON value nor a dataclass.")


def compute_digest(*parts: Any) -> str:
    """Return a 16-digit hexadecimal hash of `parts`, which are JSON values or dataclasses."""
    return hashlib.sha256(json.dumps(parts, default=_serialize_dataclass, sort_keys=True).encode()).hexdigest()[:16]


def compute_trial_id(recipe: Recipe, weights: str, precision: str, tiles: str) -> str:
    """Return the id of the trial that trains `recipe`.

    Args:
        recipe: The training configuration.
        weights: Identifier of the initial weights.
        precision: Floating-point precision of training.
        tiles: Fingerprint of the training and validation tiles. Test tiles do not affect a trial.
    """
    return compute_digest(TRAINER_VERSION, recipe, weights, precision, tiles)


def get_trunk_settings(recipe: Recipe) -> Hashable:
    """Return the fields of `recipe` that affect the output of its frozen trunk."""
    settings = recipe.model, recipe.image_size, recipe.depth, recipe.augment, recipe.seed
    optional = recipe.stain_normalization, recipe.balanced_sampling
    return settings if optional == ("none", False) else settings + optional  # Released keys stay the same.


def compute_trunk_key(recipe: Recipe, weights: str, precision: str, tiles: str) -> str:
    """Return a cache key that is equal for trials whose frozen trunks have equal output for every (epoch, tile)."""
    return compute_digest(TRAINER_VERSION, get_trunk_settings(recipe), weights, precision, tiles)
