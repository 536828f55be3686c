"""Access to a directory on a local disk or in an object store, with atomic writes."""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from histotune.core.atomic_write import write_atomically
from histotune.core.errors import HistotuneError, InputError, summarize_exception

OBJECT_STORE_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_EC2_METADATA_DISABLED"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
    *("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION"),
)
"""Environment variables that another machine needs to access the same object store."""


class StorageError(HistotuneError, OSError):
    """A disk or object-store operation failed. The message names the file."""


def is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether `error` or one of its causes reports a full disk or an exceeded quota."""
    return error is not None and (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or is_disk_full_error(error.__cause__)
    )


@contextlib.contextmanager
def translate_storage_errors(operation: str, location: str) -> Iterator[None]:
    """Re-raise errors in the block as a `StorageError` that names `operation`, such as "read", and `location`."""
    try:
        yield
    except HistotuneError:
        raise
    except Exception as error:  # Object-store clients raise their own types for network and credential errors.
        raise StorageError(f"Cannot {operation} {location}: {getattr(error, 'strerror', None) or error}") from error


def open_file_system(location: str) -> tuple[Any, str]:
    """Return the fsspec file system of `location`, and the path within it."""
    if location.startswith("s3://"):
        # Without credentials the client would query the cloud metadata address, which the user has not configured.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    elif "://" not in location:  # fsspec would parse `::` in a local path as a chain of file systems.
        return LocalFileSystem(), os.path.abspath(os.path.expanduser(location))  # noqa: PTH100, PTH111
    try:
        file_system, path = fsspec.url_to_fs(location, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        hint = " Install histotune[s3]." if location.startswith("s3://") else ""
        raise InputError(f"Cannot open {location}: {summarize_exception(error)}.{hint}") from error
    return file_system, path.rstrip("/")


class Directory:
    """A directory at a local path or an fsspec URL. File names are relative to it, and may contain `/`."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._file_system, self._root = open_file_system(os.fspath(location))
        self.is_local = isinstance(self._file_system, LocalFileSystem)
        self.location: str = self._root if self.is_local else self._file_system.unstrip_protocol(self._root)
        """Absolute path or URL, which is independent of a process's working directory."""

    def get_path(self, name: str) -> str:
        """Return the absolute path or URL of `name`."""
        return f"{self.location}/{name}"

    def read_file(self, name: str) -> bytes | None:
        """Return the content of `name`, or None if it does not exist."""
        path = self.get_path(name)
        with translate_storage_errors("read", path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self._file_system.cat_file(f"{self._root}/{name}"))
        return None

    def write_file(self, name: str, content: bytes, *, durable: bool = True) -> None:
        """Create or replace `name` atomically. Unless `durable`, a power failure may truncate a local file."""
        with translate_storage_errors("write", self.get_path(name)):
            if self.is_local:
                with write_atomically(Path(self._root, name), durable=durable) as stream:
                    stream.write(content)
            else:  # An object store publishes an object only after the upload is complete.
                self._file_system.pipe_file(f"{self._root}/{name}", content)

    def create_file(self, name: str, content: bytes) -> bool:
        """Create `name` unless it exists, and return whether it was created. Of concurrent calls only one succeeds.

        A local reader may see the file before its content.
        """
        with translate_storage_errors("write", self.get_path(name)):
            if self.is_local:
                Path(self._root, name).parent.mkdir(parents=True, exist_ok=True)
            try:
                if self.is_local:
                    with Path(self._root, name).open("xb") as stream:
                        stream.write(content)
                else:
                    self._file_system.pipe_file(f"{self._root}/{name}", content, mode="create")
            except OSError as error:
                # Only Amazon's own response to a failed `If-None-Match` is translated to `FileExistsError`.
                if isinstance(error, FileExistsError) or (not self.is_local and self.read_file(name) is not None):
                    return False
                if error.errno != errno.ENOSYS:
                    raise
                self.write_file(name, content)  # The store has no conditional writes.
        return True

    def remove_temporary_files(self) -> None:
        """Remove the files that killed writers have left, at any depth. No other process may be writing."""
        if self.is_local:
            with translate_storage_errors("clean", self.location):
                for path in Path(self._root).rglob(".*.tmp"):
                    if re.fullmatch(r"\.(histotune-)?[0-9a-f]{32}\.tmp", path.name):
                        path.unlink(missing_ok=True)

    def list_names(self, subdirectory: str = "") -> list[str]:
        """Return the sorted names of the direct children of `subdirectory`, or none if it does not exist."""
        with translate_storage_errors("list", self.get_path(subdirectory)), contextlib.suppress(FileNotFoundError):
            paths = self._file_system.ls(f"{self._root}/{subdirectory}", detail=False)
            # S3 consoles represent an empty directory as an object whose key is the directory's name and a slash.
            return sorted(Path(path).name for path in paths if not path.endswith("/"))
        return []

    def list_files(self, subdirectory: str = "") -> list[str]:
        """Return the sorted names of the files below `subdirectory` at any depth, relative to this directory."""
        with translate_storage_errors("list", self.get_path(subdirectory)):
            paths = self._file_system.find(f"{self._root}/{subdirectory}")
        return sorted(path.removeprefix(f"{self._root}/") for path in paths if not path.endswith("/"))

    def copy_file(self, name: str, target_name: str) -> None:
        """Create or replace `target_name` with the content of `name`. A kill may leave a local copy incomplete.

        A local copy is a hard link where possible. Files are only ever replaced, so the two stay independent.
        """
        with translate_storage_errors("write", self.get_path(target_name)):
            if not self.is_local:
                self._file_system.cp_file(f"{self._root}/{name}", f"{self._root}/{target_name}")
                return
            source, target = Path(self._root, name), Path(self._root, target_name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            try:
                os.link(source, target, follow_symlinks=False)
            except OSError:
                shutil.copy2(source, target, follow_symlinks=False)

    def remove_directory(self, subdirectory: str) -> None:
        """Remove `subdirectory` with all its content, if it exists."""
        if not self.is_local:
            for name in self.list_files(subdirectory):
                self.remove_file(name)
            return
        with translate_storage_errors("remove", self.get_path(subdirectory)), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(Path(self._root, subdirectory))

    def remove_file(self, name: str) -> None:
        """Remove `name` if it exists."""
        with translate_storage_errors("remove", self.get_path(name)), contextlib.suppress(FileNotFoundError):
            self._file_system.rm_file(f"{self._root}/{name}")
