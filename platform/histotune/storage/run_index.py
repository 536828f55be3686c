"""Finds this user's runs: those under `$HISTOTUNE_HOME/runs`, and those whose `--out` was another local directory."""

import contextlib
import os

from histotune.core.identity import compute_digest
from histotune.core.paths import get_home_directory
from histotune.storage.files import Directory
from histotune.storage.run_directory import RunDirectory

INDEX_DIRECTORY = "run-index"
"""In the home directory. It has one file per run, so concurrent drivers need no lock."""


def register_run(directory: RunDirectory) -> None:
    """Add a local run to the index. A study does not fail because the home directory is read-only."""
    if directory.is_local:
        with contextlib.suppress(OSError):
            name = f"{INDEX_DIRECTORY}/{compute_digest(directory.location)}"
            Directory(get_home_directory()).write_file(name, os.fsencode(directory.location), durable=False)


def _is_run(directory: Directory) -> bool:
    """Return whether `directory` is a run, which may have lost its summary or be unreadable."""
    try:
        return not {"summary.json", "trials.json"}.isdisjoint(directory.list_names())
    except OSError:
        return True


def find_runs(location: str | os.PathLike[str]) -> list[RunDirectory]:
    """Return the run at `location`, or else the runs in its direct subdirectories."""
    parent = RunDirectory(location)
    names = parent.list_names()
    return [parent] if _is_run(parent) else list(filter(_is_run, map(RunDirectory, map(parent.get_path, names))))


def find_indexed_runs() -> list[RunDirectory]:
    """Return the runs in the home directory and in the index, without those that have been deleted or moved."""
    home = Directory(get_home_directory())
    contents = (home.read_file(f"{INDEX_DIRECTORY}/{name}") for name in home.list_names(INDEX_DIRECTORY))
    indexed = filter(_is_run, (RunDirectory(os.fsdecode(content)) for content in contents if content))
    return [*find_runs(home.get_path("runs")), *indexed]
