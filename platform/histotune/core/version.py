"""Version numbers that a run records."""

import contextlib
import functools
import importlib.metadata
import platform

__version__ = "0.2.0"

FORMAT_VERSION = 3
"""Format of run directories and saved models. Formats 1 and 2 only lack fields that have defaults."""

TRAINER_VERSION = 1
"""Part of every trial id. Increment it when the same recipe starts to produce different weights."""


@functools.cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of histotune, Python, torch, timm and Ray, as first read by this process."""
    versions = {"histotune": __version__, "python": platform.python_version()}
    for name in ("torch", "timm", "ray"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # The training code also runs without Ray.
            versions[name] = importlib.metadata.version(name)
    return versions
