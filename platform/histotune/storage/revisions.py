"""The earlier revisions of an extended run. `revisions/N/` is a complete run directory, without checkpoints."""

from dataclasses import replace

from histotune.core.records import Summary
from histotune.storage.run_directory import RunDirectory

REVISIONS_DIRECTORY = "revisions"


def get_revision_path(number: int) -> str:
    """Return the directory of revision `number`, relative to the run directory."""
    return f"{REVISIONS_DIRECTORY}/{number}"


def open_revision(directory: RunDirectory, number: int) -> RunDirectory:
    """Return the archive of revision `number`, which may not exist."""
    return RunDirectory(directory.get_path(get_revision_path(number)))


def is_archived(directory: RunDirectory, number: int) -> bool:
    """Return whether revision `number` has a complete archive."""
    return open_revision(directory, number).read_file("summary.json") is not None


def open_earlier_revisions(directory: RunDirectory, summary: Summary) -> dict[int, RunDirectory]:
    """Return the archives before `summary.revision` by number, oldest first, except those that the user has deleted."""
    return {n: open_revision(directory, n) for n in range(1, summary.revision) if is_archived(directory, n)}


def _is_archived_file(name: str) -> bool:
    if name.startswith("trials/"):
        return name.endswith(("/record.json", "/error.txt"))
    return name not in ("summary.json", "lease.json") and not name.startswith((".", f"{REVISIONS_DIRECTORY}/"))


def archive_revision(directory: RunDirectory, summary: Summary) -> RunDirectory:
    """Copy the run's files to the archive of `summary.revision`, unless that is complete, and return the archive.

    The archive's summary is written last, and marks it as complete. The caller must hold the lease.
    """
    path, archive = get_revision_path(summary.revision), open_revision(directory, summary.revision)
    if not is_archived(directory, summary.revision):
        directory.remove_directory(path)  # An interrupted attempt may have copied files that no longer exist.
        for name in filter(_is_archived_file, directory.list_files()):
            directory.copy_file(name, f"{path}/{name}")
        archive.write_summary(replace(summary, status="interrupted") if summary.status == "running" else summary)
    return archive
