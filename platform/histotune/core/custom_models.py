"""User-defined backbones, identified by a hash of their source."""

import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from histotune.core import source_hash
from histotune.core.errors import InputError, summarize_exception

CODE_VARIABLE = "HISTOTUNE_MODEL_CODE"


class CustomModel(str):
    """A backbone's function whose string value is `name@hash`. An edit of its source changes trial ids."""

    function: Callable[..., Any]
    takes_pretrained: bool
    """Whether `function` has the parameter `pretrained`."""


_defined_models: dict[str, CustomModel] = {}
"""The functions that this process has decorated. A stored name finds its code only here."""


def is_custom_model(model: str) -> bool:
    """Return whether `model` is the name of an `own_model`."""
    return bool(source_hash.NAME_PATTERN.fullmatch(model)) and model.partition("@")[0].isidentifier()


def attach_function(model: str) -> str:
    """Return the `CustomModel` of this process that equals `model`, or else `model`."""
    return _defined_models.get(model, model)


def find_custom_model(model: str) -> CustomModel:
    """Return the function named `model`. If it is not defined, run the file that `CODE_VARIABLE` names first."""
    if isinstance(model, CustomModel):
        return model
    if model not in _defined_models and (path := os.environ.get(CODE_VARIABLE)):
        _run_code_file(Path(path).expanduser().absolute())
    if model in _defined_models:
        return _defined_models[model]
    name = model.partition("@")[0]
    if edited := [other for other in _defined_models if other.startswith(f"{name}@")]:
        raise InputError(
            f"The code of the own_model {name} has changed: this model needs {model}, but it is now {edited[-1]}. "
            "Restore that code. If the edit changes no output, put the new name in the model's model.json instead."
        )
    raise InputError(
        f"{model} is an own_model, whose code is never saved with it. Import the module that defines {name} first, "
        f"or set {CODE_VARIABLE} to that Python file."
    )


def _run_code_file(path: Path) -> None:
    if str(path.parent) not in sys.path:  # Like a script, the file may import its neighbours.
        sys.path.append(str(path.parent))
    try:
        runpy.run_path(str(path))
    except Exception as error:  # The user's code can raise any exception.
        raise InputError(f"Cannot run {CODE_VARIABLE}={path} ({summarize_exception(error)}).") from error


def own_model(function: Callable[..., Any]) -> CustomModel:
    """Decorate a function that builds a backbone, so that it can be the `model` of a `Recipe`.

    Trial ids include a hash of the function's code, as for `own_loss`, and a hash of the weights that it returns.

    Args:
        function: A `def` function that returns a `torch.nn.Module` without a classification layer, since histotune
            adds the head. The module maps tiles, shape (tiles, 3, size, size) and standardized with ImageNet's mean
            and standard deviation, to features of shape (tiles, channels), (tiles, tokens, channels) or (tiles,
            channels, height, width). A parameter named `pretrained` receives `Recipe.pretrained`. Any other parameter
            must have a default.

    Returns:
        A string `name@hash` that carries the function, to pass as `Recipe(model=...)`.

    Raises:
        InputError: `function` is a lambda, a class or another kind of callable, has an invalid signature, reads a
            global variable that is not yet defined, or has no source available.

    Examples:
        ```python
        @own_model
        def two_layers():
            return nn.Sequential(nn.Conv2d(3, 16, 5, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU())
        ```
    """
    parameters = source_hash.list_parameters(function, "own_model")
    if required := [p.name for p in parameters if p.default is p.empty and p.name != "pretrained"]:
        raise InputError(
            f"The model {function.__name__} may require only the parameter `pretrained`, but requires {required[0]!r}. "
            "It needs no class count: return a module without a classification layer, and histotune adds the head."
        )
    model = CustomModel(source_hash.compute_hashed_name(function, "model"))
    model.function, model.takes_pretrained = function, any(p.name == "pretrained" for p in parameters)
    _defined_models[model] = model
    return model
