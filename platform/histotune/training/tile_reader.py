"""Transfers tiles from the pixel cache to the device, so that a GPU does not wait for them."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from histotune.core.metrics import Array

if TYPE_CHECKING:
    from histotune.data.pixel_cache import PixelArray

UPLOAD_TILE_COUNT = 256


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` without synchronizing."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_tiles(pixels: "PixelArray", device: torch.device) -> Tensor:
    """Return all of `pixels` on `device`, without holding them all in host memory."""
    tiles = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
    for start in range(0, len(pixels), UPLOAD_TILE_COUNT):
        rows = slice(start, start + UPLOAD_TILE_COUNT)
        tiles[rows] = torch.from_numpy(np.array(pixels[rows]))
    return tiles


@functools.cache
def _get_prefetch_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


class TileReader:
    """Reads chunks of one split's tiles, from `resident` if the device holds them all."""

    def __init__(
        self, pixels: "PixelArray", device: torch.device, resident: Tensor | None = None, *, prefetch: bool
    ) -> None:
        self._pixels, self._device, self._prefetch = pixels, device, prefetch
        self._prefetched: tuple[Array, Future[Tensor]] | None = None
        self._resident = resident

    def _gather_tiles(self, indices: Array) -> Tensor:
        tiles = torch.from_numpy(self._pixels[indices])
        return tiles if self._device.type == "cpu" else tiles.pin_memory()

    def read_chunk(self, chunks: Sequence[Array], index: int) -> Tensor:
        """Return the uint8 tiles whose indices are `chunks[index]`, and prefetch those of the next chunk."""
        indices = chunks[index]
        if self._resident is not None:
            return self._resident[upload_tensor(torch.from_numpy(indices), self._device)]
        if self._prefetched and self._prefetched[0] is indices:
            tiles = self._prefetched[1].result()
        else:
            tiles = self._gather_tiles(indices)
        if self._prefetch and index + 1 < len(chunks):
            self._prefetched = chunks[index + 1], _get_prefetch_executor().submit(self._gather_tiles, chunks[index + 1])
        return tiles.to(self._device, non_blocking=True)
