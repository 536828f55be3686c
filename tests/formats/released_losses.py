"""Custom losses whose ids are pinned in test_identifiers.py. Their source is hashed, so do not edit or reformat it."""

# fmt: off
import math
from dataclasses import dataclass
from typing import NamedTuple

SCALE = 2
WEIGHTS = (0.25, 0.75)
TOLERANCE = 1e-3


class Scaler:
    factor = 3

    def __init__(self, offset):
        self.offset = offset

    def __call__(self, loss):
        return loss * self.factor * SCALE + self.offset

    @staticmethod
    def clip(loss):
        return min(loss, 10)


class AnnotatedScaler:
    factor: float = 3.0
    offset: int

    def apply(self, loss: float) -> float:
        return loss * self.factor


class Limits(NamedTuple):
    low: float = 0.0
    high: float = 1.0


@dataclass(frozen=True)
class Options:
    factor: float = 2.0


SCALER = Scaler(0.5)
LIMITS = Limits(high=5.0)
OPTIONS = Options(4.0)


def with_constants(logits, labels, power=1.0, *, mode="mean"):
    return math.log(SCALE) * logits**power


def with_class(logits, labels):
    return Scaler.clip(SCALER(logits))


def with_annotated_class(logits: float, labels: int) -> float:
    return AnnotatedScaler().apply(logits)


def with_named_tuple(logits, labels):
    return min(logits, LIMITS.high)


def with_dataclass(logits, labels):
    return logits * OPTIONS.factor


def with_comprehensions(logits, labels):
    terms = [weight * SCALE for weight in WEIGHTS]
    by_index = {index: math.sqrt(term) for index, term in enumerate(terms)}
    return sum(term * TOLERANCE for term in by_index.values()) * any(term > SCALE for term in terms)


def with_annotated_inner_function(logits, labels):
    total = TOLERANCE

    def scale(value: float, count: int = SCALE) -> float:
        return value * WEIGHTS[count]

    return scale(logits) + math.exp(total)


def with_while_loop(logits, labels):
    while abs(logits) > TOLERANCE:
        logits = logits / SCALE
    return math.exp(logits)


def with_exception_handler(logits, labels):
    try:
        loss = math.log(logits)
    except ValueError:
        loss = TOLERANCE
    return loss * SCALE if labels else max(WEIGHTS)
