"""Learning rate schedules and early stopping.

Halving and early stopping follow Keras's rules. Both depend only on the validation losses, so a resume needs no state.
"""

import math
from collections.abc import Sequence

from histotune.core.recipes import Recipe

MIN_LR = 1e-6
MIN_LOSS_DELTA = 1e-4


def compute_lr_factor(recipe: Recipe, epoch_number: int, epoch_fraction: float) -> float:
    """Return the schedule's factor on the learning rate, after `epoch_fraction` of an epoch."""
    progress, warmup = (epoch_number - 1 + epoch_fraction) / recipe.epochs, recipe.warmup_fraction
    if progress < warmup:
        return progress / warmup
    if recipe.schedule == "constant" or warmup == 1:
        return 1.0
    return (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2


def compute_plateau_lr(recipe: Recipe, val_losses: Sequence[float]) -> float:
    """Return the next epoch's learning rate, halved after each `halve_patience` epochs without improvement."""
    lr, best_loss, stalled_count = recipe.lr, math.inf, 0
    for loss in val_losses:
        best_loss, stalled_count = (loss, 0) if loss < best_loss - MIN_LOSS_DELTA else (best_loss, stalled_count + 1)
        if stalled_count == recipe.halve_patience:
            lr, stalled_count = min(lr, max(lr / 2, MIN_LR)), 0
    return lr


def should_stop_training(recipe: Recipe, val_losses: Sequence[float]) -> bool:
    """Return whether all epochs have run, or `stop_patience` epochs have passed without improvement."""
    if len(val_losses) >= recipe.epochs:
        return True
    if recipe.stop_patience is None or not val_losses:
        return False
    return len(val_losses) - 1 - val_losses.index(min(val_losses)) >= recipe.stop_patience
