"""Parses the values of `--set` and `--space`. The text is never evaluated."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import get_args

from histotune.core.errors import InputError
from histotune.core.recipes import HYPERPARAMETER_TYPES, Value
from histotune.core.spaces import Choice, Range, integer, loguniform, uniform

_DISTRIBUTION = re.compile(r"(uniform|loguniform|integer|choice)\s*\(([^()\[\]]*)\)")
_QUOTED = re.compile(r"""(['"])(.*)\1""")


def _split_assignments(flag: str, assignments: Sequence[str], example: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        if not (name and text):
            raise InputError(f"{flag} takes NAME=VALUE, such as {example}, not {assignment!r}.")
        if (name := name.rstrip("_")) in texts:
            raise InputError(f"{flag} {name} is given twice.")
        texts[name] = text
    return texts


def _parse_value(name: str, text: str) -> Value:
    """Return `text` as a value of the hyperparameter `name`. Text of another type is left for `Recipe` to reject."""
    hint = HYPERPARAMETER_TYPES.get(name)
    if quoted := _QUOTED.fullmatch(text):
        return quoted[2]
    if hint is str:
        return text
    if (word := text.lower()) in ("none", "null"):
        return "none" if "none" in get_args(hint) else None
    if word in ("true", "false") and hint in (bool, None):
        return word == "true"
    for number_type in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number := number_type(text)):
                return number
    return text


def _parse_axis(name: str, text: str) -> Range | Choice:
    if not (match := _DISTRIBUTION.fullmatch(text)):
        raise InputError("expected uniform(LOW,HIGH), loguniform(LOW,HIGH), integer(LOW,HIGH) or choice(A,B,...).")
    kind, arguments = match[1], [argument.strip() for argument in match[2].split(",")]
    if not all(arguments):
        raise InputError(f"{kind}() has an empty argument.")
    values = [_parse_value(name, argument) for argument in arguments]
    if kind == "choice":
        return Choice(tuple(values))
    match values:
        case [int(low), int(high)] if kind == "integer":
            return integer(low, high)
        case [int() | float() as lower, int() | float() as upper] if kind != "integer":
            return (uniform if kind == "uniform" else loguniform)(lower, upper)
    raise InputError(f"{kind}() takes two {'integers' if kind == 'integer' else 'numbers'}.")


def parse_values(assignments: Sequence[str]) -> dict[str, Value]:
    """Return the values of the `--set` flags by name."""
    texts = _split_assignments("--set", assignments, "weight_decay=0.01")
    for name, text in texts.items():
        if _DISTRIBUTION.fullmatch(text):
            raise InputError(f"--set takes one value. To search {name}, pass --space '{name}={text}'.")
    return {name: _parse_value(name, text) for name, text in texts.items()}


def parse_space(assignments: Sequence[str]) -> dict[str, Range | Choice]:
    """Return the axes of the `--space` flags by name."""
    space = {}
    for name, text in _split_assignments("--space", assignments, "'lr=loguniform(1e-5,1e-2)'").items():
        try:
            space[name] = _parse_axis(name, text)
        except InputError as error:
            raise InputError(f"--space {name}={text}: {error}") from None
    return space
