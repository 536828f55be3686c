"""Distributions of the hyperparameters in a search space."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

from histotune.core.errors import InputError
from histotune.core.recipes import Value


@dataclass(frozen=True)
class Range:
    """A distribution on the closed interval from `low` to `high`."""

    kind: Literal["uniform", "loguniform", "integer"]
    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low < self.high:
            raise InputError(f"{self.kind}() requires low < high, but low={self.low} and high={self.high}.")
        if self.kind == "loguniform" and self.low <= 0:
            raise InputError(f"loguniform() requires low > 0, but low={self.low}.")


@dataclass(frozen=True)
class Choice:
    """A categorical distribution over `values`."""

    values: tuple[Value, ...]
    kind: Literal["choice"] = "choice"

    def __post_init__(self) -> None:
        if invalid := [value for value in self.values if not isinstance(value, Value)]:
            raise InputError(f"choice() accepts numbers, strings, booleans or None, not {invalid[0]!r}.")
        if not self.values or len(set(self.values)) < len(self.values):
            raise InputError(f"choice() requires at least one value and no duplicates, but values={self.values}.")


type Space = Mapping[str, Range | Choice]
"""A search space: the distribution of each searched hyperparameter, by name."""


def contains_value(axis: Range | Choice, value: Value) -> bool:
    """Return whether `axis` can produce `value`."""
    if isinstance(axis, Choice):
        return value in axis.values
    is_number = isinstance(value, int) or (isinstance(value, float) and axis.kind != "integer")
    return is_number and axis.low <= cast(float, value) <= axis.high


def format_axis(axis: Range | Choice) -> str:
    """Return `axis` in the syntax of `--space`."""
    arguments = axis.values if isinstance(axis, Choice) else (axis.low, axis.high)
    return f"{axis.kind}({','.join(map(str, arguments))})"


def uniform(low: float, high: float) -> Range:
    """Sample a real number uniformly.

    Args:
        low: Lower bound, inclusive.
        high: Upper bound, inclusive.

    Returns:
        The distribution of one hyperparameter in a search space.

    Raises:
        InputError: `low` is not less than `high`.
    """
    return Range("uniform", low, high)


def loguniform(low: float, high: float) -> Range:
    """Sample a real number uniformly on a logarithmic scale, as is usual for a learning rate.

    Args:
        low: Lower bound, inclusive. Must be positive.
        high: Upper bound, inclusive.

    Returns:
        The distribution of one hyperparameter in a search space.

    Raises:
        InputError: `low` is not positive, or is not less than `high`.
    """
    return Range("loguniform", low, high)


def integer(low: int, high: int) -> Range:
    """Sample an integer uniformly.

    Args:
        low: Lower bound, inclusive.
        high: Upper bound, inclusive.

    Returns:
        The distribution of one hyperparameter in a search space.

    Raises:
        InputError: `low` is not less than `high`.
    """
    return Range("integer", low, high)


def choice(*values: Value) -> Choice:
    """Sample one of a fixed set of values.

    Args:
        *values: Distinct numbers, strings, booleans or None.

    Returns:
        The distribution of one hyperparameter in a search space.

    Raises:
        InputError: `values` is empty, or has a duplicate or a value of another type.
    """
    return Choice(values)
