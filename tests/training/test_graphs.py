"""Verification and fallback of CUDA graphs, on the CPU, with graphs that are emulated and can be made faulty."""

from dataclasses import replace

import pytest
import torch

from histotune import own_loss
from histotune.storage.run_directory import RunDirectory
from histotune.training import graphs
from histotune.training.checkpoints import run_trial_attempt
from support.training import CPU, DATA, RECIPE, EmulatedGraph, assert_identical, train_to_end


class UncapturableGraph(EmulatedGraph):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if self.is_training_step:
            torch.rand(1)
            raise RuntimeError("called a synchronizing CUDA operation")


class StaleInputGraph(EmulatedGraph):
    def __init__(self, function, inputs, sibling):
        super().__init__(function, tuple(tensor.clone() for tensor in inputs), sibling)


class WrongWeightsGraph(EmulatedGraph):
    """Its outputs are right, and only the state differs."""

    def replay(self):
        outputs = super().replay()
        if self.is_training_step:
            self.function.__self__.network.head.classes.bias.data += 1e-6
        return outputs


class ExtraRandomDrawGraph(EmulatedGraph):
    def replay(self):
        outputs = super().replay()
        torch.rand(1)
        return outputs


class FailingReplayGraph(EmulatedGraph):
    def replay(self):
        outputs = super().replay()
        if self.is_training_step:
            raise RuntimeError("replay failed")
        return outputs


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("graph_type", "expected_status"),
    [
        (EmulatedGraph, "on"),
        (UncapturableGraph, "off: the training step cannot be captured (called a synchronizing CUDA operation)"),
        (FailingReplayGraph, "off: the training step cannot be captured (replay failed)"),
        (StaleInputGraph, "off: the graph of the input pipeline disagrees with eager execution"),
        (WrongWeightsGraph, "off: the graph of the training step disagrees with eager execution"),
        (ExtraRandomDrawGraph, "off: the graph of the input pipeline disagrees with eager execution"),
    ],
)
def test_training_equals_eager_training_whatever_the_graph_does(
    graph_type, expected_status, precision, monkeypatch, caplog
):
    recipe, hardware = replace(RECIPE, epochs=2, batch_size=14), replace(CPU, precision=precision)
    expected, eager_status = train_to_end(recipe, DATA, hardware)
    monkeypatch.setitem(graphs.GRAPH_TYPES, "cpu", graph_type)
    actual, status = train_to_end(recipe, DATA, hardware)
    assert_identical(actual, expected)
    assert (eager_status, status) == (None, expected_status)
    assert caplog.messages == [f"CUDA graphs are {status}."] * (status != "on")


def test_each_shape_is_verified_once_and_then_only_replayed(monkeypatch):
    calls = []

    class CountingGraph(EmulatedGraph):
        def replay(self):
            calls.append("replay")
            return (self.inputs[0] * 2,)

    def double_tensor(tensor):
        calls.append("eager")
        return (tensor * 2,)

    monkeypatch.setitem(graphs.GRAPH_TYPES, "cpu", CountingGraph)
    runner = graphs.GraphRunner(CPU.device)
    for size in (2, 3):
        calls.clear()
        for value in (1.0, float("nan"), 3.0, 4.0):
            (doubled,) = runner.run_function("doubling", double_tensor, torch.full((size,), value))
            torch.testing.assert_close(doubled, torch.full((size,), 2 * value), equal_nan=True)
        assert calls == ["eager", "eager", "replay", "replay", "replay"]


def test_a_fallback_is_in_the_trial_record(tmp_path, monkeypatch):
    monkeypatch.setitem(graphs.GRAPH_TYPES, "cpu", WrongWeightsGraph)
    list(run_trial_attempt(RunDirectory(tmp_path), "a", replace(RECIPE, epochs=1), DATA, CPU))
    assert (
        RunDirectory(tmp_path)
        .read_trial_record("a")
        .hardware["cuda_graphs"]
        .startswith("off: the graph of the training step")
    )


def test_a_custom_loss_runs_exactly_once_per_step(monkeypatch):
    batch_sizes = []

    @own_loss
    def count_batches(logits, labels):
        batch_sizes.append(len(labels))
        return torch.nn.functional.cross_entropy(logits, labels)

    monkeypatch.setitem(graphs.GRAPH_TYPES, "cpu", EmulatedGraph)
    train_to_end(replace(RECIPE, loss=count_batches, epochs=1, batch_size=12), DATA, CPU)
    assert batch_sizes == [12, 12, 12, 5]
