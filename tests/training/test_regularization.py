"""The optimizers, weight decay, dropout, drop path, label smoothing, warm-up, sampling and stain normalization."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from timm.layers import DropPath
from torch.nn.functional import cross_entropy

from histotune import Augment, InputError
from histotune.data.transforms.augment import to_float_tensor
from histotune.data.transforms.stain_normalization import NORMALIZERS
from histotune.models.network import build_network
from histotune.models.weights import check_layers
from histotune.training.batches import BatchLoader, SplitArrays, TrainingData, draw_balanced_order
from histotune.training.loop import fit
from histotune.training.losses import LossFunction
from histotune.training.schedules import compute_lr_factor
from histotune.training.trainer import Trainer
from histotune.training.worker_cache import DeviceStore
from support.training import CPU, DATA, RECIPE, assert_identical, make_stained_tiles, train_to_end

COUNTS = torch.tensor([30, 6, 4])
LOGITS, LABELS = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3


def compute_loss(**changes):
    return LossFunction(replace(RECIPE, **changes), COUNTS, torch.nn.Linear(1, 1))(LOGITS, LABELS)


def make_loader(data, **changes):
    return BatchLoader(Trainer(replace(RECIPE, **changes), data.count_tiles_per_class(), CPU), data, DeviceStore())


@pytest.mark.parametrize(
    ("name", "optimizer_type", "options"),
    [("adam", torch.optim.Adam, {}), ("adamw", torch.optim.AdamW, {}), ("sgd", torch.optim.SGD, {"momentum": 0.9})],
)
def test_steps_equal_those_of_the_plain_torch_optimizer(name, optimizer_type, options):
    trainer = Trainer(replace(RECIPE, optimizer=name, weight_decay=0.5, loss="ce", dropout=0), COUNTS, CPU)
    expected = copy.deepcopy(trainer.network)
    matrices, vectors = ([p for p in expected.parameters() if (p.ndim > 1) == flag] for flag in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
    optimizer = optimizer_type(groups, RECIPE.lr, **options)
    for actual_parameter, parameter in zip(trainer.network.parameters(), expected.parameters(), strict=True):
        # Both get the same gradients, since Adam amplifies the rounding errors of those that are nearly 0.
        actual_parameter.register_hook(lambda gradient, p=parameter: setattr(p, "grad", gradient.clone()))
    for _ in range(3):
        trainer.train_step((to_float_tensor(torch.from_numpy(DATA.train.pixels[:8])),), LABELS)
        optimizer.step()
    torch.testing.assert_close(dict(trainer.network.named_parameters()), dict(expected.named_parameters()))


@pytest.mark.parametrize(("optimizer", "precision"), [("adamw", "fp32"), ("sgd", "fp32"), ("sgd", "fp16")])
def test_a_resumed_trial_equals_an_unbroken_one(optimizer, precision):
    recipe = replace(RECIPE, optimizer=optimizer, weight_decay=0.1, drop_path=0.3, balanced_sampling=True, epochs=2)
    recipe, hardware = replace(recipe, model="test_resnet"), replace(CPU, precision=precision)
    resumed = train_to_end(recipe, DATA, hardware, resume=next(fit(recipe, DATA, hardware)))
    assert_identical(resumed[0], train_to_end(recipe, DATA, hardware)[0])


def test_label_smoothing_agrees_with_torch():
    expected = cross_entropy(LOGITS, LABELS, label_smoothing=0.2, reduction="none")
    torch.testing.assert_close(compute_loss(loss="ce", label_smoothing=0.2), expected.mean())
    weighted = (expected * 40 / (3 * COUNTS[LABELS])).mean()
    torch.testing.assert_close(compute_loss(loss="wce", label_smoothing=0.2), weighted)
    targets, probabilities = 0.8 * torch.eye(3)[LABELS] + 0.2 / 3, LOGITS.softmax(1)
    focal = -(targets * (1 - probabilities) ** 2 * probabilities.log()).sum(1).mean()
    torch.testing.assert_close(compute_loss(loss="hybrid", label_smoothing=0.2), (weighted + focal) / 2)


def test_balanced_sampling_does_not_also_weight_the_classes():
    assert compute_loss(loss="wce", balanced_sampling=True) == compute_loss(loss="ce") != compute_loss(loss="wce")


def test_balanced_order_repeats_tiles_evenly_and_only_if_needed():
    labels = np.repeat([0, 1, 3], [80, 15, 5])
    order = draw_balanced_order(labels, np.random.default_rng(0))
    assert sorted(np.bincount(labels[order])) == [0, 33, 33, 34]
    repeats = np.bincount(order, minlength=100)
    assert [set(repeats[labels == label]) for label in (0, 1, 3)] == [{0, 1}, {2, 3}, {6, 7}]


def test_each_repeat_of_a_tile_has_its_own_augmentation():
    split = SplitArrays(DATA.train.pixels[:8], np.array([0] * 7 + [1]))
    (((pixels,), labels),) = make_loader(TrainingData(split, split, 2), balanced_sampling=True).iterate_epoch(1)
    assert len(pixels[labels == 1].unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", None, [1, 1, 1]),
        ("constant", 0.5, [0, 0.5, 1]),
        ("cosine", 0.5, [0, 0.5, 0.5]),
        ("cosine", 0, [1, 0.853553, 0.146447]),
        ("cosine", 1, [0, 0.25, 0.75]),
    ],
)
def test_warmup_is_a_fraction_of_training(schedule, warmup, expected):
    recipe = replace(RECIPE, schedule=schedule, warmup=warmup, epochs=4)
    assert [compute_lr_factor(recipe, epoch, 0) for epoch in (1, 2, 4)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("head", "dropout", "expected"),
    [("dense", None, [0.5]), ("dense", 0, [0]), ("linear", None, []), ("linear", 0.2, [0.2]), ("pooled", 0.3, [0.3])],
)
def test_dropout_precedes_the_classification_layer(head, dropout, expected):
    layers = list(build_network(replace(RECIPE, head=head, dropout=dropout), 3).head)
    assert [layer.p for layer in layers[-2:] if isinstance(layer, torch.nn.Dropout)] == expected


def test_drop_path_keeps_the_initial_weights_and_the_trunk():
    plain, dropping = (build_network(replace(RECIPE, model="MobileNetV2", depth=1, drop_path=p), 3) for p in (0, 0.4))
    assert max(m.drop_prob for m in dropping.modules() if isinstance(m, DropPath)) == pytest.approx(0.4, rel=0.1)
    assert_identical(dropping.state_dict(), plain.state_dict())
    features = plain.forward_trunk(pixels := torch.rand(8, 3, 32, 32))
    assert_identical(dropping.forward_trunk(pixels), features)
    assert not torch.equal(dropping.compute_embeddings(*features), plain.compute_embeddings(*features))


@pytest.mark.parametrize("model", ["densenet121", "mobilenetv1_100"])
def test_drop_path_is_refused_on_a_backbone_without_it(model):
    with pytest.raises(InputError, match=f"drop_path has no effect on {model}"):
        check_layers(replace(RECIPE, model=model, drop_path=0.1))


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_training_normalizes_stains_once_and_before_augmentation(method):
    split = SplitArrays(make_stained_tiles(8), np.arange(8) % 2)
    data, pixels = TrainingData(split, split, 2), to_float_tensor(torch.from_numpy(split.pixels))
    loader = make_loader(data, stain_normalization=method, augment=Augment(color=0.5))
    ((features,),) = loader.iterate_validation()
    assert_identical(features, NORMALIZERS[method]()(pixels))
    network = build_network(replace(RECIPE, stain_normalization=method), 2).eval()
    assert_identical(network(pixels), network.forward_tail(features))
    (((augmented,), _),) = loader.iterate_epoch(1)
    assert augmented.mean((1, 2, 3)).std() > 3 * features.mean((1, 2, 3)).std()
