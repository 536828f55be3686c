"""A frozen trunk's outputs for chunks of tiles, computed once for all the trials of a search."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from histotune.training.tile_reader import upload_tensor

if TYPE_CHECKING:
    from histotune.storage.chunk_cache import ChunkCache

type Features = tuple[Tensor, ...]

FLOPS_PER_DISK_BYTE = {"cpu": 200, "cuda": 20_000}
"""About how many operations a device computes in the time that a disk takes to write and read one byte."""


def is_caching_faster(device: torch.device, flops: float, output_bytes: float) -> bool:
    """Return whether reading `output_bytes` from disk is faster than computing them with `flops` operations."""
    return flops > output_bytes * FLOPS_PER_DISK_BYTE[device.type]


def _serialize_features(features: Features) -> bytes:
    # The memory layout selects the kernels, and so the last bits of the result. The suffix "t" records channels-last.
    tensors = {}
    for index, tensor in enumerate(features):
        if tensor.dim() == 4 and tensor.stride(1) == 1:
            tensors[f"{index:03}t"] = tensor.permute(0, 2, 3, 1)
        else:
            tensors[f"{index:03}"] = tensor
    return save({name: tensor.contiguous().to("cpu", copy=True) for name, tensor in tensors.items()})


def _read_chunk(cache: "ChunkCache", index: int, device: torch.device) -> Features | None:
    try:
        tensors = {
            name: upload_tensor(tensor, device)
            for name, tensor in sorted(load_file(cache.get_chunk_path(index)).items())
        }
    except (OSError, SafetensorError):
        return None
    return tuple(tensor.permute(0, 3, 1, 2) if name.endswith("t") else tensor for name, tensor in tensors.items())


def fetch_chunk(
    cache: "ChunkCache", index: int, end_index: int, compute: Callable[[int], Features], device: torch.device
) -> Features:
    """Read or compute chunk `index`. While another trial computes it, compute later chunks below `end_index`."""
    if index >= cache.admitted_count:
        return compute(index)
    later_indices = iter(range(index + 1, min(end_index, cache.admitted_count)))
    wait = False
    while (features := _read_chunk(cache, index, device)) is None:
        with cache.claim_chunk(index, wait=wait) as is_claimed:
            if is_claimed:
                if (features := _read_chunk(cache, index, device)) is None:
                    features = compute(index)
                    cache.write_chunk(index, _serialize_features(features))
                return features
        for later_index in later_indices:
            with cache.claim_chunk(later_index, wait=False) as is_claimed:
                if is_claimed and not cache.get_chunk_path(later_index).exists():
                    cache.write_chunk(later_index, _serialize_features(compute(later_index)))
                    break
        else:
            wait = True
    return features
