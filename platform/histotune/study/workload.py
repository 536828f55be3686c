"""The workload of a plan, in tiles."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from histotune.core.identity import get_trunk_settings
from histotune.core.records import DatasetRecord
from histotune.search.stages import Candidate
from histotune.study.planner import Plan


@dataclass(frozen=True)
class TrialWorkload:
    """The number of tiles that each part of a network processes in a trial that runs all its epochs."""

    candidate: Candidate
    class_count: int
    trunk_tiles: int
    """0 if an earlier trial fills the same trunk cache."""
    train_tiles: int
    validation_tiles: int


def count_tiles(dataset: DatasetRecord, split: str) -> int:
    """Return the number of tiles in `split`."""
    return sum(dataset.counts[split].values())


def get_trunk_identity(candidate: Candidate) -> Hashable:
    """Return a key that is equal for candidates that share a trunk cache."""
    return candidate.dataset, get_trunk_settings(candidate.recipe)


def compute_workloads(plan: Plan, datasets: Mapping[str, DatasetRecord]) -> list[TrialWorkload]:
    """Return the workload of each distinct trial of `plan`."""
    workloads, cached_trunks = [], set()
    for candidate in plan.get_unique_candidates():
        epochs, dataset = candidate.recipe.epochs, datasets[candidate.dataset]
        train_tiles, val_count = epochs * count_tiles(dataset, "train"), count_tiles(dataset, "val")
        trunk = get_trunk_identity(candidate)
        trunk_tiles = 0 if trunk in cached_trunks else train_tiles + val_count
        cached_trunks.add(trunk)
        workloads.append(TrialWorkload(candidate, len(dataset.classes), trunk_tiles, train_tiles, epochs * val_count))
    return workloads
