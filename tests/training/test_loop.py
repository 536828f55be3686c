import itertools
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from histotune import own_loss
from histotune.core.recipes import Recipe
from histotune.data import cache
from histotune.models.hardware import detect_hardware
from histotune.models.network import build_network
from histotune.storage.run_directory import RunDirectory
from histotune.training import schedules
from histotune.training.batches import compute_batch_sizes
from histotune.training.checkpoints import load_checkpoint, run_trial_attempt
from histotune.training.loop import fit, fit_partial_epoch
from histotune.training.tile_reader import TileReader
from support.training import CPU, DATA, RECIPE


def strip_times(epochs):
    return [replace(epoch, seconds=0, ended=0) for epoch in epochs]


@pytest.mark.parametrize("hardware", [CPU, detect_hardware()], ids=["fp32", "this machine"])
def test_it_learns_and_keeps_the_best_epoch(hardware):
    *_, last = fit(replace(RECIPE, epochs=10), DATA, hardware)
    best = max(last.epochs, key=lambda epoch: epoch.get_ranking_key("mcc"))
    network = build_network(RECIPE, 3)
    network.load_learned_state(last.tensors)
    with torch.no_grad():
        logits = network.eval()(torch.tensor(DATA.val.pixels).permute(0, 3, 1, 2) / 255)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(DATA.val.labels)).item()
    assert best.val_accuracy == 1
    assert loss == pytest.approx(best.val_loss, abs=1e-5 if hardware is CPU else 0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("lr", [3e-3, 0.5], ids=["last epoch is kept", "earlier epoch is kept"])
def test_a_resumed_trial_equals_an_unbroken_one(tmp_path, precision, lr):
    recipe, hardware = replace(RECIPE, lr=lr if precision != "fp16" else lr / 50), replace(CPU, precision=precision)
    directory = RunDirectory(tmp_path)
    *_, unbroken = run_trial_attempt(directory, "unbroken", recipe, DATA, hardware, None)
    for epoch_count in (1, 2, 3):
        resumed = next(run_trial_attempt(directory, "resumed", recipe, DATA, hardware))
        assert len(resumed.epochs) == epoch_count
    assert (resumed.status, strip_times(resumed.epochs)) == ("finished", strip_times(unbroken.epochs))
    torch.testing.assert_close(
        load_checkpoint(directory, resumed), load_checkpoint(directory, unbroken), rtol=0, atol=0
    )
    assert directory.list_names("trials/resumed") == [resumed.checkpoint, "record.json"]


@pytest.mark.parametrize(
    "damage",
    [lambda content: content[:-100], lambda content: content[:-100] + b"x" * 100],
    ids=["truncated", "altered"],
)
@pytest.mark.parametrize(("pattern", "expected_epochs"), [("epoch3-*", [3, 4]), ("epoch*", [1, 2, 3, 4])])
def test_a_damaged_checkpoint_falls_back_to_the_previous_one(tmp_path, damage, pattern, expected_epochs):
    directory, recipe = RunDirectory(tmp_path), replace(RECIPE, epochs=4)
    *_, unbroken = run_trial_attempt(directory, "unbroken", recipe, DATA, CPU)
    list(itertools.islice(run_trial_attempt(directory, "a", recipe, DATA, CPU), 3))
    assert [name[:6] for name in directory.list_names("trials/a")] == ["epoch2", "epoch3", "record"]
    for file in tmp_path.glob(f"trials/a/{pattern}"):
        file.write_bytes(damage(file.read_bytes()))
    records = list(run_trial_attempt(directory, "a", recipe, DATA, CPU))
    assert [len(record.epochs) for record in records] == expected_epochs
    assert (strip_times(records[-1].epochs), records[-1].checkpoint) == (
        strip_times(unbroken.epochs),
        unbroken.checkpoint,
    )


def test_record_lists_the_library_versions_of_every_attempt(tmp_path):
    directory = RunDirectory(tmp_path)
    first = next(run_trial_attempt(directory, "a", RECIPE, DATA, CPU))
    directory.write_trial_record(replace(first, versions=first.versions | {"torch": "1.0"}))
    resumed = next(run_trial_attempt(directory, "a", RECIPE, DATA, CPU))
    assert resumed.versions == first.versions | {"torch": f"1.0, {version('torch')}"}


def test_cache_warnings_reach_the_trial_record(tmp_path):
    cache.pop_warnings()
    cache.add_warning("The cache is full.")
    *_, record = run_trial_attempt(RunDirectory(tmp_path), "a", RECIPE, DATA, CPU)
    assert record.hardware["cache_warning"] == "The cache is full."


def test_a_loss_that_is_not_finite_is_a_result(tmp_path):
    (record,) = run_trial_attempt(RunDirectory(tmp_path), "a", replace(RECIPE, lr=1e30), DATA, CPU, None)
    assert (record.status, record.epochs) == ("diverged", ())
    assert RunDirectory(tmp_path).read_trial_record("a") == record


def test_a_partial_epoch_takes_a_quarter_of_the_steps():
    seen = []

    @own_loss
    def count_batches(logits, labels):
        seen.append(len(labels))
        return torch.nn.functional.cross_entropy(logits, labels)

    assert fit_partial_epoch(replace(RECIPE, loss=count_batches, batch_size=4), DATA, CPU).number == 0
    assert seen == [4, 4, 4]


@given(st.lists(st.integers(0, 4), max_size=8))
def test_prefetching_gives_the_tiles_asked_for_in_any_order(indices):
    reader, chunks = (
        TileReader(DATA.train.pixels, CPU.device, prefetch=True),
        np.array_split(np.arange(41)[::-1].copy(), 5),
    )
    for index in indices:
        tiles = reader.read_chunk(chunks, index)
        assert np.array_equal(tiles, DATA.train.pixels[chunks[index]])


@given(st.integers(2, 200), st.integers(2, 64))
def test_batches_cover_every_tile_and_none_holds_just_one(tiles, size):
    sizes = compute_batch_sizes(tiles, size)
    assert sum(sizes) == tiles and min(sizes) > 1 and set(sizes[:-1]) <= {size}


@given(st.lists(st.sampled_from([1.0, 0.99995, 0.9, 0.8, 0.7, 1.2]), min_size=1, max_size=14))
def test_learning_rate_halving_agrees_with_torch(losses):
    adam = torch.optim.Adam([torch.zeros(1, requires_grad=True)], 6e-6)
    # torch acts once patience is exceeded, and Keras once it is reached.
    rule = torch.optim.lr_scheduler.ReduceLROnPlateau(adam, factor=0.5, patience=1, threshold_mode="abs", min_lr=1e-6)
    for loss in losses:
        rule.step(loss)
    assert schedules.compute_plateau_lr(Recipe(lr=6e-6, halve_patience=2), losses) == pytest.approx(
        adam.param_groups[0]["lr"]
    )


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([3, 2, 2.5], False), ([3, 2, 2.5, 2], True), ([3, 4, 2, 5], False), ([1, 2, 3], True), ([5, 4, 3, 2, 1], True)],
)
def test_training_stops_after_two_epochs_without_a_lower_loss(losses, expected):
    assert schedules.should_stop_training(Recipe(epochs=5, stop_patience=2), losses) is expected
