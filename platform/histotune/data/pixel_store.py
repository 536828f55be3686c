"""The files of the pixel cache: append-only arrays of tiles, addressed by digest, under a total size limit.

A store `KEY` consists of `KEY.u8`, the pixels; `KEY.index`, the digest of each row; `KEY.lock`, which a process locks
to read or extend the index; and `KEY.users`, on which each reader holds a shared lock that prevents eviction.
"""

import contextlib
import fcntl
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from histotune.core.atomic_write import write_atomically
from histotune.core.formatting import format_count
from histotune.core.paths import get_node_cache_directory
from histotune.data import cache
from histotune.data.readers.images import Pixels

LIMIT_VARIABLE = "HISTOTUNE_PIXEL_CACHE_GB"


def _list_stores() -> list[Path]:
    """Return the pixel files, least recently used first."""
    return sorted((get_node_cache_directory() / "pixels").glob("*.u8"), key=lambda path: path.stat().st_mtime)


def _lock_exclusively(path: Path) -> contextlib.AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(path)


def _lock_directory() -> contextlib.AbstractContextManager[object]:
    """Serialize the creation, growth and removal of this node's stores."""
    return _lock_exclusively(get_node_cache_directory() / "pixels" / "allocation.lock")


def _remove_if_unused(path: Path) -> bool:
    with cache.lock_file(path.with_suffix(".users"), fcntl.LOCK_EX | fcntl.LOCK_NB) as is_unused:
        if is_unused:
            path.with_suffix(".index").unlink(missing_ok=True)
            path.unlink()
    return is_unused


def remove_unused_stores() -> bool:
    """Remove the stores that no process reads, and return whether none remains."""
    with _lock_directory():
        for path in (get_node_cache_directory() / "pixels").glob(".*.u8.draft"):  # Left by a killed histotune 0.2.
            path.unlink()
        return not [path for path in _list_stores() if not _remove_if_unused(path)]


class PixelStore:
    """The store at `path`, with tiles of `size` pixels. It is not evicted until `close` is called."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._tile_shape = path, (size, size, 3)
        self._tile_bytes = math.prod(self._tile_shape)
        self._usage_lock = contextlib.ExitStack()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._usage_lock.enter_context(cache.lock_file(path.with_suffix(".users"), fcntl.LOCK_SH))
        with _lock_directory():
            path.touch()

    def close(self) -> None:
        """Allow the eviction of this store."""
        self._usage_lock.close()

    def add_tiles(
        self, digests: Sequence[str], decode: Callable[[list[int]], Iterable[Pixels]]
    ) -> tuple[Pixels, list[int]]:
        """Store the missing tiles, as far as they fit the size limit.

        Args:
            digests: Identifies each tile.
            decode: Yields batches of the tiles at the given indices of `digests`.

        Returns:
            A read-only memory map of the store, and the row of each of `digests` in it, or -1 if it did not fit.
        """
        with _lock_exclusively(self._path.with_suffix(".lock")):
            stored = self._read_index()
            known = set(stored)
            if missing := list({d: index for index, d in enumerate(digests) if d not in known}.values()):
                missing = missing[: self._allocate_rows(len(stored), len(missing))]
                self._write_rows(len(stored), decode(missing))
                stored += [digests[index] for index in missing]
                self._write_index(stored)
            shape = (len(stored), *self._tile_shape)
            pixels = np.memmap(self._path, np.uint8, "r", shape=shape) if stored else np.empty(shape, np.uint8)
        rows = {digest: row for row, digest in enumerate(stored)}
        return pixels, [rows.get(digest, -1) for digest in digests]

    def _read_index(self) -> list[str]:
        try:
            digests = self._path.with_suffix(".index").read_text("ascii", "replace").split()
        except FileNotFoundError:
            return []
        if len(digests) > (row_count := self._path.stat().st_size // self._tile_bytes):  # The file was truncated.
            self._write_index(digests := digests[:row_count])
        return digests

    def _write_index(self, digests: Sequence[str]) -> None:
        with write_atomically(self._path.with_suffix(".index")) as stream:
            stream.write("\n".join(digests).encode())

    def _allocate_rows(self, first_row: int, row_count: int) -> int:
        """Evict unused stores until `row_count` more rows fit, extend the file, and return how many rows do fit."""
        with _lock_directory():
            os.truncate(self._path, first_row * self._tile_bytes)  # A killed writer leaves rows without a digest.
            paths, required_bytes = _list_stores(), row_count * self._tile_bytes
            available_bytes = cache.read_size_limit(LIMIT_VARIABLE) - sum(path.stat().st_size for path in paths)
            for path in paths:
                if required_bytes <= min(available_bytes, shutil.disk_usage(path.parent).free):
                    break
                size_bytes = path.stat().st_size
                if path != self._path and _remove_if_unused(path):
                    available_bytes += size_bytes
            row_count = int(max(0, min(required_bytes, available_bytes))) // self._tile_bytes
            description = f"Storing {format_count(row_count, 'tile')} at {self._tile_shape[0]} px"
            cache.check_free_space(self._path, row_count * self._tile_bytes, description)
            os.truncate(self._path, (first_row + row_count) * self._tile_bytes)
        return row_count

    def _write_rows(self, first_row: int, batches: Iterable[Pixels]) -> None:
        try:
            with self._path.open("r+b") as file:
                file.seek(first_row * self._tile_bytes)
                file.writelines(batch.data for batch in batches)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            os.truncate(self._path, first_row * self._tile_bytes)
            raise
