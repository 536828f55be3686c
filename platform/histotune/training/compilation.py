"""`torch.compile` for the forward and backward passes of a training step, verified against eager execution."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from histotune.core.errors import summarize_exception
from histotune.training.graphs import MutableState, Snapshot

type StepFunction = Callable[..., tuple[Tensor, Tensor]]
"""Maps labels and features to the loss and the logits."""

OPTIONS: dict[str, bool] = {"deterministic": True, "fallback_random": True}
"""No timing selects a kernel, and dropout draws the numbers that it draws in eager execution."""
MAX_LOSS_ERROR = 0.02
MAX_GRADIENT_ERROR = {"fp32": 0.02, "bf16": 0.5, "fp16": 0.5}
"""Relative errors. Fused kernels round less often than eager ones, which changes 16-bit gradients visibly."""

logger = logging.getLogger(__name__)


class CompiledLoss:
    """A compiled loss function. Call `compute_loss` only with a batch size that `verify_batch_size` has accepted."""

    def __init__(self, function: StepFunction, precision: str) -> None:
        self._function, self._max_gradient_error = function, MAX_GRADIENT_ERROR[precision]
        self.compute_loss = torch.compile(function, fullgraph=True, dynamic=False, options=dict(OPTIONS))
        self._verified_sizes: set[int] = set()
        self.status = "on"
        """`on`, or `off: REASON` after a fallback."""

    def verify_batch_size(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor], state: MutableState) -> bool:
        """Return whether compiled code serves batches like `inputs`. The first call compiles, and keeps `state`."""
        if self.status != "on" or len(inputs[0]) in self._verified_sizes:
            return self.status == "on"

        def compute_gradient(function: StepFunction) -> tuple[Tensor, Tensor]:
            snapshot = Snapshot(inputs[0].device, state)
            try:
                for parameter in parameters:  # Behind a head of zeros, every gradient would be zero on both sides.
                    parameter.data.add_(0.01 * torch.randn_like(parameter) * (parameter == 0))
                loss = function(*inputs)[0]
                gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            finally:
                snapshot.swap_state()
            return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

        expected = compute_gradient(self._function)
        try:
            actual = compute_gradient(self.compute_loss)
            pairs = zip(actual, expected, (MAX_LOSS_ERROR, self._max_gradient_error), strict=True)
            if all((first - second).norm() <= error * second.norm() for first, second, error in pairs):
                self._verified_sizes.add(len(inputs[0]))
                return True
            self.status = "off: the compiled step disagrees with eager execution"
        except Exception as error:  # Compilation runs a model's own code and a C++ compiler, which can fail in any way.
            self.status = f"off: the step cannot be compiled ({summarize_exception(error)})"
        logger.warning("Compilation is %s.", self.status)
        return False
