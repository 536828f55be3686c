"""Standard directories for runs, data, caches and the embedded MLflow database."""

import os
import re
from pathlib import Path

from histotune.core.errors import InputError


def get_home_directory() -> Path:
    """Return `HISTOTUNE_HOME`, by default `~/.histotune`.

    On a cluster every node must mount it at the same path, unless all data and runs are stored elsewhere.
    """
    return Path(os.environ.get("HISTOTUNE_HOME") or "~/.histotune").expanduser().absolute()


def get_node_cache_directory() -> Path:
    """Return `HISTOTUNE_CACHE`, by default `cache` in the home directory.

    Each node builds its own caches there and reads them in every epoch, so it should be on a local disk.
    """
    return Path(os.environ.get("HISTOTUNE_CACHE") or get_home_directory() / "cache").expanduser().absolute()


def make_portable_name(label: str) -> str:
    """Return a file name for `label` that is valid on every file system."""
    return re.sub(r"[^\w.+=-]+", "_", label).lstrip(".")[-100:]


def check_access(path: Path) -> None:
    """Raise `InputError` if `path` cannot be looked up, which `Path.exists` and `is_file` report as a missing file."""
    try:
        path.stat()
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (OSError, ValueError):
        return
