import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from histotune.core.recipes import Augment, Recipe
from histotune.models import profiling
from histotune.storage import chunk_cache
from histotune.storage.chunk_cache import ChunkCache
from histotune.training import trunk_cache
from histotune.training.batches import CHUNK_SIZES, BatchLoader, SplitArrays, TrainingData
from histotune.training.loop import fit
from histotune.training.trainer import Trainer
from histotune.training.worker_cache import DeviceStore
from support.training import CPU

ARCHITECTURES = {
    "DenseNet201": 32, "EfficientNetV2S": 32, "InceptionV3": 75, "InceptionResNetV2": 75,
    "MobileNet": 32, "MobileNetV2": 32, "NASNetMobile": 32, "ResNet50V2": 32,
}  # fmt: skip


@pytest.fixture(autouse=True)
def any_free_disk(monkeypatch):
    monkeypatch.setattr(chunk_cache, "MIN_FREE_BYTES", 0)


def make_recipe_and_data(model, size):
    pixels = np.random.default_rng(0).integers(0, 256, (CHUNK_SIZES["cpu"] + 4, size, size, 3), dtype=np.uint8)
    data = TrainingData(SplitArrays(pixels, np.arange(len(pixels)) % 3), SplitArrays(pixels[:3], np.arange(3)), 3)
    options = {"head": "dense", "depth": 1, "batch_size": 6, "epochs": 2, "augment": Augment(rotate=20)}
    return Recipe(model=model, pretrained=False, image_size=size, **options), data


def list_chunks(key):
    return sorted(
        int(file.name.split(".")[0]) for file in ChunkCache(key, 1, 1).get_chunk_path(0).parent.glob("*.chunk")
    )


@pytest.mark.parametrize(("model", "size"), ARCHITECTURES.items())
def test_sharing_leaves_the_logits_as_they_are(model, size, monkeypatch):
    recipe, data = make_recipe_and_data(model, size)
    trainer = Trainer(recipe, data.count_tiles_per_class(), CPU)

    def compute_logits(key):
        batches = BatchLoader(trainer, data, DeviceStore(), key).iterate_epoch(1)
        return torch.cat([trainer.compute_logits(features) for features, _ in batches])

    uncached = compute_logits(None)
    assert uncached.std(0).min() > 0
    assert torch.equal(compute_logits("complete"), uncached) and list_chunks("complete") == [1, 2]
    assert torch.equal(compute_logits("complete"), uncached)
    chunk_cache.remove_caches(["complete"])
    # A cache gets half of the budget: here, space for the validation tiles and for half an epoch.
    budget_bytes = 4.2 * CHUNK_SIZES["cpu"] * 4 * profiling.profile_network(recipe, 3).trunk_values
    monkeypatch.setenv("HISTOTUNE_TRUNK_CACHE_GB", str(budget_bytes / 1e9))
    assert torch.equal(compute_logits("part"), uncached) and list_chunks("part") == [1]
    assert torch.equal(compute_logits("part"), uncached)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_trial_gives_the_same_bits_from_another_trials_cache(precision, monkeypatch):
    (recipe, data), hardware = make_recipe_and_data("MobileNetV2", 32), replace(CPU, precision=precision)
    *_, uncached = fit(recipe, data, hardware)
    list(fit(replace(recipe, batch_size=10, lr=0.01), data, hardware, trunk_key="key"))
    monkeypatch.setattr(
        "histotune.data.transforms.augment.apply_augmentation",
        lambda *_: pytest.fail("A cached chunk was computed again."),
    )
    *_, sharing = fit(recipe, data, hardware, trunk_key="key")
    torch.testing.assert_close(sharing.tensors, uncached.tensors, rtol=0, atol=0)


def test_trials_that_start_together_split_the_work():
    computed, read = [], []

    def run_trial(name):
        def compute_chunk(number):
            computed.append((name, number))
            time.sleep(0.05)
            return (torch.full((2, 3), float(number)),)

        cache = ChunkCache("key", 8, 100)
        read.append(
            [
                trunk_cache.fetch_chunk(cache, number, 8, compute_chunk, CPU.device)[0][0, 0].item()
                for number in range(8)
            ]
        )

    threads = [threading.Thread(target=run_trial, args=(name,)) for name in "ab"]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert read == [list(range(8))] * 2
    assert sorted(number for _, number in computed) == list(range(8))
    assert {name for name, _ in computed} == {"a", "b"}


def test_a_chunk_that_is_truncated_or_lost_is_computed_again():
    cache, features = ChunkCache("key", 2, 100), (torch.arange(6.0).view(2, 3),)
    trunk_cache.fetch_chunk(cache, 0, 2, lambda _: features, CPU.device)
    content = cache.get_chunk_path(0).read_bytes()
    cache.get_chunk_path(0).write_bytes(content[:-4])
    assert torch.equal(trunk_cache.fetch_chunk(cache, 0, 2, lambda _: features, CPU.device)[0], features[0])
    assert cache.get_chunk_path(0).read_bytes() == content
    chunk_cache.shutil.rmtree(cache.get_chunk_path(0).parent)
    assert torch.equal(trunk_cache.fetch_chunk(cache, 1, 2, lambda _: features, CPU.device)[0], features[0])


def test_caches_keep_to_the_budget_and_none_is_freed_in_use(monkeypatch):
    monkeypatch.setenv("HISTOTUNE_TRUNK_CACHE_GB", "1e-6")
    caches = [ChunkCache(key, 100, 10) for key in "abc"]
    assert [cache.admitted_count for cache in caches] == [50, 25, 12]
    caches[0].write_chunk(0, b"chunk")
    chunk_cache.remove_caches(["a"])
    assert caches[0].get_chunk_path(0).exists()
    caches[0].close()
    chunk_cache.remove_caches(["a"])
    assert not caches[0].get_chunk_path(0).exists()
    assert ChunkCache("c", 100, 10).admitted_count == 37


def test_outputs_that_are_faster_to_compute_are_not_cached():
    assert trunk_cache.is_caching_faster(CPU.device, flops=4e8, output_bytes=4e5)
    assert not trunk_cache.is_caching_faster(torch.device("cuda"), flops=4e8, output_bytes=4e5)
