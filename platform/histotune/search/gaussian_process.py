"""Bayesian optimization over a finite set of candidates, with the `bayesian-optimization` library."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from bayes_opt import BayesianOptimization
from bayes_opt.acquisition import ConstantLiar, UpperConfidenceBound
from sklearn.gaussian_process.kernels import Matern

type Coordinates = Sequence[float]


class _CandidateUpperConfidenceBound(UpperConfidenceBound):
    """Maximizes the bound over given candidates. The library's own maximizer cannot exclude tried points."""

    def __init__(self, candidates: Sequence[Coordinates]) -> None:
        super().__init__()
        self._candidates, self.best_index = np.array(candidates), 0

    def suggest(self, gp: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the best candidate under `gp`, which `ConstantLiar` has fitted."""
        self.best_index = int(self.base_acq(*gp.predict(self._candidates, return_std=True)).argmax())
        return self._candidates[self.best_index]


def select_candidate_index(
    candidates: Sequence[Coordinates],
    observations: Sequence[tuple[Coordinates, float]],
    pending: Sequence[Coordinates],
    seed: int,
) -> int:
    """Return the index of the candidate with the highest upper confidence bound.

    All coordinates are in [0, 1]. Each `pending` point is assumed to get the mean score of `observations`.
    """
    acquisition = _CandidateUpperConfidenceBound(candidates)
    liar = ConstantLiar(acquisition, strategy="mean")
    liar.dummies = [np.array(point) for point in pending]
    bounds = {str(index): (0.0, 1.0) for index in range(len(candidates[0]))}
    optimizer = BayesianOptimization(None, bounds, liar, random_state=seed, verbose=0, allow_duplicate_points=True)
    # On a few noisy scores, an unbounded length scale shrinks until the posterior is flat between the observations.
    optimizer.set_gp_params(kernel=Matern(nu=2.5, length_scale_bounds=(0.2, 5)), alpha=1e-3)
    for point, score in observations:
        optimizer.register(np.array(point), score)
    optimizer.suggest()
    return acquisition.best_index
