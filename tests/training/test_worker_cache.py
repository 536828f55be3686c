"""What a worker keeps between trials changes no result. Graphs are emulated, and the store has a set size."""

from dataclasses import fields, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from histotune.core.recipes import RUNTIME_FIELDS, Augment, Recipe
from histotune.training import batches, graphs, worker_cache
from histotune.training.loop import DivergedError, fit, iterate_training
from histotune.training.tile_reader import TileReader
from histotune.training.worker_cache import DeviceStore, WorkerCache
from support import training
from support.training import CPU, DATA, EmulatedGraph, assert_identical, make_data, train_to_end

RECIPE = replace(training.RECIPE, loss="hybrid", epochs=2, batch_size=14)
OTHER_VALUES = {
    "lr": 0.01,
    "head_lr": 0.1,
    "lambda_": 0.9,
    "gamma": 4,
    "schedule": "cosine",
    "batch_size": 10,
    "epochs": 3,
    "seconds": 0.3,
    "stop_patience": 2,
    "halve_patience": 1,
    "keep_best": "loss",
    "weight_decay": 0.1,
    "label_smoothing": 0.2,
    "warmup": 0.5,
    "balanced_sampling": True,
}


@pytest.fixture
def trainers(monkeypatch):
    """The trainers that have been constructed."""
    constructed = []

    class CountedTrainer(worker_cache.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            constructed.append(self)

    monkeypatch.setitem(graphs.GRAPH_TYPES, "cpu", EmulatedGraph)
    monkeypatch.setattr(worker_cache, "Trainer", CountedTrainer)
    return constructed


@pytest.mark.parametrize(("precision", "optimizer"), [("fp32", "adam"), ("fp16", "adam"), ("fp16", "sgd")])
def test_a_restarted_trainer_equals_a_new_one(precision, optimizer, trainers):
    assert OTHER_VALUES.keys() == RUNTIME_FIELDS <= {field.name for field in fields(Recipe)}
    hardware, cache = replace(CPU, precision=precision), WorkerCache()
    recipe = replace(RECIPE, optimizer=optimizer)
    train_to_end(replace(recipe, **OTHER_VALUES), DATA, hardware, cache=cache)
    actual, _ = train_to_end(recipe, DATA, hardware, cache=cache)
    assert len(trainers) == 1
    assert_identical(actual, train_to_end(recipe, DATA, hardware)[0])


@pytest.mark.parametrize(("changes", "capture_count"), [({"label_smoothing": 0.1}, 0), ({"weight_decay": 0.1}, 1)])
def test_only_another_weight_decay_captures_the_step_again(changes, capture_count, trainers, monkeypatch):
    recipe, cache, captures = replace(RECIPE, epochs=1), WorkerCache(), []
    train_to_end(recipe, DATA, CPU, cache=cache)
    initialize = EmulatedGraph.__init__
    monkeypatch.setattr(EmulatedGraph, "__init__", lambda *inputs: captures.append(inputs[0]) or initialize(*inputs))
    train_to_end(replace(recipe, **changes), DATA, CPU, cache=cache)
    assert sum(graph.is_training_step and len(graph.inputs[0]) == 14 for graph in captures) == capture_count


def test_a_trial_resumes_in_the_trainer_of_a_diverged_one(trainers):
    first_state, cache = next(fit(RECIPE, DATA, CPU)), WorkerCache()
    with pytest.raises(DivergedError):
        train_to_end(replace(RECIPE, lr=1e30), DATA, CPU, cache=cache)
    addresses = [tensor.data_ptr() for tensor in trainers[-1].get_state_tensors()]
    resumed, _ = train_to_end(RECIPE, DATA, CPU, cache=cache, resume=first_state)
    assert len(trainers) == 2
    assert [tensor.data_ptr() for tensor in trainers[-1].get_state_tensors()] == addresses  # A graph holds them.
    assert_identical(resumed, train_to_end(RECIPE, DATA, CPU)[0])


@pytest.mark.parametrize(
    ("changes", "data"),
    [({"seed": 1}, DATA), ({"loss": "ce"}, DATA), ({"augment": Augment()}, DATA), ({}, make_data(40, 12))],
)
def test_another_step_gets_another_trainer(changes, data, trainers):
    cache = WorkerCache()
    for recipe, split in ((RECIPE, DATA), (replace(RECIPE, **changes), data)):
        train_to_end(replace(recipe, epochs=1), split, CPU, cache=cache)
    assert len(trainers) == 2


@pytest.mark.parametrize("capacity_bytes", [1e9, 500_000])
def test_stored_tiles_and_trunk_outputs_change_no_result(capacity_bytes, monkeypatch):
    recipe, cache, uploads, reads = replace(RECIPE, model="MobileNetV2", depth=1), WorkerCache(), [], []
    expected, _ = train_to_end(recipe, DATA, CPU)
    upload_tiles, read_chunk = batches.upload_tiles, TileReader.read_chunk
    monkeypatch.setattr(WorkerCache, "_compute_capacity_bytes", lambda *_: capacity_bytes)
    monkeypatch.setitem(batches.trunk_cache.FLOPS_PER_DISK_BYTE, "cpu", float("inf"))
    monkeypatch.setattr(batches, "upload_tiles", lambda *inputs: uploads.append(None) or upload_tiles(*inputs))
    train_to_end(replace(recipe, lr=0.01, batch_size=10), DATA, CPU, cache=cache, trunk_key="key")
    monkeypatch.setattr(TileReader, "read_chunk", lambda *inputs: reads.append(None) or read_chunk(*inputs))
    assert_identical(train_to_end(recipe, DATA, CPU, cache=cache, trunk_key="key")[0], expected)
    assert len(uploads) == 2
    assert len(reads) in ([0] if capacity_bytes == 1e9 else range(1, 8))  # Two epochs have 8 chunks.


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 12), st.lists(st.integers(1, 5), max_size=4))))
def test_the_store_stays_within_its_capacity(trials):
    store = DeviceStore()
    for key, store.capacity_bytes, sizes in trials:
        store.retain_groups("tiles", key)
        for index, size in enumerate(sizes):
            if store.get_tensors(key, index) is None:
                store.add_tensors(key, index, (torch.zeros(size, dtype=torch.uint8),))
        stored_bytes = sum(entry[0].nbytes for index in range(4) if (entry := store.get_tensors(key, index)))
        assert stored_bytes <= store.capacity_bytes
        assert store.has_capacity(store.capacity_bytes - stored_bytes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loss": "affinity"},
        {"model": "MobileNetV2", "depth": 1},
        {"stain_normalization": "macenko", "optimizer": "sgd", "weight_decay": 0.1, "label_smoothing": 0.1},
        {
            "stain_normalization": "reinhard",
            "optimizer": "adamw",
            "model": "test_resnet",
            "drop_path": 0.1,
            "balanced_sampling": True,
        },
    ],
    ids=str,
)
def test_no_step_reads_a_value_on_the_host(changes):
    """On a GPU, these operators would synchronize."""
    called = set()

    class OperatorLog(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.name().removeprefix("aten::"))
            return function(*args, **kwargs or {})

    steps = iterate_training(replace(RECIPE, **changes), DATA, CPU)
    next(steps)
    with OperatorLog():
        assert (next(steps), next(steps)) == (None, None)
    assert f"_fused_{changes.get('optimizer', 'adam')}_" in called
    assert not called & {"_local_scalar_dense", "nonzero", "equal", "masked_select", "is_nonzero", "_linalg_eigh"}
