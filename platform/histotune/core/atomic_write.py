"""Writes a local file so that readers see either its old or its complete new content."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a stream that replaces `path` if the block succeeds. Unless `durable`, a power failure may truncate it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".histotune-{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as stream:
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
