"""Runs a network on the CPU under ONNX Runtime, which is faster than torch's eager and fused oneDNN operators."""

import io
import logging
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from histotune.core.errors import summarize_exception
from histotune.core.metrics import Array

LOGIT_TOLERANCE = 1e-3
"""The allowed error of a logit: absolute for logits up to 1, and relative above."""
MAX_CONVERTED_BYTES = 400_000_000
"""The conversion holds several copies of the weights, so a larger network stays in torch."""

logger = logging.getLogger(__name__)
_export_lock = threading.Lock()  # The exporter has global state.


def disable_telemetry() -> None:
    """Stop onnxruntime from sending telemetry to Microsoft. It reads this variable when it is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def create_session(content: bytes, thread_count: int) -> Any:
    """Return an `onnxruntime.InferenceSession` for the ONNX file `content`, without telemetry."""
    disable_telemetry()
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures are still raised as exceptions.
    options.intra_op_num_threads = thread_count
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def make_sample_tiles(count: int, size: int) -> Tensor:
    """Return smooth noise in H&E colors. On white noise, a trained network's logits can be arbitrarily large."""
    stain = torch.rand(count, 1, size // 4, size // 4, generator=torch.Generator().manual_seed(0))
    stain = nn.functional.interpolate(stain * torch.linspace(0.5, 1, count).view(-1, 1, 1, 1), size, mode="bilinear")
    return 0.95 - stain * torch.tensor([0.55, 0.85, 0.45]).view(1, 3, 1, 1)


def compute_logit_error(actual: Array, expected: Array) -> float:
    """Return the largest error over tiles, in the unit of `LOGIT_TOLERANCE`."""
    return float((np.abs(actual - expected).max(1) / np.abs(expected).max(1).clip(1)).max())


def pad_batch(pixels: Tensor, batch_size: int) -> Tensor:
    """Return `pixels` followed by black tiles, up to `batch_size` tiles."""
    missing_count = batch_size - len(pixels)
    return torch.cat([pixels, pixels.new_zeros(missing_count, *pixels.shape[1:])]) if missing_count else pixels


class OnnxNetwork:
    """A network traced at one batch size. Each call runs on the calling thread alone, and calls may be concurrent."""

    def __init__(self, network: nn.Module, sample_batch: Tensor) -> None:
        file = io.BytesIO()
        # The TorchScript exporter is deprecated, but it takes seconds where `torch.export` takes up to a minute.
        # It enables its log even without `verbose`, and on a failure that prints the whole graph to stdout from C++.
        silence_log = mock.patch.object(torch._C, "_jit_set_onnx_log_enabled", create=True)
        with _export_lock, warnings.catch_warnings(action="ignore"), silence_log:
            torch.onnx.export(network, (sample_batch,), file, input_names=["pixels"], dynamo=False)  # type: ignore[arg-type]
        self._session, self._batch_size = create_session(file.getvalue(), 1), len(sample_batch)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the logits for any number of float tiles."""
        batches = (pad_batch(batch, self._batch_size).contiguous() for batch in pixels.split(self._batch_size))
        logits = np.concatenate([self._session.run(None, {"pixels": batch.numpy()})[0] for batch in batches])
        return torch.from_numpy(logits[: len(pixels)])


@torch.no_grad()
def convert_network(network: nn.Module, image_size: int, batch_size: int) -> Callable[[Tensor], Tensor]:
    """Return an `OnnxNetwork` whose logits were verified against `network`, or else `network` itself."""
    if sum(parameter.nbytes for parameter in network.parameters()) > MAX_CONVERTED_BYTES:
        return network
    # The verification uses other tiles than the trace, which records data-dependent values as constants.
    traced_tiles, test_tiles = make_sample_tiles(2 * batch_size, image_size).split(batch_size)
    try:
        converted = OnnxNetwork(network, traced_tiles)
        logit_error = compute_logit_error(converted(test_tiles).numpy(), network(test_tiles).numpy())
        if logit_error <= LOGIT_TOLERANCE:
            return converted
        reason = f"its logits differ from torch's by {logit_error:.2g}"
    except Exception as error:  # Tracing runs a model's own code, and onnxruntime's exceptions have no common base.
        reason = summarize_exception(error)
    logger.warning("ONNX Runtime is off (%s). Inference continues in torch, which is slower.", reason)
    return network
