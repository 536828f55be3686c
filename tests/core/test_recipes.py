from dataclasses import fields

import pytest

from histotune import Augment, InputError, Recipe, Settings, choice, launch, loguniform, own_loss, uniform
from histotune.search.stages import SearchTask, make_placeholder_candidates


def test_relative_model_directory_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Recipe(model="local-dir:weights").model == f"local-dir:{tmp_path}/weights"
    assert Recipe(model="local-dir:~/weights").model == "local-dir:~/weights"


def test_every_augment_field_is_a_hyperparameter():
    values = {field.name: 0.25 for field in fields(Augment)} | {"flips": "all", "fill": "nearest"}
    point = {f"augment.{name}": value for name, value in values.items()}
    assert Recipe().with_hyperparameters(point) == Recipe(augment=Augment(**values))
    changed = Recipe(augment=Augment(rotate=5)).with_hyperparameters({"augment.stain": 0.2, "lr": 1})
    assert changed == Recipe(lr=1, augment=Augment(rotate=5, stain=0.2))


def test_tables_show_optional_hyperparameters_only_if_they_are_set():
    values = {"optimizer": "sgd", "dropout": 0, "balanced_sampling": True, "stain_normalization": "reinhard"}
    assert Recipe(**values).get_hyperparameters() == Recipe().get_hyperparameters() | values
    assert not Recipe().get_hyperparameters().keys() & values.keys()


def test_planning_refuses_a_space_in_which_only_some_combinations_are_invalid():
    space = {"loss": choice("dice", "ce"), "label_smoothing": choice(0, 0.1)}
    with pytest.raises(InputError, match="has no effect with loss='dice'"):
        make_placeholder_candidates(SearchTask("search", "data", "name", Recipe(), space, "random", 2))


def compute_weighted_loss(logits, labels, weight):
    return weight


@pytest.mark.parametrize(
    ("create_value", "message"),
    [
        (lambda: Recipe(loss="hinge"), "loss must be one of ce, wce"),
        (lambda: Recipe(lambda_=1.5), "lambda must be a number from 0 to 1, not 1.5"),
        (lambda: Recipe(batch_size=8.5), "batch_size must be an integer"),
        (lambda: Recipe(lr=float("nan")), "lr must be a number"),
        (lambda: Recipe().with_hyperparameters({"rate": 1}), "no hyperparameter 'rate'"),
        (lambda: Recipe().with_hyperparameters({"augment.hue": 1}), "Valid names: .*augment.stain"),
        (lambda: Recipe().with_hyperparameters({"augment.stain": 2}), "stain must be a number from 0 to 1, not 2"),
        (lambda: Recipe(weight_decay=None), "weight_decay must be a number from 0 to 1000, not None"),
        (lambda: Recipe(optimizer="lion"), "optimizer must be one of adam, adamw, sgd"),
        (lambda: Recipe(loss="dice", label_smoothing=0.1), "label_smoothing=0.1 has no effect with loss='dice'"),
        (lambda: Recipe(head="probe", weight_decay=0.1), "weight_decay=0.1 has no effect with head='probe'"),
        (lambda: Recipe(depth=0, drop_path=0.1), "drop_path=0.1 has no effect with depth=0"),
        (lambda: Augment(flips="diagonal"), "flips must be one of"),
        (lambda: Augment(fill="bogus"), "fill must be one of mirror, nearest"),
        (lambda: Recipe(keep_best="bogus"), "keep_best must be one of mcc, accuracy, balanced_accuracy"),
        (lambda: Recipe(head="bogus"), "head must be one of linear"),
        (lambda: Recipe(schedule="bogus"), "schedule must be one of constant"),
        (
            lambda: launch(compute_weighted_loss, Settings(), metric="bogus"),
            "metric must be one of mcc, accuracy, balanced_accuracy",
        ),
        (lambda: choice(1, (2, 3)), "numbers, strings, booleans or None"),
        (lambda: uniform(1, 0), "requires low < high, but low=1 and high=0"),
        (lambda: loguniform(0, 1), "requires low > 0"),
        (lambda: choice(1, 1), "no duplicates"),
        (lambda: own_loss(lambda logits, labels: 0), "defined with `def`"),
        (lambda: own_loss(compute_weighted_loss), "options with defaults"),
    ],
)
def test_error_message_names_the_invalid_value(create_value, message):
    with pytest.raises(InputError, match=message):
        create_value()
