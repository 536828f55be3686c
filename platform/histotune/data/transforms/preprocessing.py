"""Preprocesses one tile from the Python API exactly as the tiles of a source are preprocessed."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histotune.core.errors import InputError
from histotune.data.pixel_cache import check_tile_field_of_view, resize_tile
from histotune.data.readers.formats.pixel_formats import UnreadableImageError, convert_to_rgb
from histotune.data.readers.images import Pixels, decode_image
from histotune.data.tile_size import TileSize

type TileInput = str | os.PathLike[str] | Image.Image | NDArray[Any]


def preprocess_tile(
    tile: TileInput, size: int, field_microns: float | None, mpp: float | None, tile_size: TileSize | None = None
) -> Pixels:
    """Return uint8 (size, size, 3). If `mpp` is known, the tile is first cropped or mirrored to `field_microns`.

    Otherwise it must be near the training tiles' `tile_size`, or already have the input `size`.
    """
    if mpp is not None and not 0 < mpp < math.inf:
        raise InputError(f"mpp is microns per pixel, a positive number such as 0.5, not {mpp}.")
    image = _to_rgb_image(tile)
    if field_microns is None or mpp is None:
        if tile_size and image.size != (size, size) and len(tile_size.find_outliers(np.array([image.size]))):
            raise InputError(
                f"{tile_size.describe_mismatch('This tile', *image.size)} Cut it into tiles of that size"
                f"{', or pass mpp' if field_microns else ''}. If it covers as much tissue as a training tile, "
                "set the model's tile_size to None."
            )
        return resize_tile(image, size)
    tile_microns = float(np.float32(math.sqrt(image.width * image.height))) * mpp  # float32, as `Tiles.side_lengths`.
    check_tile_field_of_view("This tile", tile_microns, field_microns, "mpp")
    return resize_tile(image, size, field_microns / tile_microns, tile_size.aspect_ratio if tile_size else None)


def _to_rgb_image(tile: TileInput) -> Image.Image:
    try:
        if isinstance(tile, str | os.PathLike):
            return decode_image("", os.fspath(tile)).image
        if isinstance(tile, Image.Image):
            return convert_to_rgb(tile)
    except UnreadableImageError as error:
        raise InputError(f"Cannot read {tile}: {error}.") from error
    values = np.asarray(tile)
    if values.shape[2:] not in ((3,), (4,)) or not values.size or not _has_8_bit_values(values):
        raise InputError(
            "A tile is a file's path, a PIL image, or an array (height, width, 3) of integers from 0 to 255, "
            f"not a {type(tile).__name__} of {values.dtype} with the shape {values.shape}."
        )
    return convert_to_rgb(Image.fromarray(values.astype(np.uint8)))


def _has_8_bit_values(values: NDArray[Any]) -> bool:
    """Accept wider signed types, as JSON produces. Reject uint16, which may be a dark 16-bit image."""
    return values.dtype == np.uint8 or bool(values.dtype.kind == "i" and values.min() >= 0 and values.max() <= 255)
