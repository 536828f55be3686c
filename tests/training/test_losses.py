import itertools
import math
import statistics
from typing import get_args

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from histotune.core.recipes import Loss, Recipe
from histotune.models.heads import Prototypes
from histotune.training.losses import LOSSES, LossContext, LossFunction

LOGITS = torch.tensor([[2, 0.5, -1], [0.1, 0.2, 0.3], [-1, 3, 0], [1, 1, -2]])
LABELS = torch.tensor([0, 2, 0, 1])
COUNTS = torch.tensor([60, 30, 10])


def make_loss(name, counts=COUNTS, head=None, **options):
    return LossFunction(Recipe(loss=name, **options), counts, head or Prototypes(len(counts)))


@pytest.mark.parametrize(("name", "value"), [("wce", 1.899210), ("focal", 0.995344), ("hybrid", 1.868117)])
def test_loss_matches_reference_value(name, value):
    weights = torch.tensor([0.5, 2, 4])
    context = LossContext(torch.tensor(0.9656), torch.tensor(4.1378), torch.tensor(0.0), False, weights, weights, None)
    assert LOSSES[name](LOGITS, LABELS, context).item() == pytest.approx(value, abs=2e-6)


def test_class_weights_match_scikit_learn_balanced():
    from sklearn.utils.class_weight import compute_class_weight

    labels = torch.repeat_interleave(COUNTS).numpy()
    weights = torch.tensor(compute_class_weight("balanced", classes=torch.arange(3).numpy(), y=labels)).float()
    expected = nn.functional.cross_entropy(LOGITS, LABELS, weight=weights, reduction="sum") / 4
    torch.testing.assert_close(make_loss("wce")(LOGITS, LABELS), expected)
    torch.testing.assert_close(make_loss("focal", gamma=0, weighted_focal=True)(LOGITS, LABELS), expected)
    torch.testing.assert_close(make_loss("focal", gamma=0)(LOGITS, LABELS), make_loss("ce")(LOGITS, LABELS))


def test_dice_of_one_hot_predictions_is_one_minus_macro_f1():
    from sklearn.metrics import f1_score

    predicted = torch.tensor([0, 2, 1, 1])
    value = make_loss("dice")(100 * torch.eye(3)[predicted], LABELS).item()
    assert value == pytest.approx(1 - f1_score(LABELS, predicted, average="macro"))


def test_affinity_loss_matches_formula():
    centres, embeddings = [[1, 0, 0.2], [0, 1.3, 0], [-0.1, 0, 0.8]], (LOGITS / 3).tolist()
    inverse_effective_numbers = [(1 - 0.999) / (1 - 0.999**count) for count in COUNTS.tolist()]
    distance_variance = statistics.pvariance([math.dist(a, b) ** 2 for a, b in itertools.combinations(centres, 2)])
    expected = []
    for embedding, label in zip(embeddings, LABELS.tolist(), strict=True):
        affinities = [math.exp(-(math.dist(embedding, c) ** 2) / 2) for c in centres]
        hinge = sum(max(0, 0.5 + affinities[c] - affinities[label]) for c in range(3) if c != label)
        expected.append(
            inverse_effective_numbers[label]
            / statistics.mean(inverse_effective_numbers)
            * (1 - affinities[label]) ** 2
            * (hinge + distance_variance)
        )
    head = Prototypes(3)
    head.centres.data = torch.tensor(centres)
    value = make_loss("affinity", head=head)(head(torch.tensor(embeddings)), LABELS).item()
    assert value == pytest.approx(statistics.mean(expected), rel=1e-5)


@pytest.mark.parametrize("name", get_args(Loss))
@given(gamma=st.floats(0, 6), scale=st.sampled_from([0, 1, 30, 1000]), is_correct=st.booleans())
def test_loss_and_gradient_are_finite_for_saturated_logits_and_empty_class(name, gamma, scale, is_correct):
    predicted = LABELS if is_correct else (LABELS + 1) % 3
    logits = (scale * (torch.eye(4)[predicted] - 1)).bfloat16().requires_grad_()
    value = make_loss(name, torch.tensor([60, 30, 10, 0]), gamma=gamma)(logits, LABELS)
    value.backward()
    assert value.dtype == torch.float32
    assert 0 <= value < math.inf
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("name", get_args(Loss))
def test_loss_does_not_synchronize_with_device(name):
    """Reading a value from a meta tensor raises an error."""
    assert make_loss(name, head=Prototypes(3).to("meta"))(LOGITS.to("meta"), LABELS.to("meta")).shape == ()
