"""CUDA graphs that verify themselves against eager execution.

At a batch size of 32, launching a training step's kernels takes longer than running them. A graph launches them all at
once, but a replay skips the Python code. Each graph is therefore compared once with eager execution from the same
state, and the first failure or mismatch switches the whole trial to eager execution.
"""

import collections
import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from histotune.core.errors import summarize_exception

type Tensors = tuple[Tensor, ...]
type TensorFunction = Callable[..., Tensors]

MAX_QUEUED_REPLAYS = 2
"""Per graph. Without a limit the host runs seconds ahead of the GPU, and a timed epoch overruns."""

logger = logging.getLogger(__name__)


class MutableState(Protocol):
    """What a function modifies in place, apart from the random number generator."""

    def get_state_tensors(self) -> Sequence[Tensor]:
        """Return the live tensors, not copies."""

    @property
    def scaler(self) -> torch.amp.GradScaler:
        """The loss scaler, whose tensors are accessible only through its state dict."""


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # One per process, because cuBLAS allocates a workspace for each stream.


class CudaGraph:
    """The kernels of one call of a function."""

    def __init__(self, function: TensorFunction, inputs: Tensors, sibling: "CudaGraph | None") -> None:
        """Capture `function(*inputs)` without running it, in the memory pool of `sibling`."""
        self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        self._queued: collections.deque[torch.cuda.Event] = collections.deque()
        stream, sync_debug_mode = _get_capture_stream(inputs[0].device), torch.cuda.get_sync_debug_mode()
        pool = sibling._graph.pool() if sibling else None
        try:
            # The outer context restores the current stream even if the capture cannot end. The mode is
            # "thread_local" because the prefetch thread may pin memory during the capture.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"),
            ):
                # A synchronization would invalidate the capture. In this mode it raises before it reaches CUDA.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    self._outputs = function(*inputs)
                finally:
                    torch.cuda.set_sync_debug_mode(sync_debug_mode)
        except Exception:
            # An invalidated capture can leave the random number generator in capture mode. A complete one resets it.
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
                inputs[0].clone()
            raise

    def replay(self) -> Tensors:
        """Run the kernels on the current contents of the inputs, and return copies of the outputs."""
        if len(self._queued) == MAX_QUEUED_REPLAYS:
            self._queued.popleft().synchronize()
        self._graph.replay()
        self._queued.append(torch.cuda.current_stream().record_event())
        return tuple(output.clone() for output in self._outputs)


GRAPH_TYPES: dict[str, type[CudaGraph]] = {"cuda": CudaGraph}
"""By device type. Other devices always run eagerly."""


class Snapshot:
    """A copy of the random number generator's state and of a function's mutable state."""

    def __init__(self, device: torch.device, state: MutableState | None) -> None:
        self._generator = (
            torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
        )
        self._scaler = state.scaler if state else torch.amp.GradScaler(enabled=False)
        self._live = [tensor.detach() for tensor in state.get_state_tensors()] if state else []
        self._copies = [tensor.clone() for tensor in self._live]
        self._host_state = self._get_host_state()

    def _get_host_state(self) -> tuple[list[int], dict[str, Any]]:
        return self._generator.get_state().tolist(), self._scaler.state_dict()

    def swap_state(self) -> None:
        """Exchange the copy with the live state, so that a verification needs only one copy."""
        for index, live in enumerate(self._live):
            previous, self._copies[index] = self._copies[index], live.clone()
            live.copy_(previous)
        (generator_state, scaler_state), self._host_state = self._host_state, self._get_host_state()
        self._generator.set_state(torch.tensor(generator_state, dtype=torch.uint8))
        self._scaler.load_state_dict(scaler_state)

    def matches_state(self) -> bool:
        """Return whether the copy equals the live state."""
        return self._host_state == self._get_host_state() and _are_identical(self._live, self._copies)


def _are_identical(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """NaN equals NaN here, because a diverging trial is no fault of its graph."""
    return all(
        torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
        for first, second in zip(actual, expected, strict=True)
    )


@dataclass
class _Capture:
    """One function at one input shape."""

    inputs: Tensors
    graph: CudaGraph | None = None

    def replay_graph(self, inputs: Tensors) -> Tensors:
        assert self.graph
        for static_input, tensor in zip(self.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        return self.graph.replay()


class GraphRunner:
    """Runs one trial's functions as graphs that share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._graph_type = GRAPH_TYPES.get(device.type)
        self._captures: dict[Hashable, _Capture] = {}
        self._fallback_reason: str | None = None

    @property
    def status(self) -> str | None:
        """`on`, or `off: REASON` after a fallback. None on a device that has no graphs."""
        if self._graph_type is None:
            return None
        return f"off: {self._fallback_reason}" if self._fallback_reason else "on"

    def run_function(
        self, name: str, function: TensorFunction, *inputs: Tensor, state: MutableState | None = None
    ) -> Tensors:
        """Return `function(*inputs)`.

        For each input shape, the first call runs eagerly, which initializes the optimizer and the libraries. The
        second call captures and verifies a graph, and later calls replay it.

        Args:
            name: Identifies `function` among this runner's functions, and in the log.
            function: Maps tensors to a tuple of tensors, and does not modify its inputs.
            *inputs: Tensors on the runner's device.
            state: What `function` modifies in place.
        """
        if self._graph_type is None or self._fallback_reason:
            return function(*inputs)
        key = name, *(tensor.shape for tensor in inputs)
        if (capture := self._captures.get(key)) is None:
            self._captures[key] = _Capture(tuple(tensor.clone() for tensor in inputs))
            return function(*inputs)
        if capture.graph:
            return capture.replay_graph(inputs)

        snapshot = Snapshot(inputs[0].device, state)
        expected = function(*inputs)
        snapshot.swap_state()
        try:
            sibling = next((other.graph for other in self._captures.values() if other.graph), None)
            capture.graph = self._graph_type(function, capture.inputs, sibling)
            if _are_identical(capture.replay_graph(inputs), expected) and snapshot.matches_state():
                return expected
            self._fallback_reason = f"the graph of the {name} disagrees with eager execution"
        except Exception as error:  # A capture runs a model's own code, which can fail in any way.
            self._fallback_reason = f"the {name} cannot be captured ({summarize_exception(error)})"
        snapshot.swap_state()
        self.close()
        logger.warning("CUDA graphs are %s.", self.status)
        return expected

    def close(self) -> None:
        """Free the graphs and their memory pool."""
        self._captures.clear()
