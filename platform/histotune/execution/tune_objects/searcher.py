"""Asks a Tune searcher for points, and tells it their results."""

import contextlib
import copy
from typing import Any

from histotune.core.errors import InputError
from histotune.core.recipes import Metric, Point
from histotune.core.records import TrialRecord
from histotune.core.spaces import Space, contains_value, format_axis
from histotune.execution.tune_objects.results import get_default_mode, make_result
from histotune.execution.tune_objects.spaces import convert_scalar, make_domain


class SearcherAdapter:
    """A private copy of a Tune `Searcher`. Trials are identified by their number in the search.

    Attributes:
        is_exhausted: Whether the searcher has no further point.
    """

    def __init__(self, searcher: Any, space: Space, metric: Metric, trial_count: int) -> None:
        self._searcher, self._space, self._name = copy.deepcopy(searcher), space, type(searcher).__name__
        self._metric_name = searcher.metric or f"val_{metric}"
        self._suggested_numbers: set[int] = set()
        self.is_exhausted = False
        mode = searcher.mode or get_default_mode(self._metric_name)
        domains = {name: make_domain(axis) for name, axis in space.items()}
        try:
            # A searcher that was given its own space returns False, and `_validate_point` checks that they agree.
            self._searcher.set_search_properties(self._metric_name, mode, domains, num_samples=trial_count)
        except ValueError as error:
            raise InputError(f"{self._name} does not accept the search space: {error}") from error

    def _validate_point(self, point: Point) -> None:
        if point.keys() != self._space.keys():
            raise InputError(f"{self._name} suggested {sorted(point)}, but the space has {sorted(self._space)}.")
        for name, axis in self._space.items():
            if not contains_value(axis, point[name]):
                raise InputError(f"{self._name} suggested {name}={point[name]!r}, outside {format_axis(axis)}.")

    def suggest_point(self, number: int, recorded: Point | None) -> Point | None:
        """Return the point of trial `number`, or None if the searcher waits for results or is exhausted.

        A `recorded` point replaces the suggestion. The searcher is still asked, since a seeded one would otherwise
        suggest its first points again after a resume.
        """
        config = self._searcher.FINISHED if self.is_exhausted else self._searcher.suggest(str(number))
        if config is None:
            return None
        if config == self._searcher.FINISHED:
            self.is_exhausted = True
            return recorded
        point = {name: convert_scalar(value) for name, value in config.items()}
        if recorded is not None and recorded != point:
            self._searcher.on_trial_complete(str(number), error=True)
            return recorded
        self._validate_point(point)
        self._suggested_numbers.add(number)
        return point

    def report_trial(self, number: int, point: Point, record: TrialRecord) -> None:
        """Report the best epoch of a finished or pruned trial, or else an error."""
        best = record.best if record.status in ("finished", "pruned") else None
        result = make_result(record, best) | {"config": dict(point)} if best else None
        if number in self._suggested_numbers:
            for epoch in record.epochs:
                self._searcher.on_trial_result(str(number), make_result(record, epoch) | {"config": dict(point)})
            self._searcher.on_trial_complete(str(number), result=result, error=result is None)
        elif result:
            names = self._metric_name
            value = [result[name] for name in names] if isinstance(names, list) else result[names]
            # The method is optional, and OptunaSearch raises these errors for some kinds of space and objective.
            with contextlib.suppress(NotImplementedError, TypeError, ValueError):
                self._searcher.add_evaluated_point(dict(point), value)
