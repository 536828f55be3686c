"""Validation and atomic writing of the output file that a command's `--out` names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from histotune.core.atomic_write import write_atomically
from histotune.core.errors import HistotuneError, InputError


def resolve_output_path(out: str) -> Path:
    """Return the local file that writing to `out` would change, with `~` and symbolic links resolved."""
    if "://" in out:
        raise InputError(f"--out must be a file on this machine, not the URL {out}.")
    path = Path(os.path.realpath(os.path.expanduser(out)))  # noqa: PTH111 - Path.expanduser raises on `~name.csv`.
    if os.path.lexists(path) and not path.is_file():
        raise InputError(f"--out must be a regular file, but {out} is a directory or a device.")
    return path


@contextlib.contextmanager
def open_output_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream that atomically replaces `path` if the block succeeds.

    Raises:
        InputError: The file cannot be created.
        HistotuneError: A write failed after the file was created.
    """
    stream = None
    try:
        with write_atomically(path) as stream:
            yield stream
    except OSError as error:
        if stream is None:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
        raise HistotuneError(f"Cannot write {path}: {error.strerror or error}.") from error
