"""Checks and converts the arguments of `Run.search`. Ray is imported only for an argument that is not histotune's."""

from collections.abc import Mapping
from typing import Any

from histotune.core.errors import InputError
from histotune.core.spaces import Choice, Range, Space
from histotune.search.samplers import SAMPLERS


def _convert_axis(axis: object) -> Range | Choice:
    if isinstance(axis, Range | Choice):
        return axis
    if isinstance(axis, list):
        return Choice(tuple(axis))
    if isinstance(axis, Mapping) and "grid_search" in axis:
        raise InputError("tune.grid_search() is not a distribution. Pass its list to sample from, or use Run.grid().")
    from histotune.execution.tune_objects.spaces import convert_domain

    if converted := convert_domain(axis):
        return converted
    raise InputError(
        "it must be a list, or be made by uniform(), loguniform(), integer() or choice(), or by Tune's uniform(), "
        f"loguniform(), randint(), choice(), quniform() or qrandint(). Got {axis!r}."
    )


def convert_space(context: str, space: Mapping[str, object]) -> Space:
    """Return `space` with its lists and Tune distributions as axes. `context` starts each error message."""
    if not isinstance(space, Mapping):
        raise InputError(f"{context}: `space` must be a dict of distributions by name, not {space!r}.")
    axes = {}
    for name, axis in space.items():
        try:
            axes[name] = _convert_axis(axis)
        except InputError as error:
            raise InputError(f"{context}, axis {name!r}: {error}") from None
    return axes


def resolve_algorithm(
    context: str, searcher: object, scheduler: object, parallel_trials: int | None, *, prune: bool
) -> dict[str, Any]:
    """Return the fields of a `SearchTask` that say how it proposes and prunes trials."""
    if isinstance(searcher, str) and searcher not in SAMPLERS:
        raise InputError(
            f"{context}: the searcher must be one of {', '.join(SAMPLERS)}, or a Tune Searcher, not {searcher!r}."
        )
    if parallel_trials is not None and not (isinstance(parallel_trials, int) and parallel_trials >= 1):
        raise InputError(f"{context}: `parallel_trials` must be a positive integer, not {parallel_trials!r}.")
    if prune and scheduler is not None:
        raise InputError(f"{context}: --prune conflicts with `scheduler`, which prunes the trials itself.")
    fields: dict[str, Any] = {"searcher": searcher, "prune": prune, "parallel_trials": parallel_trials}
    tune_objects = {} if isinstance(searcher, str) else {"searcher": searcher}
    tune_objects |= {} if scheduler is None else {"scheduler": scheduler}
    for parameter, value in tune_objects.items():
        from histotune.execution.tune_objects.validation import validate_tune_object

        validate_tune_object(value, parameter)
        fields |= {parameter: type(value).__name__, f"tune_{parameter}": value}
    return fields
