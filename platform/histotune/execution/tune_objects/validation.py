"""Rejects a Tune searcher or scheduler that a study cannot use, before any training."""

import copy
from typing import Any

from ray.tune import schedulers, search

from histotune.core.errors import InputError
from histotune.execution.tune_objects.results import METRIC_NAMES

OWN_TUNER_HINT = "Use it in your own tune.Tuner, with histotune.make_trainable()."
_CHANGES_CONFIG = "changes the hyperparameters of a running trial, but a study identifies a trial by them"
_UNSUPPORTED = {
    schedulers.PopulationBasedTraining: _CHANGES_CONFIG,
    schedulers.PopulationBasedTrainingReplay: _CHANGES_CONFIG,
    schedulers.ResourceChangingScheduler: "changes the resources of a running trial, which a study chooses itself",
    schedulers.HyperBandForBOHB: "controls the searcher of its Tuner, but a study's searches share one Tuner",
    search.Repeater: "repeats each point, but a study trains equal hyperparameters only once",
}


def validate_tune_object(value: Any, parameter: str) -> None:
    """Raise `InputError` unless `value` can be the `searcher` or `scheduler` of `Run.search`, as `parameter` says."""
    expected_type = search.Searcher if parameter == "searcher" else schedulers.TrialScheduler
    name = type(value).__name__
    if isinstance(value, search.BasicVariantGenerator):
        raise InputError(f"{name} is not a Searcher. For a random search, pass searcher='random'.")
    if not isinstance(value, expected_type):
        raise InputError(f"`{parameter}` must be an instance of Tune's {expected_type.__name__}, not {value!r}.")
    for unsupported_type, reason in _UNSUPPORTED.items():
        if isinstance(value, unsupported_type):
            raise InputError(f"{name} {reason}. {OWN_TUNER_HINT}")
    for metric in value.metric if isinstance(value.metric, list) else [value.metric]:
        if metric is not None and metric not in METRIC_NAMES:
            raise InputError(f"The `metric` of {name} must be one of {', '.join(METRIC_NAMES)}, not {metric!r}.")
    try:
        copy.deepcopy(value)
    except TypeError as error:
        raise InputError(f"Each search needs its own copy of {name}, but copy.deepcopy() failed: {error}.") from error
