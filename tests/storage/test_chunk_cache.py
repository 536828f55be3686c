import errno
import fcntl
import os

import pytest

from histotune.data.cache import pop_warnings
from histotune.storage import chunk_cache
from histotune.storage.chunk_cache import ChunkCache


@pytest.fixture(autouse=True)
def reset_cache_state(monkeypatch):
    monkeypatch.setattr(chunk_cache, "MIN_FREE_BYTES", 0)
    pop_warnings()


def test_cache_works_with_the_lock_rules_of_nfs(monkeypatch):
    flock = fcntl.flock

    def flock_like_nfs(file, operation):
        forbidden_mode = os.O_WRONLY if operation & fcntl.LOCK_SH else os.O_RDONLY
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == forbidden_mode:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock_like_nfs)
    cache = ChunkCache("key", 3, 10)
    cache.write_chunk(0, b"chunk")
    chunk_cache.remove_caches(["key"])
    assert (cache.admitted_count, cache.get_chunk_path(0).read_bytes()) == (3, b"chunk")
    cache.close()
    chunk_cache.remove_caches(["key", "absent"])
    assert (cache.get_chunk_path(0).parent.exists(), pop_warnings()) == (False, [])


@pytest.mark.parametrize(
    ("error_number", "admitted_count", "expected"),
    [(errno.ENOLCK, 0, "Cannot open the trunk cache (No locks available)"), (errno.ENOSYS, 3, "has no file locks")],
)
def test_lock_failure_is_reported(monkeypatch, error_number, admitted_count, expected):
    def fail_to_lock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    assert ChunkCache("key", 3, 10).admitted_count == admitted_count
    (warning,) = pop_warnings()
    assert expected in warning
