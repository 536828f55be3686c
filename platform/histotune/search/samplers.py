"""Samplers, which propose the next point of a search.

A sampler is a pure function of the seed and of the earlier trials in proposal order. A resumed search therefore equals
an uninterrupted one, and the order in which trials finish has no effect.

A model-based sampler proposes rounds of `parallel_trials` points. A point depends on the scores of all earlier rounds
and, through a constant liar, on the earlier points of its own round, but never on their scores.
"""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from histotune.core.recipes import Point
from histotune.core.spaces import Choice, Range, Space
from histotune.search import unit_cube
from histotune.search.unit_cube import PointValues

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler

type TrialOutcome = float | Literal["running", "diverged"]
"""A trial's score, for which higher is better, or the reason why it has none."""
type History = Sequence[tuple[Point, TrialOutcome]]
type Scores = Mapping[PointValues, float | None]
"""The score of each proposed point, scaled to [0, 1]. It is None for a point of the current round."""

MAX_STARTUP_TRIALS = 5
"""Maximum number of random trials before a model-based sampler takes over, unless a round has more."""


@dataclass(frozen=True)
class Sampler:
    """A search algorithm."""

    suggest_point: Callable[[Space, int, Scores], PointValues] | None
    """Returns an untried point, given a seed and the scores so far. None for random search."""


def _create_optuna_study(sampler: "BaseSampler") -> "Study":
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _sample_random_point(space: Space, seed: int, tried: set[PointValues]) -> PointValues:
    from optuna.distributions import FloatDistribution, IntDistribution
    from optuna.samplers import RandomSampler

    axis_values = {name: unit_cube.list_axis_values(axis) for name, axis in space.items()}
    distributions: dict[str, BaseDistribution] = {
        name: FloatDistribution(0, 1) if values is None else IntDistribution(0, len(values) - 1)
        for name, values in axis_values.items()
    }
    study = _create_optuna_study(RandomSampler(seed))
    while True:
        params = study.ask(distributions).params
        point = tuple(
            unit_cube.denormalize_value(space[name], params[name]) if values is None else values[params[name]]
            for name, values in axis_values.items()
        )
        if point not in tried:
            return point


def _make_tpe_distribution(axis: Range | Choice) -> "BaseDistribution":
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    if isinstance(axis, Choice) and not unit_cube.is_ordered(axis):
        return CategoricalDistribution(axis.values)
    # Without half a step of margin, rounding would give the two outer values half the probability of the others.
    values = unit_cube.list_axis_values(axis)
    margin = 0.5 / max(len(values) - 1, 1) if values else 0
    return FloatDistribution(-margin, 1 + margin)


def _suggest_tpe_point(space: Space, seed: int, scores: Scores) -> PointValues:
    from optuna.samplers import TPESampler
    from optuna.trial import TrialState, create_trial

    distributions = {name: _make_tpe_distribution(axis) for name, axis in space.items()}
    study = _create_optuna_study(TPESampler(seed=seed, n_startup_trials=0, constant_liar=True))
    for point, score in scores.items():
        params = {
            name: unit_cube.normalize_value(axis, value) if unit_cube.is_ordered(axis) else value
            for (name, axis), value in zip(space.items(), point, strict=True)
        }
        state = TrialState.RUNNING if score is None else TrialState.COMPLETE
        study.add_trial(create_trial(state=state, params=params, distributions=distributions, value=score))
    suggestion = study.ask(distributions).params
    point = tuple(
        unit_cube.denormalize_value(axis, suggestion[name]) if unit_cube.is_ordered(axis) else suggestion[name]
        for name, axis in space.items()
    )
    if point not in scores:
        return point
    # On a grid, TPE repeats its best point. Use the nearest untried point instead.
    target = unit_cube.compute_coordinates(space, point)
    untried = unit_cube.sample_untried_points(space, scores, seed)
    return min(untried, key=lambda other: math.dist(target, unit_cube.compute_coordinates(space, other)))


def _suggest_gp_point(space: Space, seed: int, scores: Scores) -> PointValues:
    from histotune.search.gaussian_process import select_candidate_index

    untried = unit_cube.sample_untried_points(space, scores, seed)
    candidates = [unit_cube.compute_coordinates(space, point) for point in untried]
    proposed = [(unit_cube.compute_coordinates(space, point), score) for point, score in scores.items()]
    observations = [(coordinates, score) for coordinates, score in proposed if score is not None]
    pending = [coordinates for coordinates, score in proposed if score is None]
    return untried[select_candidate_index(candidates, observations, pending, seed)]


SAMPLERS = {"random": Sampler(None), "tpe": Sampler(_suggest_tpe_point), "gp": Sampler(_suggest_gp_point)}


def _scale_scores(history: History) -> list[float]:
    """Scale the finite scores to [0.1, 1]. A diverged trial gets 0."""
    scores = [math.nan if isinstance(outcome, str) else outcome for _, outcome in history]
    finite = [score for score in scores if math.isfinite(score)]
    low, high = min(finite, default=0), max(finite, default=0)
    return [0.1 + 0.9 * (score - low) / (high - low or 1) if math.isfinite(score) else 0.0 for score in scores]


def cap_trial_count(space: Space, trial_count: int) -> int:
    """Return `trial_count`, limited to the number of points in `space`."""
    return int(min(trial_count, unit_cube.count_points(space)))


def _count_observed_trials(searcher: str, space: Space, trial_count: int, index: int, parallel_trials: int) -> int:
    """Return the number of leading trials whose scores determine the point at `index`. It is 0 for a random point."""
    startup_count = max(min(MAX_STARTUP_TRIALS, max(2, cap_trial_count(space, trial_count) // 2)), parallel_trials)
    if SAMPLERS[searcher].suggest_point is None or index < startup_count:
        return 0
    return index - (index - startup_count) % parallel_trials


def must_wait(searcher: str, space: Space, trial_count: int, history: History, parallel_trials: int = 1) -> bool:
    """Return whether the next point is model-based while a trial of an earlier round is still running."""
    observed_count = _count_observed_trials(searcher, space, trial_count, len(history), parallel_trials)
    return any(outcome == "running" for _, outcome in history[:observed_count])


def _derive_seed(seed: int, index: int) -> int:
    return random.Random(f"{seed} {index}").getrandbits(32)


def propose_random_point(space: Space, seed: int, index: int, tried: set[PointValues]) -> Point:
    """Return the point at `index` of a random search. Unlike `propose_point`, its cost does not grow with `index`."""
    return dict(zip(space, _sample_random_point(space, _derive_seed(seed, index), tried), strict=True))


def propose_point(
    searcher: str, space: Space, seed: int, trial_count: int, history: History, parallel_trials: int = 1
) -> Point | None:
    """Return the point that follows `history` in a search of `trial_count` trials, or None if it must wait."""
    tried = [unit_cube.get_point_values(space, point) for point, _ in history]
    if len(tried) >= unit_cube.count_points(space):
        raise ValueError(f"All {len(tried)} points of the space have been tried. Limit trials with cap_trial_count().")
    if must_wait(searcher, space, trial_count, history, parallel_trials):
        return None
    suggest_point = SAMPLERS[searcher].suggest_point
    observed_count = _count_observed_trials(searcher, space, trial_count, len(history), parallel_trials)
    if not (suggest_point and observed_count):
        return propose_random_point(space, seed, len(history), set(tried))
    scores = dict(itertools.zip_longest(tried, _scale_scores(history[:observed_count])))
    return dict(zip(space, suggest_point(space, _derive_seed(seed, len(history)), scores), strict=True))
