"""Classification heads, which map a backbone's feature vector to logits."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from histotune.core.recipes import Recipe
from histotune.models.architectures import Architecture


class Prototypes(nn.Module):
    """Scores an embedding f by its affinity exp(−‖f − c‖² / σ) to the prototype c of each class."""

    SIGMA = 2.0
    LOGIT_SCALE = 8.0
    """The factor from log-affinity to logit, large enough that an embedding at its prototype has probability near 1."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        # The prototypes start equidistant from each other and from the origin, where every embedding starts. The head
        # is then initially linear, and no affinity is so small that its gradient vanishes.
        self.centres = nn.Parameter(torch.eye(class_count))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return the logits of `embeddings`."""
        return (embeddings[:, None] - self.centres).square().sum(2) * (-self.LOGIT_SCALE / self.SIGMA)

    def compute_affinities(self, logits: Tensor) -> Tensor:
        """Return the affinities from which `forward` computed `logits`."""
        return (logits / self.LOGIT_SCALE).exp()

    def compute_distance_variance(self) -> Tensor:
        """Return the variance of the pairwise squared distances between prototypes."""
        rows, columns = torch.triu_indices(len(self.centres), len(self.centres), 1, device=self.centres.device)
        return (self.centres[rows] - self.centres[columns]).square().sum(1).var(correction=0)


def _make_linear(in_features: int, out_features: int, *, zero_init: bool) -> nn.Linear:
    """Return a linear layer with zero weights, or with the Glorot initialization of the paper's Keras layers."""
    layer = nn.Linear(in_features, out_features)
    nn.init.xavier_uniform_(layer.weight, gain=0 if zero_init else 1)
    nn.init.zeros_(layer.bias)
    return layer


def make_head(recipe: Recipe, architecture: Architecture, feature_count: int, class_count: int) -> nn.Sequential:
    """Return the head for `recipe.head` and `recipe.loss`. Its layer names are tensor keys in saved models."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if recipe.head == "dense":
        layers["hidden"] = _make_linear(feature_count, architecture.hidden_features, zero_init=False)
        layers["relu"] = nn.ReLU()
        layers["dropout"] = nn.Dropout(architecture.dropout if recipe.dropout is None else recipe.dropout)
        feature_count = architecture.hidden_features
    if recipe.has_pooled_head:  # The stages' outputs differ in scale by orders of magnitude.
        layers["norm"] = nn.BatchNorm1d(feature_count, affine=False)
    if recipe.dropout and recipe.head != "dense":
        layers["dropout"] = nn.Dropout(recipe.dropout)
    # Directly on the backbone, a random output layer starts with confident errors that a short training cannot undo.
    # After a hidden layer, zero weights would keep that layer's gradient near zero for epochs.
    zero_init = recipe.head != "dense" or recipe.loss == "affinity"
    layers["classes"] = _make_linear(feature_count, class_count, zero_init=zero_init)
    if recipe.loss == "affinity":
        layers["prototypes"] = Prototypes(class_count)
    return nn.Sequential(layers)
