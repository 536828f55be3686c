"""Per-node disk cache of indexed chunks, which the trials of one search fill together.

Chunks are indexed from the most to the least frequently read. Each cache has a quota and admits the lowest indices that
fit it. Nothing is evicted: every trial reads in the same order, so least-recently-used eviction would never give a hit.
"""

import contextlib
import fcntl
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from histotune.core.paths import get_node_cache_directory
from histotune.data.cache import add_warning, lock_file, read_size_limit
from histotune.storage.files import Directory

MIN_FREE_BYTES = 5e9
ABANDONED_TIMEOUT_SECONDS = 3600
"""Idle time after which a cache is assumed to belong to a killed study."""


def get_size_limit_bytes() -> float:
    """Return the limit on the total size of this node's caches."""
    return read_size_limit("HISTOTUNE_TRUNK_CACHE_GB")


def _get_root() -> Path:
    return get_node_cache_directory() / "trunks"


@contextlib.contextmanager
def _warn_on_error(operation: str) -> Iterator[None]:
    """Turn an `OSError` into a warning: without the cache a trial is slower, but has the same result."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or getattr(error.__cause__, "strerror", None) or type(error).__name__
        add_warning(f"Cannot {operation} the trunk cache ({cause}), which slows trials. Check HISTOTUNE_CACHE.")


def _remove_if_unused(directory: Path) -> None:
    grants_path = _get_root() / "grants"
    with _warn_on_error("remove"), contextlib.suppress(FileNotFoundError), lock_file(grants_path, fcntl.LOCK_EX):
        _remove_under_lock(directory)


def _remove_under_lock(directory: Path) -> None:
    """Remove an unused cache. The lock on `grants`, which the caller holds, keeps it from gaining a user."""
    with lock_file(directory / "users", fcntl.LOCK_EX | fcntl.LOCK_NB) as is_unused:
        pass
    if is_unused:  # NFS cannot remove a directory while this process has one of its files open.
        shutil.rmtree(directory)


def remove_caches(keys: Iterable[str], timeout_seconds: float = 0) -> None:
    """Remove the caches of `keys` that are unused, waiting up to `timeout_seconds` for killed workers' locks."""
    deadline = time.monotonic() + timeout_seconds
    for directory in (_get_root() / key for key in keys):
        _remove_if_unused(directory)
        while directory.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
            _remove_if_unused(directory)


def _read_quota(directory: Path) -> int:
    return int(Directory(directory).read_file("allowance") or 0)


def _allocate_quota(directory: Path, requested_bytes: int) -> int:
    """Return the cache's quota in bytes: at most half of what the other caches leave, so the next search fits too."""
    root = _get_root()
    for lock_path in root.glob("*/users"):
        if time.time() - lock_path.stat().st_mtime > ABANDONED_TIMEOUT_SECONDS:
            with _warn_on_error("remove"):
                _remove_under_lock(lock_path.parent)
    quota = _read_quota(directory)
    if quota < requested_bytes:
        used_bytes = sum(chunk.stat().st_size for chunk in root.glob("*/*.chunk"))
        capacity = min(get_size_limit_bytes(), shutil.disk_usage(directory).free + used_bytes - MIN_FREE_BYTES)
        reserved_bytes = sum(_read_quota(path.parent) for path in root.glob("*/users") if path.parent != directory)
        quota = max(quota, int(min(requested_bytes, (capacity - reserved_bytes) / 2)))
        Directory(directory).write_file("allowance", str(quota).encode())
    return quota


class ChunkCache:
    """The cached chunks of one `key`. After a disk error the chunk is missing, and its reader recomputes it.

    Chunks of different `kind`, such as the device type that computed them, are stored separately.
    """

    def __init__(self, key: str, chunk_count: int, chunk_bytes: int, kind: str = "cpu") -> None:
        self._directory, self._kind = _get_root() / key, kind
        self._usage_lock = contextlib.ExitStack()
        self.admitted_count = 0
        """Only chunks with a lower index are cached."""
        with _warn_on_error("open"):
            _get_root().mkdir(parents=True, exist_ok=True)
            with lock_file(_get_root() / "grants", fcntl.LOCK_EX):
                self._directory.mkdir(parents=True, exist_ok=True)
                self._usage_lock.enter_context(lock_file(self._directory / "users", fcntl.LOCK_SH))
                (self._directory / "users").touch()
                self.admitted_count = _allocate_quota(self._directory, chunk_count * chunk_bytes) // chunk_bytes

    def close(self) -> None:
        """Record the time of last use and release the lock that prevents removal."""
        with _warn_on_error("write"):
            (self._directory / "users").touch()
        self._usage_lock.close()

    def get_chunk_path(self, index: int) -> Path:
        """Return the path of chunk `index`, which may not exist."""
        return self._directory / f"{index}.{self._kind}.chunk"

    def write_chunk(self, index: int, content: bytes) -> None:
        """Store chunk `index`, unless the disk has no more than `MIN_FREE_BYTES` free."""
        with _warn_on_error("write"):
            if shutil.disk_usage(self._directory).free > MIN_FREE_BYTES:
                Directory(self._directory).write_file(self.get_chunk_path(index).name, content, durable=False)

    @contextlib.contextmanager
    def claim_chunk(self, index: int, *, wait: bool) -> Iterator[bool]:
        """Lock chunk `index`, blocking if `wait`, and yield whether this process may compute it."""
        with contextlib.ExitStack() as stack:
            is_claimed = True
            with _warn_on_error("lock"):
                operation = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
                is_claimed = stack.enter_context(lock_file(self._directory / f"{index}.{self._kind}.claim", operation))
            yield is_claimed


def list_cache_keys() -> list[str]:
    """Return the keys of this node's caches."""
    return [path.parent.name for path in _get_root().glob("*/users")]
