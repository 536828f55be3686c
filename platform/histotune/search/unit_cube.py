"""Maps a search space to the unit cube, in which distances along different axes are comparable."""

import itertools
import math
import random
from collections.abc import Collection, Sequence
from typing import cast

from histotune.core.recipes import Point, Value
from histotune.core.spaces import Choice, Range, Space

type PointValues = tuple[Value, ...]
"""A point's values, in the order of the space's axes."""

MAX_CANDIDATE_POINTS = 2000
LOG_SPAN = 5
"""Positive choices whose largest value is at least this multiple of the smallest are put on a log scale."""


def get_point_values(space: Space, point: Point) -> PointValues:
    """Return the values of `point` in the order of the axes of `space`."""
    return tuple(point[name] for name in space)


def list_axis_values(axis: Range | Choice) -> Sequence[Value] | None:
    """Return every value of `axis`, or None if it is continuous."""
    if isinstance(axis, Choice):
        return axis.values
    return range(math.ceil(axis.low), math.floor(axis.high) + 1) if axis.kind == "integer" else None


def count_points(space: Space) -> float:
    """Return the number of points in `space`, which is infinite if an axis is continuous."""
    return math.prod(math.inf if values is None else len(values) for values in map(list_axis_values, space.values()))


def is_ordered(axis: Range | Choice) -> bool:
    """Return whether `axis` is a range, or a choice of at least two finite numbers."""
    if isinstance(axis, Range):
        return True
    return len(axis.values) > 1 and all(
        isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value) for value in axis.values
    )


def normalize_value(axis: Range | Choice, value: Value) -> float:
    """Return the position of `value` on an ordered axis, in [0, 1]."""
    if isinstance(axis, Range):
        low, high, is_log = axis.low, axis.high, axis.kind == "loguniform"
    else:
        numbers = cast(Sequence[float], axis.values)
        low, high = min(numbers), max(numbers)
        is_log = low > 0 and high >= LOG_SPAN * low
    number = cast(float, value)
    return math.log(number / low) / math.log(high / low) if is_log else (number - low) / (high - low)


def denormalize_value(axis: Range | Choice, position: float) -> Value:
    """Return the value of an ordered axis that is nearest to `position`."""
    if isinstance(axis, Choice):
        return min(axis.values, key=lambda value: abs(normalize_value(axis, value) - position))
    if axis.kind == "loguniform":
        number = axis.low * math.exp(position * math.log(axis.high / axis.low))
    else:
        number = axis.low + position * (axis.high - axis.low)
    if axis.kind == "integer":
        return min(max(round(number), math.ceil(axis.low)), math.floor(axis.high))
    return float(min(max(number, axis.low), axis.high))


def compute_coordinates(space: Space, point: PointValues) -> list[float]:
    """Return the coordinates of `point`. An unordered choice is one-hot encoded, with distance 1 between values."""
    coordinates: list[float] = []
    for axis, value in zip(space.values(), point, strict=True):
        if isinstance(axis, Choice) and not is_ordered(axis):
            coordinates += [math.sqrt(0.5) * (value == option) for option in axis.values]
        else:
            coordinates.append(normalize_value(axis, value))
    return coordinates


def sample_untried_points(space: Space, tried: Collection[PointValues], seed: int) -> list[PointValues]:
    """Return all untried points of a small space or a sample of a large one, shuffled so that ties are unbiased."""
    rng = random.Random(seed)
    axes = [(axis, list_axis_values(axis)) for axis in space.values()]
    if count_points(space) <= MAX_CANDIDATE_POINTS + len(tried):
        points = list(itertools.product(*(values or () for _, values in axes)))
        rng.shuffle(points)
    else:
        points = [
            tuple(
                denormalize_value(axis, rng.random()) if values is None else rng.choice(values) for axis, values in axes
            )
            for _ in range(MAX_CANDIDATE_POINTS + len(tried))
        ]
    return [point for point in points if point not in tried]
