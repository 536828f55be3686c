"""Profiles backbones, selects those that fit a time budget, and downloads their weights."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from histotune.budget import cost_model
from histotune.budget.cost_model import BackboneTiming, BudgetPlan, Workload
from histotune.core.errors import InputError, summarize_exception
from histotune.core.formatting import format_duration
from histotune.core.recipes import Recipe
from histotune.execution.trial_factory import get_weights_tag
from histotune.models import backbone_presets, profiling
from histotune.models.hardware import Precision, detect_hardware
from histotune.models.registry import resolve_model
from histotune.training.throughput import measure_peak_flops, measure_throughput
from histotune.training.worker_cache import WORKER_CACHE

PROFILING_IMAGE_SIZES = {"cpu": 96, "cuda": 224}
"""By device type. On small tiles, launch overhead dominates a GPU's time."""
UNAVAILABLE = "could not be downloaded"
GRACE_SECONDS = 60.0
"""Maximum time by which the smallest plan may exceed the budget."""


@dataclass(frozen=True, eq=False)
class ProfileBackboneJob:
    """A job that measures one backbone's throughput."""

    recipe: Recipe
    precision: Precision
    memory_bytes: float
    max_seconds_per_pixel: float | None
    """The time limit of a probe. None for a required backbone, to which neither limit applies."""
    image_size: int | None

    def _fits_in_memory(self, recipe: Recipe) -> bool:
        return profiling.estimate_memory_bytes(recipe, 2, self.precision) <= self.memory_bytes

    def _measure_timing(self) -> BackboneTiming | str:
        hardware, limit = detect_hardware(self.precision), self.max_seconds_per_pixel
        recipe = replace(self.recipe, image_size=self.image_size or PROFILING_IMAGE_SIZES[hardware.device.type])
        probed = backbone_presets.make_probe_recipe(recipe, recipe.model)
        tuned = backbone_presets.make_fine_tuning_recipe(recipe, recipe.model)
        if limit is not None:
            profile = profiling.profile_network(probed, 2)
            min_seconds = 2 * (profile.trunk_flops + profile.tail_flops) / measure_peak_flops(hardware)
            if min_seconds > limit * recipe.image_size**2:
                return cost_model.TOO_SLOW
            if not self._fits_in_memory(probed):
                return "too large for the memory"
        probe_cost = measure_throughput(probed, hardware)
        tuning_cost = measure_throughput(tuned, hardware) if limit is None or self._fits_in_memory(tuned) else None
        return BackboneTiming(recipe.image_size, probe_cost, tuning_cost)

    def run_job(self) -> BackboneTiming | str:
        """Return the backbone's timing, or the reason to exclude it."""
        WORKER_CACHE.release_memory()  # This may run on a trial's idle actor.
        try:
            return self._measure_timing()
        except Exception as error:  # A third-party network can raise anything, and an optional one is only excluded.
            if self.max_seconds_per_pixel is None:
                raise
            return UNAVAILABLE if isinstance(error, InputError) else f"could not run ({summarize_exception(error)})"


def _try_download_weights(model: str) -> bool:
    try:
        resolve_model(model).fetch_weights()
    except InputError:
        return False
    return True


@dataclass(frozen=True)
class BackboneSelector:
    """Creates the profiling jobs of a time budget, and turns their results into a `BudgetPlan`."""

    recipe: Recipe
    models: Sequence[str]
    """The backbones of `--models`. If empty, the presets are the candidates."""
    workload: Workload
    tile_size_pixels: float
    image_size: int | None
    share: float
    """Fraction of the budget for the probes."""
    may_refuse: bool = True
    """Whether an insufficient budget is an error. False after the first fold, whose training would be lost."""

    def _supports_image_size(self, image_size: int) -> bool:
        try:
            for model in self.models:
                get_weights_tag(Recipe(model=model, image_size=image_size, pretrained=False))
        except InputError:
            return False
        return True

    def _list_image_sizes(self) -> list[int]:
        if self.image_size:
            return [self.image_size]
        sizes = list(filter(self._supports_image_size, cost_model.list_image_sizes(self.tile_size_pixels)))
        return sizes or [next(filter(self._supports_image_size, cost_model.IMAGE_SIZES[::-1]), self.recipe.image_size)]

    def make_jobs(self, precision: Precision, memory_bytes: float, seconds: float) -> list[ProfileBackboneJob]:
        """Return a profiling job for each candidate. The user's models, or else the first two presets, are required."""
        min_image_size = self.image_size or cost_model.IMAGE_SIZES[-1]
        limit = self.share * seconds / (self.workload.tiles_per_epoch + self.workload.val) / min_image_size**2
        models = self.models or backbone_presets.list_preset_models(self.recipe.pretrained)
        limits = {model: None if model in (self.models or models[:2]) else limit for model in models}
        return [
            ProfileBackboneJob(replace(self.recipe, model=model), precision, memory_bytes, limit, self.image_size)
            for model, limit in limits.items()
        ]

    def select_backbones(
        self,
        results: Mapping[str, BackboneTiming | str],
        get_remaining_seconds: Callable[[], float],
        *,
        download: bool = True,
    ) -> BudgetPlan:
        """Plan the budget from the jobs' `results`, download the selected weights, and replan if a download fails."""
        results, attempted, image_sizes = dict(results), set(self.models), self._list_image_sizes()
        while timings := {model: result for model, result in results.items() if isinstance(result, BackboneTiming)}:
            seconds = get_remaining_seconds()
            plan = cost_model.plan_budget(
                timings, self.workload, image_sizes, seconds, self.share, probe_all=bool(self.models)
            )
            is_late = self.may_refuse and plan.least > seconds + GRACE_SECONDS
            is_offline = {results.get(model) for model in attempted} == {UNAVAILABLE}
            if not plan.tunable or (is_late and is_offline):
                break
            if is_late:
                raise InputError(
                    f"On this hardware the smallest plan takes about {format_duration(plan.least)}, but --budget "
                    f"leaves {format_duration(max(0, seconds))} after loading the data. Increase --budget, reduce "
                    "--image-size or pass faster --models. Downloads and data checks are cached for the next run."
                )
            missing = [model for model in plan.probed if model not in attempted]
            if not (missing and download and self.recipe.pretrained):
                reasons = {model: result for model, result in results.items() if isinstance(result, str)}
                return replace(plan, left_out=plan.left_out | reasons)
            with ThreadPoolExecutor(4) as threads:
                downloads = zip(missing, threads.map(_try_download_weights, missing), strict=True)
                results |= {model: UNAVAILABLE for model, succeeded in downloads if not succeeded}
            attempted.update(missing)
        raise InputError(
            "No backbone that fits this budget could be downloaded. Check the connection, pass a cached model to "
            "--models, or pass --no-pretrained to start from random weights."
        )


def describe_budget_plan(plan: BudgetPlan) -> list[str]:
    """Return the terminal lines that list the selected and the excluded backbones."""
    lines = [f"At {plan.image_size} px, the budget allows probes of: {', '.join(plan.probed)}."]
    lines.append(f"Of those, it allows fine-tuning: {', '.join(plan.tunable)}.")
    for reason in dict.fromkeys(plan.left_out.values()):
        models = [model for model in plan.left_out if plan.left_out[model] == reason]
        lines.append(f"Excluded, {reason}: {', '.join(models)}.")
    return lines
