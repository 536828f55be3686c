"""Converts between Tune's distributions and the axes of a search space."""

import math
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search import sample

from histotune.core.errors import InputError
from histotune.core.spaces import Choice, Range, integer, loguniform, uniform

MAX_QUANTIZED_VALUES = 10_000


def convert_scalar(value: Any) -> Any:
    """Return a NumPy scalar as a Python value, and any other value unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def _list_multiples(low: float, high: float, step: float, *, is_integer: bool) -> Choice:
    indices = range(math.ceil(round(low / step, 9)), math.floor(round(high / step, 9)) + 1)
    if len(indices) > MAX_QUANTIZED_VALUES:
        raise InputError(f"q={step} gives {len(indices):,} values, but the limit is {MAX_QUANTIZED_VALUES:,}.")
    return Choice(tuple(int(index * step) if is_integer else float(f"{index * step:.12g}") for index in indices))


def convert_domain(domain: object) -> Range | Choice | None:
    """Return the axis with the same values as a Tune distribution, or None if `domain` has no equivalent."""
    if isinstance(domain, sample.Categorical):
        return Choice(tuple(map(convert_scalar, domain.categories)))
    if not isinstance(domain, sample.Float | sample.Integer):
        return None
    low, high = convert_scalar(domain.lower), convert_scalar(domain.upper)
    sampler = domain.get_sampler()  # type: ignore[no-untyped-call]
    is_integer, step = isinstance(domain, sample.Integer), None
    if isinstance(sampler, sample.Quantized):
        sampler, step = sampler.get_sampler(), sampler.q
    if isinstance(sampler, sample.LogUniform):
        return None if is_integer or step else loguniform(low, high)
    if not isinstance(sampler, sample.Uniform):
        return None
    if is_integer and step in (None, 1):  # Tune excludes the upper bound, unless it quantizes.
        return integer(low, high - 1) if high != low + 1 else Choice((low,))
    return _list_multiples(low, high, step, is_integer=is_integer) if step else uniform(low, high)


def make_domain(axis: Range | Choice) -> Any:
    """Return the Tune distribution with the same values as `axis`."""
    if isinstance(axis, Choice):
        return tune.choice(axis.values)
    if axis.kind == "integer":
        return tune.randint(math.ceil(axis.low), math.floor(axis.high) + 1)
    return (tune.loguniform if axis.kind == "loguniform" else tune.uniform)(axis.low, axis.high)
