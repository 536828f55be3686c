"""User-defined loss functions, identified by a hash of their source."""

from collections.abc import Callable
from typing import Any

from histotune.core import source_hash
from histotune.core.errors import InputError


class CustomLoss(str):
    """A loss function whose string value is `name@hash`. The hash covers its source, so an edit changes trial ids."""

    function: Callable[..., Any]
    options: dict[str, Any]
    """The defaults of the parameters after `logits` and `labels`. A search space can include these names."""


def own_loss(function: Callable[..., Any]) -> CustomLoss:
    """Decorate a loss function so that it can be the `loss` of a `Recipe`.

    Trial ids include a hash of the function's source, and of the constants, functions and classes of the same module
    that it uses, which must be defined above it. They also include a hash of each of your own modules that it uses or
    imports, directly or indirectly. Those must be importable on every node. Installed libraries are not hashed.

    Args:
        function: A `def` function of fp32 logits, shape (tiles, classes), and labels, shape (tiles,), that returns the
            loss of the batch or of each tile. Further parameters must have defaults. They are the loss's options,
            which a search space can include by name.

    Returns:
        A string `name@hash` that carries the function, to pass as `Recipe(loss=...)`.

    Raises:
        InputError: `function` is a lambda or another kind of callable, has an invalid signature, reads a global
            variable that is not yet defined, or has no source available.

    Examples:
        ```python
        @own_loss
        def smoothed(logits, labels, smoothing=0.1):
            return cross_entropy(logits, labels, label_smoothing=smoothing)
        ```
    """
    parameters = source_hash.list_parameters(function, "own_loss")
    if len(parameters) < 2 or any(parameter.default is parameter.empty for parameter in parameters[2:]):
        raise InputError(f"The loss {function.__name__} must take logits, labels, and then only options with defaults.")
    loss = CustomLoss(source_hash.compute_hashed_name(function, "loss"))
    loss.function, loss.options = function, {parameter.name: parameter.default for parameter in parameters[2:]}
    return loss
