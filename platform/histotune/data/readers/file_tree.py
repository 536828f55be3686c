"""Lists the files below a directory, and looks up the names that a manifest gives for them."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from histotune.core.errors import InputError
from histotune.core.formatting import format_truncated_list
from histotune.core.identifiers import normalize_identifier
from histotune.core.paths import check_access
from histotune.data import limits
from histotune.data.readers.images import SUFFIXES

type Parts = tuple[str, ...]
"""A directory, as the names on its path from the root."""

_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_IGNORED_NAMES |= {"thumbs.db", "desktop.ini"}


def is_ignored_file(name: str) -> bool:
    """Return whether `name` is a hidden or system file or directory, or the lock file of an open workbook."""
    return name.startswith((".", "~$")) or name.lower() in _IGNORED_NAMES


@dataclass(frozen=True)
class FileTree:
    """The files below `root`, apart from hidden and system files."""

    root: Path
    images: dict[Parts, list[str]]
    """Maps every directory, including empty ones, to the names of its images."""
    other_files: list[str]
    """Relative paths, sorted."""

    def get_image_paths(self) -> list[str]:
        """Return the relative path of every image."""
        return ["/".join((*parts, name)) for parts, names in self.images.items() for name in names]

    def get_subdirectories(self) -> list[str]:
        """Return the names of the directories directly in `root`."""
        return [parts[0] for parts in self.images if len(parts) == 1]

    def get_subtree(self, name: str) -> "FileTree":
        """Return the tree of the subdirectory `name`."""
        return FileTree(
            self.root / name,
            {parts[1:]: names for parts, names in self.images.items() if parts[:1] == (name,)},
            [path.removeprefix(f"{name}/") for path in self.other_files if path.startswith(f"{name}/")],
        )


def scan_tree(root: Path, *, strict: bool = True) -> FileTree:
    """List `root`, following links. Unless `strict`, directories that cannot be listed and broken links are skipped."""
    images: dict[Parts, list[str]] = {}
    other_files: list[str] = []
    entry_count = 0
    pending: list[tuple[Parts, frozenset[Path]]] = [((), frozenset())]
    while pending:
        parts, ancestors = pending.pop()
        directory = root.joinpath(*parts)
        if (resolved := directory.resolve()) in ancestors:  # A symbolic link cycle.
            continue
        subdirectories, images[parts], others = _list_directory_entries(directory, strict)
        other_files.extend("/".join((*parts, name)) for name in others)
        entry_count += len(subdirectories) + len(images[parts]) + len(others)
        if entry_count > limits.MAX_FILE_COUNT:
            raise InputError(f"A source may hold {limits.MAX_FILE_COUNT:,} files, and {root} has more. Pass a part.")
        pending.extend(((*parts, name), ancestors | {resolved}) for name in subdirectories)
    return FileTree(root, dict(sorted(images.items())), sorted(other_files))


def _list_directory_entries(directory: Path, strict: bool) -> tuple[list[str], list[str], list[str]]:
    """Return the names of the subdirectories, images and other files."""
    subdirectories, images, others = [], [], []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_ignored_file(entry.name):
                    continue
                if strict:
                    entry.name.encode()
                if entry.is_dir():
                    subdirectories.append(entry.name)
                elif entry.name.lower().endswith(SUFFIXES):
                    images.append(entry.name)
                elif strict and entry.is_symlink() and not Path(entry.path).exists():  # It may be a class or a slide.
                    check_access(Path(entry.path))
                    raise InputError(f"The link {entry.path} is broken. Repair or remove it.")
                else:
                    others.append(entry.name)
    except UnicodeEncodeError as error:
        raise InputError(f"The name {error.object!a} in {directory} is not UTF-8. Rename it.") from error
    except OSError as error:
        if strict:
            raise InputError(f"Cannot read {error.filename or directory}: {error.strerror}.") from error
    return subdirectories, sorted(images), others


class FileIndex:
    """Finds images by the end of their path, with or without the extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_stem: dict[str, list[str]] = {}
        for path in paths:
            self._paths_by_stem.setdefault(self._get_key(posixpath.splitext(path)[0]), []).append(path)

    @staticmethod
    def _get_key(stem: str) -> str:
        return normalize_identifier(posixpath.basename(stem))

    def find_matches(self, name: str) -> list[str]:
        """Return the paths that end in `name`.

        A bare name without an extension also matches in another spelling, because spreadsheets turn `007` into `7`.
        """
        has_extension = name.lower().endswith(SUFFIXES)
        candidates = self._paths_by_stem.get(self._get_key(posixpath.splitext(name)[0] if has_extension else name), [])
        ending = unicodedata.normalize("NFC", f"/{name}")
        matches = [
            path
            for path in candidates
            if unicodedata.normalize("NFC", f"/{path if has_extension else posixpath.splitext(path)[0]}").endswith(
                ending
            )
        ]
        return matches or ([] if has_extension or "/" in name else candidates)


def normalize_listed_path(text: str) -> str:
    """Return a path from a manifest with forward slashes and without `.` parts."""
    return posixpath.normpath(text.replace("\\", "/"))


def resolve_listed_paths(root: Path, names: Sequence[str], source_name: str) -> list[str]:
    """Return the file of each of `names`: the path itself if it exists, or else its only match below `root`.

    A name without a match is returned unchanged, so that it is reported with the other unreadable files.
    """
    index: FileIndex | None = None
    paths = []
    for name in map(normalize_listed_path, names):
        # macOS and Linux encode accents differently.
        forms = (name,) if name.isascii() else (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        # pathlib would triple the time of this loop.
        matches = [form for form in forms if os.path.isfile(f"{root}/{form}" if form[0] != "/" else form)][:1]  # noqa: PTH113
        if not matches and not name.startswith(("/", "../")):
            index = index or FileIndex(scan_tree(root, strict=False).get_image_paths())
            matches = index.find_matches(name)
        if len(matches) > 1:
            raise InputError(
                f"{source_name} lists '{name}', which matches {len(matches):,} files: "
                f"{format_truncated_list(sorted(matches), 3)}. List each tile by its path relative to {root}."
            )
        paths.append(matches[0] if matches else name)
    return paths
