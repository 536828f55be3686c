"""The trainer on a GPU. Like the trainer, these tests need neither Ray nor MLflow."""

import gc
import itertools
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from histotune.core.recipes import Augment, Loss
from histotune.data.transforms.augment import apply_augmentation, sample_parameters, to_float_tensor
from histotune.data.transforms.perturbations import PERTURBATIONS, apply_perturbation
from histotune.inference import evaluate
from histotune.inference.ensemble import Ensemble
from histotune.inference.gradcam import compute_gradcam
from histotune.models import profiling
from histotune.models.hardware import detect_hardware
from histotune.models.network import build_network
from histotune.storage import chunk_cache
from histotune.training import graphs, trunk_cache
from histotune.training.loop import fit, iterate_training
from histotune.training.tile_reader import TileReader
from histotune.training.worker_cache import WorkerCache
from support import training
from support.training import CPU, assert_identical, make_data, train_to_end

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

AUGMENT = Augment(flips="all", rotate=15, color=0.1, stain=0.1, tint=0.05, focus=1)
RECIPE = replace(training.RECIPE, schedule="cosine", batch_size=16, augment=AUGMENT)
DATA = make_data(150, 21)
GPU = torch.device("cuda")
CUDA_CONTEXT_BYTES = 0.5e9


@pytest.mark.parametrize(
    ("precision", "changes"),
    [
        *((None, {"loss": loss}) for loss in get_args(Loss)),
        ("fp16", {}),
        ("fp32", {}),
        (None, {"optimizer": "sgd", "weight_decay": 1e-4, "label_smoothing": 0.1}),
        (None, {"optimizer": "adamw", "weight_decay": 0.01, "model": "test_resnet", "drop_path": 0.2}),
        (None, {"stain_normalization": "macenko"}),
        (None, {"stain_normalization": "reinhard"}),
        (None, {"model": "MobileNetV2", "depth": 1, "batch_size": 100}),
        (None, {"model": "DenseNet201", "depth": 1}),
        (None, {"model": "efficientnet_b0", "head": "pooled", "head_lr": 1e-2}),
        (None, {"model": "test_convnext", "head": "pooled"}),
        (None, {"model": "test_vit", "head": "linear"}),
        (None, {"model": "vit_tiny_patch16_224", "head": "linear", "image_size": 224, "lr": 1e-4}),
        (None, {"model": "levit_128s", "head": "linear", "image_size": 224, "lr": 1e-4}),
    ],
    ids=str,
)
def test_training_with_graphs_equals_eager_training(precision, changes, monkeypatch):
    recipe = replace(RECIPE, **changes)
    data = make_data(150, 21, recipe.image_size)
    actual, status = train_to_end(recipe, data, detect_hardware(precision))
    assert status == "on"
    monkeypatch.delitem(graphs.GRAPH_TYPES, "cuda")
    assert_identical(actual, train_to_end(recipe, data, detect_hardware(precision))[0])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_and_a_resumed_trial_equals_an_unbroken_one(precision):
    recipe, hardware = replace(RECIPE, epochs=6), detect_hardware(precision)
    *_, unbroken = fit(recipe, DATA, hardware)
    first = next(fit(recipe, DATA, hardware))
    *_, resumed = fit(recipe, DATA, hardware, resume=next(fit(recipe, DATA, hardware, resume=first)))
    assert unbroken.epochs[-1].val_accuracy == 1
    assert [epoch.val_loss for epoch in resumed.epochs] == [epoch.val_loss for epoch in unbroken.epochs]
    assert_identical(resumed.tensors, unbroken.tensors)


def test_a_trial_resumes_from_a_cpu_checkpoint():
    recipe = replace(RECIPE, head="linear", lr=1e-3, epochs=2)  # No dropout, because each device has its own generator.
    *_, expected = fit(recipe, DATA, CPU)
    *_, moved = fit(recipe, DATA, detect_hardware("fp32"), resume=next(fit(recipe, DATA, CPU)))
    assert moved.epochs[1].train_loss == pytest.approx(expected.epochs[1].train_loss, rel=0.01)


def test_a_timed_trial_ends_on_time():
    recipe = replace(RECIPE, model="efficientnet_b0", image_size=224, batch_size=128, seconds=6, epochs=2)
    *_, last = fit(recipe, make_data(512, 21, 224), detect_hardware())
    assert sum(epoch.seconds for epoch in last.epochs) == pytest.approx(6, rel=0.5)


def test_streamed_tiles_give_the_same_result_as_resident_ones():
    resident, _ = train_to_end(RECIPE, DATA, detect_hardware())
    assert_identical(train_to_end(RECIPE, DATA, detect_hardware(), cache=WorkerCache(gpu_fraction=0))[0], resident)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_second_trial_reuses_the_graphs_and_equals_a_first_one(precision, monkeypatch):
    recipe, hardware = replace(RECIPE, loss="hybrid"), detect_hardware(precision)
    expected, cache = train_to_end(recipe, DATA, hardware), WorkerCache()
    train_to_end(replace(recipe, lr=0.01, lambda_=0.9, gamma=4), DATA, hardware, cache=cache)
    monkeypatch.setattr(graphs.CudaGraph, "__init__", lambda *_: pytest.fail("A graph was captured again."))
    actual = train_to_end(recipe, DATA, hardware, cache=cache)
    assert_identical(actual[0], expected[0])
    assert actual[1] == "on"


def test_no_step_of_a_warm_trial_synchronizes():
    recipe, cache = replace(RECIPE, model="MobileNetV2", depth=1), WorkerCache()
    train_to_end(recipe, DATA, detect_hardware(), cache=cache)
    steps = iterate_training(recipe, DATA, detect_hardware(), cache=cache, trunk_key="key")
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert list(itertools.islice(steps, 9)) == [None] * 9
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_compiled_step_runs_as_a_graph_and_learns():
    *_, last = fit(replace(RECIPE, epochs=6), DATA, replace(detect_hardware(), compiles=True))
    assert (last.compilation, last.cuda_graphs, last.epochs[-1].val_accuracy) == ("on", "on", 1)


@pytest.mark.parametrize("gpu_fraction", [1, 0], ids=["in GPU memory", "on disk"])
def test_a_trial_gives_the_same_result_from_another_trials_cache(gpu_fraction, monkeypatch):
    monkeypatch.setattr(chunk_cache, "MIN_FREE_BYTES", 0)
    monkeypatch.setitem(trunk_cache.FLOPS_PER_DISK_BYTE, "cuda", 0)
    recipe = replace(RECIPE, model="MobileNetV2", depth=1)
    uncached, _ = train_to_end(recipe, DATA, detect_hardware())
    options = {"trunk_key": "key", "cache": WorkerCache(gpu_fraction)}
    train_to_end(replace(recipe, batch_size=10, lr=0.01), DATA, detect_hardware(), **options)
    monkeypatch.setattr(TileReader, "read_chunk", lambda *_: pytest.fail("A cached chunk was computed again."))
    assert_identical(train_to_end(recipe, DATA, detect_hardware(), **options)[0], uncached)


def test_a_probe_separates_the_classes():
    *_, last = fit(replace(RECIPE, model="test_vit", head="probe"), DATA, detect_hardware())
    assert last.epochs[0].val_accuracy == 1


@pytest.mark.parametrize("changes", [{"model": "EfficientNet-B3"}, {"model": "DenseNet201", "depth": 1}], ids=str)
def test_a_trial_stays_within_its_memory_estimate_and_frees_it(changes):
    recipe, data = replace(RECIPE, image_size=224, batch_size=32, epochs=2, **changes), make_data(127, 21, 224)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    assert train_to_end(recipe, data, detect_hardware())[1] == "on"
    peak = torch.cuda.max_memory_reserved() - before
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 0.3e9
    estimate = profiling.estimate_memory_bytes(recipe, 3, detect_hardware().precision, on_gpu=True)
    assert peak + CUDA_CONTEXT_BYTES < estimate


def test_augmentation_and_perturbations_agree_with_the_cpu():
    pixels, parameters = to_float_tensor(torch.from_numpy(DATA.val.pixels)), sample_parameters(AUGMENT, 0, 1, 21)
    actual = apply_augmentation(AUGMENT, pixels.cuda(), parameters.cuda())
    torch.testing.assert_close(actual.cpu(), apply_augmentation(AUGMENT, pixels, parameters), rtol=0, atol=1e-3)
    for kind, (_, levels) in PERTURBATIONS.items():
        actual = apply_perturbation(pixels.cuda(), kind, levels[0], 0, 0)
        torch.testing.assert_close(actual.cpu(), apply_perturbation(pixels, kind, levels[0], 0, 0), rtol=0, atol=1e-3)


def test_predictions_and_grad_cam_agree_with_the_cpu():
    networks = []
    for recipe in (replace(RECIPE, head="pooled"), replace(RECIPE, model="test_vit", head="linear", lr=3e-4)):
        *_, last = fit(recipe, DATA, detect_hardware())
        networks.append(build_network(recipe, 3))
        networks[-1].load_learned_state(last.tensors)
    model, probabilities, heatmaps = Ensemble(networks, [0.2, 0.1], 8).eval(), [], []
    pixels, classes = to_float_tensor(torch.from_numpy(DATA.val.pixels)), torch.from_numpy(DATA.val.labels)
    for device in (GPU, CPU.device):
        probabilities.append(evaluate.predict_with_timing(model.to(device), DATA.val.pixels, device)[0])
        heatmaps.append(compute_gradcam(networks[0], pixels.to(device), classes.to(device)).cpu())
    np.testing.assert_allclose(*probabilities, atol=1e-5)
    assert (heatmaps[0] - heatmaps[1]).norm() < 0.02 * heatmaps[1].norm()


# Last, because a failure to recover would affect the tests after it.
@pytest.mark.parametrize(
    ("compute_factor", "reason"),
    [
        (lambda tensor, call_count: tensor.sum().item(), "cannot be captured"),
        (lambda tensor, call_count: torch.cuda.synchronize() or tensor, "cannot be captured"),
        (lambda tensor, call_count: call_count + 1, "disagrees"),
    ],
    ids=["reads a value", "invalidates the capture", "has state in Python"],
)
def test_a_function_that_cannot_be_a_graph_runs_eagerly(compute_factor, reason):
    runner, calls = graphs.GraphRunner(GPU), []

    def multiply_tensor(tensor):
        calls.append(None)
        return (tensor * compute_factor(tensor, len(calls)),)

    inputs = [torch.full((1,), value, device=GPU) for value in (2.0, 3.0, 5.0)]
    assert [runner.run_function("product", multiply_tensor, tensor)[0].item() for tensor in inputs] == [4, 9, 25]
    assert reason in runner.status
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert train_to_end(replace(RECIPE, epochs=1), DATA, detect_hardware())[1] == "on"
