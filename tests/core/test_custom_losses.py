import pickle
import runpy
from dataclasses import replace

import cloudpickle
import pytest

from histotune import InputError, Recipe

SOURCE = """
import torch
from histotune import own_loss
SCALE = 2
BASE = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
def scale_loss(loss):
    return loss * SCALE
@own_loss
def custom_loss(logits, labels, power=1.0):
    return scale_loss(BASE(logits, labels)) ** power
"""


@pytest.fixture
def load_loss(tmp_path_factory):
    """Return a function that runs `source` as a study file, and returns its `custom_loss`."""

    def run_source(source):
        path = tmp_path_factory.mktemp("study") / "study.py"
        path.write_text(source)
        return runpy.run_path(str(path))["custom_loss"]

    return run_source


@pytest.mark.parametrize("edit", [("SCALE = 2", "SCALE = 3"), ("* SCALE", "+ SCALE"), ("**", "*"), ("0.1", "0.2")])
def test_hash_covers_the_loss_and_its_dependencies(load_loss, edit):
    assert load_loss(SOURCE) == load_loss(SOURCE + "\nUNRELATED = 1") != load_loss(SOURCE.replace(*edit))


def test_constant_defined_below_the_loss_is_rejected(load_loss):
    with pytest.raises(InputError, match="Define SCALE above"):
        load_loss(SOURCE.replace("SCALE = 2", "") + "SCALE = 2")


def test_own_loss_has_options_and_can_be_pickled(load_loss):
    recipe = Recipe(loss=load_loss(SOURCE)).with_hyperparameters({"power": 2.0, "lr": 0.5})
    assert (recipe.loss_options, recipe.lr) == ((("power", 2.0),), 0.5)
    assert recipe.with_hyperparameters({"power": 1.0}).loss_options == replace(recipe, loss="ce").loss_options == ()
    assert pickle.loads(cloudpickle.dumps(recipe)).loss.function.__name__ == "custom_loss"


ANNOTATED_SOURCE = """
from dataclasses import dataclass
from typing import TYPE_CHECKING
from histotune import own_loss
if TYPE_CHECKING:
    from torch import Tensor
@dataclass(slots=True)
class Options:
    factor: float = 2.0
    offset: float = 0.0
    cached: Tensor | None = None
    def apply(self, loss: Tensor) -> Tensor:
        return loss * self.factor + self.offset
    @staticmethod
    def clip(loss: Tensor) -> Tensor:
        return min(loss, 100)
OPTIONS = Options(offset=1.0)
def scale_loss(loss: Tensor) -> Tensor:
    def identity(value: Tensor) -> Tensor:
        return value
    return Options.clip(OPTIONS.apply(identity(loss)))
@own_loss
def custom_loss(logits: Tensor, labels: Tensor, power: float = 1.0) -> Tensor:
    return scale_loss(logits) ** power
"""


def test_own_loss_with_type_checking_annotations_can_be_pickled(load_loss):
    loss = pickle.loads(cloudpickle.dumps(load_loss(ANNOTATED_SOURCE)))
    assert (loss.options, loss.function(3, None)) == ({"power": 1.0}, 7)


@pytest.mark.parametrize("edit", [("= 2.0", "= 3.0"), ("offset=1.0", "offset=2.0"), ("+ self", "- self")])
def test_own_loss_id_covers_dataclass_values_but_not_line_numbers(load_loss, edit):
    loss = load_loss(ANNOTATED_SOURCE)
    assert load_loss("\n\n" + ANNOTATED_SOURCE) == loss != load_loss(ANNOTATED_SOURCE.replace(*edit))
