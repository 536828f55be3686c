"""Converts the image arrays of HDF5 and npz files, such as PatchCamelyon's and MedMNIST's, to PNG files."""

import contextlib
import gzip
import math
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from histotune.core.errors import InputError
from histotune.core.identifiers import split_words
from histotune.core.split_names import find_split_in_name
from histotune.data import limits
from histotune.data.cache import check_free_space
from histotune.data.progress import ProgressBar
from histotune.data.readers.formats.archives import check_extracted_size
from histotune.data.readers.formats.tables import format_cell, read_table
from histotune.data.readers.images import SUFFIXES, map_in_threads

type Record = dict[str, object]

_IMAGE_FILE_NAME = re.compile(r"(.*)_x\.(h5|hdf5)(?:\.gz)?")
_INDEX_WORDS = {"idx", "index", "indices", "indexes", "ind", "inds", "rows"}
_BATCH_SIZE = 256


def get_companion_names(name: str) -> list[str]:
    """Return the files that hold the labels and slides of `NAME_x.h5`, as PatchCamelyon names them."""
    match = _IMAGE_FILE_NAME.fullmatch(name)
    return [f"{match[1]}_{ending}" for ending in (f"y.{match[2]}", f"y.{match[2]}.gz", "meta.csv")] if match else []


def is_image_name(value: object) -> bool:
    """Return whether `value` is the name of an image file."""
    return isinstance(value, str) and value.lower().endswith(SUFFIXES)


def make_image_path(stem: str, original_name: str) -> str:
    """Return a path that keeps an image's `original_name`, which may identify a patient. Decoders ignore extensions."""
    name = re.sub(r"[^\w.-]+", "_", original_name, flags=re.ASCII)[-150:]
    path = f"{stem}_{name}".removesuffix("_")
    return path if is_image_name(path) else f"{path}.png"


def convert_arrays(file: Path, target: Path, prefix: str) -> Iterator[Record]:
    """Write the images of `file` to `target/prefix`, and yield a record with the path and the columns of each."""
    if "mask" in split_words(file.name):
        return
    with contextlib.ExitStack() as stack:
        arrays = stack.enter_context(_open_arrays(file, target))
        image_keys = [key for key, array in arrays.items() if _is_image_array(key, array.shape)]
        if len({find_split_in_name(key) for key in image_keys}) < len(image_keys):
            raise InputError(
                f"{file} has several image arrays for one split: {', '.join(image_keys)}. "
                "Save one image array per split, with an array of labels."
            )
        table_columns: dict[str, list[Any]] = {}
        for name in get_companion_names(file.name):
            companion = file.with_name(name)
            if companion.exists() and name.endswith(".csv"):
                table = read_table(companion, str(companion))
                table_columns = {name: table.get_column(index) for index, name in enumerate(table.header) if name}
            elif companion.exists():
                arrays = {**arrays, **stack.enter_context(_open_arrays(companion, target))}
        for key in image_keys:
            split = find_split_in_name(key)
            others = {name: array for name, array in arrays.items() if find_split_in_name(name) == split}
            columns = table_columns | _read_columns(file, others, key)
            if len(image_keys) == 1 and not split:
                columns |= _read_split_indicators(arrays, len(arrays[key]))
            tile_count = len(arrays[key])
            if uneven := [name for name, values in columns.items() if len(values) != tile_count]:
                raise InputError(
                    f"{file} has {tile_count:,} images in `{key}`, but {len(columns[uneven[0]]):,} values of "
                    f"`{uneven[0]}`. They must correspond one to one."
                )
            directory = f"{prefix}/{split}" if split else prefix
            names = next(
                (values for values in columns.values() if values and is_image_name(format_cell(values[0]))), []
            )
            for row, path in enumerate(_write_images(file, key, arrays[key], target, directory, names)):
                record: Record = {"path": path}
                record |= {
                    f"original_{name}" if name == "path" else name: values[row] for name, values in columns.items()
                }
                yield record | ({"split": split} if split else {})


@contextlib.contextmanager
def _open_arrays(file: Path, temporary_directory: Path) -> Iterator[Mapping[str, Any]]:
    if file.suffix.lower() == ".npz":
        with np.load(file, allow_pickle=False) as npz_file:
            check_extracted_size(file, 0, sum(info.file_size for info in npz_file.zip.infolist()))
            try:
                arrays = {_separate_split(name): array for name, array in npz_file.items()}
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise InputError(
                    f"{file} has an array of Python objects, which is unsafe to load. Save text with `astype(str)`."
                ) from error
            yield arrays
        return
    import h5py

    with contextlib.ExitStack() as stack:
        source: Any = file
        if file.suffix.lower() == ".gz":  # HDF5 needs random access.
            source = stack.enter_context(tempfile.TemporaryFile(dir=temporary_directory))
            shutil.copyfileobj(stack.enter_context(gzip.open(file)), source)
        items: dict[str, Any] = {}
        hdf5_file = stack.enter_context(h5py.File(source, "r"))
        hdf5_file.visititems(items.__setitem__)
        scalars = {name: np.array(value) for name, value in hdf5_file.attrs.items() if np.isscalar(value)}
        datasets = {name: item for name, item in items.items() if isinstance(item, h5py.Dataset) and item.shape}
        yield {_separate_split(name): array for name, array in (scalars | datasets).items()}


def _separate_split(key: str) -> str:
    """Return `X_train` for `Xtrain`."""
    return re.sub(r"^([xy])(?=train|test|val)", r"\1_", key, flags=re.IGNORECASE)


def _is_image_array(key: str, shape: tuple[int, ...]) -> bool:
    is_mask = not {"mask", "masks", "label", "labels"}.isdisjoint(split_words(key))
    return not is_mask and sum(length >= 4 for length in shape[1:]) >= 2


def _read_columns(file: Path, arrays: Mapping[str, Any], image_key: str) -> dict[str, list[Any]]:
    """Return the arrays that have one value per image, named without their split. One-hot labels become indices."""
    columns = {}
    for key, array in arrays.items():
        words = [word for word in split_words(key.rpartition("/")[2]) if not find_split_in_name(word)]
        name = "_".join([*words, *re.findall(r"\d+", key.rpartition("/")[2])])
        is_label = name in ("label", "labels", "target", "targets") or (name == "y" and "x" not in columns)
        if not array.shape:  # An attribute of a file that holds one slide, such as its patient or label.
            columns[name or key] = [array.item()] * len(arrays[image_key])
            continue
        if key == image_key or not (is_label or len(array) == len(arrays[image_key])):
            continue
        if math.prod(array.shape[1:]) == 1:
            columns["label" if is_label else name or key] = np.asarray(array).ravel().tolist()
        elif is_label:
            values = np.asarray(array)
            if values.ndim > 2 or not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
                raise InputError(f"`{key}` in {file} has the shape {values.shape}, but a tile must have one class.")
            columns["label"] = values.argmax(axis=1).tolist()
    return columns


def _read_split_indicators(arrays: Mapping[str, Any], tile_count: int) -> dict[str, list[Any]]:
    """Return a Boolean column for each array of one split's rows, such as `test_idx` or `is_test`."""
    columns = {}
    for key, array in arrays.items():
        if (split := find_split_in_name(key)) and len(array.shape) == 1 and array.dtype.kind in "biu":
            values = np.asarray(array)
            if len(values) == tile_count and np.isin(values, (0, 1)).all():
                columns[key] = values.astype(bool).tolist()
            elif not _INDEX_WORDS.isdisjoint(split_words(key)):
                columns[f"is_{split}"] = np.isin(np.arange(tile_count), values).tolist()
    return columns


def _write_images(
    file: Path, key: str, array: Any, target: Path, directory: str, names: Sequence[object]
) -> Iterator[str]:
    shape = array.shape
    is_channels_first = len(shape) == 4 and shape[1] in (1, 3) and shape[3] not in (1, 3)
    has_valid_shape = len(shape) == 3 or is_channels_first or (len(shape) == 4 and shape[3] in (1, 3))
    if not has_valid_shape or array.dtype != np.uint8 or math.prod(shape[1:]) > 3 * limits.MAX_TILE_PIXELS:
        raise InputError(
            f"`{key}` in {file} is {array.dtype} with the shape {shape}. "
            "Images must be uint8 (tiles, height, width), with an optional axis of 1 or 3 channels."
        )
    check_extracted_size(file, len(array), math.prod(shape))
    check_free_space(target, math.prod(shape), f"Extracting {file}")
    paths = [
        make_image_path(f"{directory}/{row:07}", format_cell(names[row]) if names else "") for row in range(len(array))
    ]
    (target / directory).mkdir(parents=True, exist_ok=True)

    def write_batch(start: int) -> list[str]:
        for row, pixels in enumerate(array[start : start + _BATCH_SIZE], start):
            image = Image.fromarray((np.moveaxis(pixels, 0, -1) if is_channels_first else pixels).squeeze())
            image.save(target / paths[row], "PNG", compress_level=1)
        return paths[start : start + _BATCH_SIZE]

    with ProgressBar(f"Extracting {file.name}", len(array)) as progress:
        for batches in map_in_threads(write_batch, range(0, len(array), _BATCH_SIZE), 8):
            for written_paths in batches:
                progress.update(len(written_paths))
                yield from written_paths
