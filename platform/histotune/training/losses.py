"""The built-in losses. To add one, write a function of logits, labels and a `LossContext`, and list it in `LOSSES`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from histotune.core.custom_losses import CustomLoss
from histotune.core.recipes import Recipe
from histotune.models.heads import Prototypes

AFFINITY_MARGIN = 0.5
"""The margin by which a tile's affinity to its own class should exceed its affinity to each other class."""
EFFECTIVE_NUMBER_BETA = 0.999
"""β in the effective number (1 − β^n) / (1 − β) of a class with n tiles."""


@dataclass(frozen=True)
class LossContext:
    """The inputs of a loss that are the same for every batch."""

    lambda_: Tensor
    gamma: Tensor
    label_smoothing: Tensor
    """These three are tensors, so that one CUDA graph or compilation serves all their values."""
    weighted_focal: bool
    inverse_frequency: Tensor
    """Class weights N / (C · n), for N tiles, C classes and n tiles of the class."""
    inverse_effective_number: Tensor
    """Class weights, scaled to a mean of 1 over the classes."""
    prototypes: Prototypes | None


def _compute_sample_losses(logits: Tensor, labels: Tensor, context: LossContext, *, is_focal: bool = False) -> Tensor:
    """Return each tile's cross-entropy or focal loss against its smoothed one-hot target."""

    def modulate_loss(cross_entropy: Tensor) -> Tensor:
        if not is_focal:
            return cross_entropy
        return _compute_focal_factor(-torch.expm1(-cross_entropy), context.gamma) * cross_entropy

    label_loss = modulate_loss(nn.functional.cross_entropy(logits, labels, reduction="none"))
    uniform_loss = modulate_loss(-logits.log_softmax(1)).mean(1)
    return (1 - context.label_smoothing) * label_loss + context.label_smoothing * uniform_loss


def _compute_focal_factor(error_probability: Tensor, gamma: Tensor) -> Tensor:
    # For γ < 1 the derivative is infinite at 0, which is reached when a tile is classified with probability 1.
    return error_probability.clamp(min=1e-12).pow(gamma)


def _make_label_mask(logits: Tensor, labels: Tensor) -> Tensor:
    return labels[:, None] == torch.arange(logits.shape[1], device=logits.device)


def compute_cross_entropy(logits: Tensor, labels: Tensor, context: LossContext) -> Tensor:
    """Return the mean cross-entropy."""
    return _compute_sample_losses(logits, labels, context).mean()


def compute_weighted_cross_entropy(logits: Tensor, labels: Tensor, context: LossContext) -> Tensor:
    """Return the mean cross-entropy, weighted by inverse class frequency."""
    # The divisor is the batch size. torch's `weight=` would divide by the sum of the weights.
    return (context.inverse_frequency[labels] * _compute_sample_losses(logits, labels, context)).mean()


def compute_focal_loss(logits: Tensor, labels: Tensor, context: LossContext) -> Tensor:
    """Return the mean focal loss, weighted by inverse class frequency if `context.weighted_focal` is set."""
    losses = _compute_sample_losses(logits, labels, context, is_focal=True)
    return (losses * context.inverse_frequency[labels] if context.weighted_focal else losses).mean()


def compute_hybrid_loss(logits: Tensor, labels: Tensor, context: LossContext) -> Tensor:
    """Return λ · weighted cross-entropy + (1 − λ) · focal loss, where λ is `context.lambda_`."""
    lambda_, inputs = context.lambda_, (logits, labels, context)
    return lambda_ * compute_weighted_cross_entropy(*inputs) + (1 - lambda_) * compute_focal_loss(*inputs)


def compute_dice_loss(logits: Tensor, labels: Tensor, context: LossContext) -> Tensor:
    """Return 1 minus the batch's soft Dice coefficient, averaged over the classes."""
    probabilities, targets = logits.softmax(1), _make_label_mask(logits, labels)
    return 1 - (2 * (probabilities * targets).sum(0) / (probabilities + targets).sum(0).clamp(min=1e-6)).mean()


def compute_affinity_loss(logits: Tensor, labels: Tensor, context: LossContext) -> Tensor:
    """Return the class-balanced, focal-weighted hinge loss on affinities, with the prototype distance regularizer."""
    if context.prototypes is None:
        raise ValueError("loss='affinity' requires a network with a Prototypes head, but context.prototypes is None.")
    affinities = context.prototypes.compute_affinities(logits)
    target_affinity = affinities.gather(1, labels[:, None])
    hinge = (AFFINITY_MARGIN + affinities - target_affinity).relu().masked_fill(_make_label_mask(logits, labels), 0)
    focal_factor = _compute_focal_factor(1 - target_affinity[:, 0], context.gamma)
    weights = context.inverse_effective_number[labels] * focal_factor
    return (weights * (hinge.sum(1) + context.prototypes.compute_distance_variance())).mean()


LOSSES: dict[str, Callable[[Tensor, Tensor, LossContext], Tensor]] = {
    "ce": compute_cross_entropy,
    "wce": compute_weighted_cross_entropy,
    "focal": compute_focal_loss,
    "dice": compute_dice_loss,
    "affinity": compute_affinity_loss,
    "hybrid": compute_hybrid_loss,
}


class LossFunction:
    """A recipe's loss as a function of logits and labels."""

    def __init__(self, recipe: Recipe, class_counts: Tensor, network: nn.Module) -> None:
        """`class_counts` is the number of training tiles per class. `network` must already be on its device."""
        self._loss, self._options = recipe.loss, dict(recipe.loss_options)
        device = next(network.parameters()).device
        self._class_counts = class_counts.cpu().double()
        self._context = LossContext(
            lambda_=torch.zeros((), device=device),
            gamma=torch.zeros((), device=device),
            label_smoothing=torch.zeros((), device=device),
            weighted_focal=recipe.weighted_focal,
            inverse_frequency=torch.zeros(len(class_counts), device=device),
            inverse_effective_number=torch.zeros(len(class_counts), device=device),
            prototypes=next((module for module in network.modules() if isinstance(module, Prototypes)), None),
        )
        self.set_hyperparameters(recipe)

    def set_hyperparameters(self, recipe: Recipe) -> None:
        """Take `lambda_`, `gamma`, `label_smoothing` and the class weights from `recipe`, in place."""
        self._context.lambda_.fill_(recipe.lambda_)
        self._context.gamma.fill_(recipe.gamma)
        self._context.label_smoothing.fill_(recipe.label_smoothing)
        counts = torch.ones_like(self._class_counts) if recipe.balanced_sampling else self._class_counts
        nonzero_counts = counts.clamp(min=1)  # An empty class is never a label, but its weight must be finite.
        weights = (1 - EFFECTIVE_NUMBER_BETA) / (1 - EFFECTIVE_NUMBER_BETA**nonzero_counts)
        self._context.inverse_frequency.copy_(counts.sum() / (len(counts) * nonzero_counts))
        self._context.inverse_effective_number.copy_(weights / weights[counts > 0].mean())

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the batch's mean loss."""
        if isinstance(self._loss, CustomLoss):
            losses: Tensor = self._loss.function(logits.float(), labels.long(), **self._options)
            return losses.mean()
        return LOSSES[self._loss](logits.float(), labels.long(), self._context)
