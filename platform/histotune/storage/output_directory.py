"""Validation of the run directory that `--out` names."""

import os
from pathlib import Path

from histotune.core.errors import InputError
from histotune.storage.lease import LEASE_FILE
from histotune.storage.run_directory import RunDirectory


def resolve_output_directory(out: str) -> RunDirectory:
    """Return the run directory at `out`, rejecting one that is temporary, unwritable or holds unrelated files."""
    directory = RunDirectory(out)
    path = Path(directory.location)
    # `ray job submit` runs in a copy of the working directory below `runtime_resources`.
    job_roots = [parent for parent in Path.cwd().parents if parent.name == "runtime_resources"]
    if job_roots and directory.is_local and path.is_relative_to(job_roots[0]):
        raise InputError(f"--out {out} is inside this Ray job's temporary working directory. Pass an absolute path.")
    try:
        names = [name for name in directory.list_names() if name != LEASE_FILE and not name.startswith(".")]
    except OSError as error:
        raise InputError(f"{str(error).rstrip('.')}. Fix the error, or choose another --out.") from error
    if names and "summary.json" not in names:
        raise InputError(f"{directory.location} is not a run directory and is not empty. Choose another --out.")
    if directory.is_local:
        existing_ancestor = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
        if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
            raise InputError(f"Cannot write to {directory.location}. Choose another --out.")
    return directory
