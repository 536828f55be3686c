"""The results that a Tune searcher or scheduler receives."""

from dataclasses import asdict, fields
from typing import Any

from histotune.core.records import Epoch, TrialRecord

METRIC_NAMES = tuple(field.name for field in fields(Epoch) if field.name.startswith(("val_", "train_")))


def get_default_mode(metric_name: str) -> str:
    """Return Tune's `mode` for one of `METRIC_NAMES`."""
    return "min" if metric_name.endswith("_loss") else "max"


def make_result(record: TrialRecord, epoch: Epoch) -> dict[str, Any]:
    """Return the metrics of one of the record's epochs, with Tune's time attributes."""
    return asdict(epoch) | {
        "epoch": epoch.number,
        "training_iteration": epoch.number,
        "time_this_iter_s": epoch.seconds,
        "time_total_s": sum(earlier.seconds for earlier in record.epochs[: epoch.number]),
    }
