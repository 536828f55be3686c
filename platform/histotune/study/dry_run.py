"""The output of `--dry-run`: the plan, with time and disk estimates for this machine."""

import math
import sys
from collections.abc import Sequence
from statistics import median

import torch
from rich.console import Console
from rich.table import Table

from histotune.budget import cost_model
from histotune.budget.backbone_selection import BackboneSelector, describe_budget_plan
from histotune.core.formatting import format_bytes, format_duration
from histotune.core.records import DatasetRecord
from histotune.data.classes import canonicalize_class_name
from histotune.data.readers.catalog import CATALOG, is_fetched
from histotune.data.readers.images import count_cpus
from histotune.data.splits import SPLIT_FRACTIONS
from histotune.execution import resources
from histotune.models import profiling
from histotune.models.hardware import DTYPES, Hardware, detect_hardware
from histotune.storage import chunk_cache
from histotune.study.planner import Plan
from histotune.study.settings import Settings
from histotune.study.workload import TrialWorkload, compute_workloads, count_tiles
from histotune.training import throughput


def find_missing_downloads(sources: Sequence[str]) -> list[str]:
    """Return the catalog datasets among `sources` that are not downloaded yet."""
    return [source for source in sources if source in CATALOG and not is_fetched(source)]


def make_catalog_record(name: str, settings: Settings) -> DatasetRecord:
    """Return a record with the published tile counts of a catalog dataset that is not downloaded."""
    classes = CATALOG[name].classes
    if requested := set(map(canonicalize_class_name, settings.reading.classes)):
        classes = {label: count for label, count in classes.items() if canonicalize_class_name(label) in requested}
    counts = {"test": classes}
    if name in settings.data:
        held_out = {label: round(SPLIT_FRACTIONS[1] * count) for label, count in classes.items()}
        train = {label: count - 2 * held_out[label] for label, count in classes.items()}
        counts = {"train": train, "val": held_out, "test": held_out}
    return DatasetRecord(
        name=name, source=name, classes=tuple(classes), counts=counts, split="tile", groups=0, fingerprint=""
    )


def _estimate_seconds(workload: TrialWorkload, hardware: Hardware) -> float:
    recipe = workload.candidate.recipe
    # One thread is fully used by the pixels of three tiles of 224 px, so a larger batch would only take longer.
    cost = throughput.measure_throughput(recipe, hardware, min(16, max(2, 3 * 224**2 // recipe.image_size**2)))
    seconds = workload.trunk_tiles * cost.trunk + workload.train_tiles * cost.training
    return seconds + workload.validation_tiles * cost.validation


def _estimate_disk_bytes(
    workloads: Sequence[TrialWorkload], datasets: Sequence[DatasetRecord], hardware: Hardware, fold_count: int
) -> dict[str, float]:
    profiles = [profiling.profile_network(workload.candidate.recipe, workload.class_count) for workload in workloads]
    tile_count = sum(count_tiles(dataset, split) for dataset in datasets for split in dataset.counts)
    image_sizes = {workload.candidate.recipe.image_size for workload in workloads}
    trunk_bytes = [
        workload.trunk_tiles * profile.trunk_values * DTYPES[hardware.precision].itemsize
        for workload, profile in zip(workloads, profiles, strict=True)
        if profile.trunk_flops
    ]
    downloads = find_missing_downloads([dataset.source for dataset in datasets])
    return {
        "download": sum(2 * CATALOG[name].bytes for name in downloads),
        "pixel cache": tile_count * 3 * sum(size**2 for size in image_sizes),
        "checkpoints": fold_count * sum(4 * profile.trainable_parameter_count for profile in profiles),
        "trunk caches": min(sum(sorted(trunk_bytes)[-2:]), chunk_cache.get_size_limit_bytes()),
    }


def print_plan(console: Console, plan: Plan, datasets: Sequence[DatasetRecord], fold_count: int) -> None:
    """Print each stage of a one-fold `plan`, with time and disk estimates for `fold_count` folds."""
    hardware = detect_hardware()
    torch.set_num_threads(1)
    worker_count = torch.cuda.device_count() or count_cpus()
    workloads = compute_workloads(plan, {dataset.name: dataset for dataset in datasets})
    table = Table("Stage", "Models", "Trials", "Epochs per trial", "Time", box=None, pad_edge=False)
    total_seconds = 0.0
    for stage in dict.fromkeys(candidate.stage for candidate in plan.candidates):
        recipes = [candidate.recipe for candidate in plan.candidates if candidate.stage == stage]
        seconds = sum(_estimate_seconds(trial, hardware) for trial in workloads if trial.candidate.stage == stage)
        seconds *= fold_count / worker_count
        total_seconds += seconds
        models = ", ".join(dict.fromkeys(recipe.model for recipe in recipes))
        max_epochs = max(recipe.epochs for recipe in recipes)
        table.add_row(stage, models, str(fold_count * len(recipes)), str(max_epochs), format_duration(seconds))
    console.print(table, soft_wrap=False)
    unit = "cores" if hardware.device.type == "cpu" else "GPUs"
    machine = f"{worker_count} {unit} of {hardware.processor}, {hardware.precision}"
    console.print(f"Time: about {format_duration(total_seconds)} of training on this machine ({machine}).")
    console.print("This assumes that the last model listed wins each selection, and that no trial stops early.")
    disk_bytes = _estimate_disk_bytes(workloads, datasets, hardware, fold_count)
    parts = ", ".join(f"{name} {format_bytes(int(size))}" for name, size in disk_bytes.items() if size)
    console.print(f"Disk: up to {format_bytes(int(sum(disk_bytes.values())))} ({parts}).")


def print_budget_plan(
    console: Console, plan: Plan, datasets: Sequence[DatasetRecord], tile_sizes: Sequence[float], settings: Settings
) -> None:
    """Print the backbones that the budget would select on this machine, assuming that every download succeeds."""
    assert settings.budget
    console.print(f"Budget: {format_duration(settings.budget)}, for the stages {', '.join(plan.stages)}.")
    if plan.probe_request is None:
        return
    seconds = settings.budget / (settings.folds or 1)
    nodes = [resources.Node(count_cpus(), torch.cuda.device_count(), math.inf)]
    tuned_count = cost_model.count_tuned_backbones(nodes, len(settings.models))
    request = resources.compute_resource_request(nodes, tuned_count, 1, sys.maxsize)
    torch.set_num_threads(request.threads)
    data = next(dataset for dataset in datasets if "train" in dataset.counts)
    test_count = sum(count_tiles(dataset, "test") for dataset in datasets)
    slots = resources.count_slots(nodes, request)
    workload = cost_model.Workload(count_tiles(data, "train"), count_tiles(data, "val"), test_count, slots, tuned_count)
    (recipe, share), tile_size_pixels = plan.probe_request, median(tile_sizes or cost_model.IMAGE_SIZES[:1])
    selector = BackboneSelector(recipe, settings.models, workload, tile_size_pixels, settings.image_size, share)
    jobs = selector.make_jobs(detect_hardware().precision, math.inf, seconds)
    results = {job.recipe.model: job.run_job() for job in jobs}
    for line in describe_budget_plan(selector.select_backbones(results, lambda: seconds, download=False)):
        console.print(line)
