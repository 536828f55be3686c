"""Unpacks a zip, tar, HDF5, npz or parquet source into a cached directory of image files, with a manifest."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from histotune.core.errors import InputError
from histotune.core.split_names import find_split_in_name
from histotune.data import limits
from histotune.data.cache import build_once, check_free_space, get_shared_cache_path
from histotune.data.readers.file_tree import is_ignored_file
from histotune.data.readers.formats.archives import (
    CONTAINER_SUFFIXES,
    TAR_SUFFIXES,
    extract_tar,
    extract_zip,
    translate_extraction_errors,
)
from histotune.data.readers.formats.arrays import (
    Record,
    convert_arrays,
    get_companion_names,
    is_image_name,
    make_image_path,
)
from histotune.data.readers.formats.tables import encode_records, iterate_parquet_records
from histotune.data.readers.images import SUFFIXES

MANIFEST_NAME = ".manifest.csv"
VERSION = 3


def unpack_source(path: Path, get_cache_path: Callable[..., Path] = get_shared_cache_path) -> Path:
    """Return the directory or manifest with the tiles of `path`, which is `path` itself if nothing is packed.

    The result depends on no option, so that every node derives the same paths from a remote source.
    """

    def build_cached(files: Sequence[Path], build: Callable[[Path], None]) -> Path:
        stats = [(str(file.resolve()), file.stat()) for file in files if file.exists()]
        key = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
        return build_once(get_cache_path("extracted", VERSION, key), build)

    if path.suffix.lower() == ".zip" and path.is_file():
        archive = path
        path = build_cached([archive], lambda target: extract_zip(archive, target))
    files = _find_containers(path)
    if not files:
        return path
    companions = [file.with_name(name) for file in files for name in get_companion_names(file.name)]
    directory = build_cached([*files, *companions], lambda target: _convert_containers(path, files, target))
    return directory / MANIFEST_NAME if (directory / MANIFEST_NAME).exists() else directory


def _find_containers(path: Path) -> list[Path]:
    """Return `path` if it is a container, or the containers below it if it is a directory without images."""
    if not path.is_dir():
        return [path] if is_container(path) else []
    files = []
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = [name for name in subdirectories if not is_ignored_file(name)]
        names = [name for name in names if not is_ignored_file(name)]
        has_links = any(Path(directory, name).is_symlink() for name in subdirectories)
        if has_links or any(name.lower().endswith(SUFFIXES) for name in names):
            return []
        # A download that was decompressed beside itself must not count twice.
        files += [Path(directory, name) for name in names if not (name.endswith(".gz") and name[:-3] in names)]
    return [container for file in sorted(files) for container in _find_containers(file)]


def is_container(file: Path) -> bool:
    """Return whether `file` holds images. A parquet file without a binary column is a manifest instead."""
    if file.suffix.lower() != ".parquet":
        return file.name.lower().endswith(CONTAINER_SUFFIXES)
    from pyarrow import parquet

    with translate_extraction_errors(file):
        return any("binary" in str(field.type) for field in parquet.read_schema(file))


def _convert_containers(source: Path, files: Sequence[Path], target: Path) -> None:
    target.mkdir()
    records: list[Record] = []
    file_splits: list[str] = []
    for file in files:
        relative_path = PurePosixPath(file.name if file == source else file.relative_to(source))
        suffix = next(suffix for suffix in CONTAINER_SUFFIXES if file.name.lower().endswith(suffix))
        prefix = str(relative_path)[: -len(suffix)]
        with translate_extraction_errors(file):
            if suffix in TAR_SUFFIXES:
                new_records = list(_convert_tar(file, target, "" if file == source else prefix))
            elif suffix == ".parquet":
                new_records = list(_convert_parquet(file, target, prefix))
            else:
                new_records = list(convert_arrays(file, target, prefix))
        # Hive partitioning stores a column as directories such as `label=tumor`.
        partitions = dict(unquote(part).split("=", 1) for part in relative_path.parts[:-1] if "=" in part)
        records += [partitions | record for record in new_records]
        split = next(filter(None, map(find_split_in_name, reversed(relative_path.parts))), "")
        file_splits += [split] * len(new_records)
        if len(records) > limits.MAX_FILE_COUNT:
            raise InputError(f"A source may hold {limits.MAX_FILE_COUNT:,} tiles, and {source} has more. Split it.")
    if not records:
        raise InputError(f"{source} holds no tiles: it has no image files, image arrays or embedded images.")
    is_plain_archive = all(file.name.lower().endswith(TAR_SUFFIXES) for file in files)
    if not is_plain_archive or any(len(record) > 1 for record in records):
        if len(set(file_splits)) > 1:
            records = [
                record | {"split": record.get("split", split)}
                for record, split in zip(records, file_splits, strict=True)
            ]
        (target / MANIFEST_NAME).write_bytes(encode_records(records))


def _convert_tar(file: Path, target: Path, prefix: str) -> Iterator[Record]:
    """Extract a tar archive, and yield each image with the fields of its WebDataset sidecar files."""
    contents = extract_tar(file, target / prefix)
    images_by_key: dict[PurePosixPath, PurePosixPath] = {}
    for path in (path for path, content in contents.items() if content is None):
        record: Record = {"path": str(prefix / path)}
        # The WebDataset key ends at the first dot, but slide names often contain dots.
        for key in dict.fromkeys((path.with_suffix(""), path.with_name(path.name.partition(".")[0]))):
            sidecars = {name: contents.get(key.with_name(f"{key.name}.{name}")) for name in ("json", "cls", "txt")}
            for name, content in sidecars.items():
                if content is not None:
                    value = json.loads(content) if name == "json" else content.decode().strip()
                    record |= {**value, "path": record["path"]} if isinstance(value, dict) else {name: value}
            if len(record) > 1:
                if images_by_key.setdefault(key, path) != path:
                    raise InputError(
                        f"{file} has two images for one sample, {images_by_key[key]} and {path}. One may be a mask. "
                        "Keep one image per sample."
                    )
                record.setdefault("directory", path.parent.name or None)
                break
        yield record


def _convert_parquet(file: Path, target: Path, prefix: str) -> Iterator[Record]:
    """Write each embedded image to a file, and yield the rows with paths instead of the images."""
    check_free_space(target, file.stat().st_size, f"Extracting {file}")
    (target / prefix).mkdir(parents=True, exist_ok=True)
    for row, record in enumerate(iterate_parquet_records(file)):
        result: Record = {}
        for index, (column, value) in enumerate(record.items()):
            image = value if isinstance(value, dict) else {"bytes": value}
            if isinstance(image.get("bytes"), bytes):
                names = (name for name in (image.get("path"), *record.values()) if is_image_name(name))
                value = make_image_path(f"{prefix}/{row:07}_{index}", str(next(names, image.get("path") or "")))
                (target / value).write_bytes(image["bytes"])
                if "mask" not in column.lower():
                    result.setdefault("path", value)
            # The original file names would be taken for the paths.
            result["original_path" if column.lower() == "path" else column] = value
        yield result
