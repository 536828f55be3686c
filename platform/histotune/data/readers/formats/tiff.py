"""Decodes a TIFF tile through tifffile, according to its tags."""

import logging
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histotune.data.readers.formats.pixel_formats import UnreadableImageError, check_pixel_count, scale_to_8_bits

if TYPE_CHECKING:
    import tifffile

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_MODES = {"MINISBLACK": "L", "MINISWHITE": "L", "PALETTE": "P", "RGB": "RGB", "YCBCR": "RGB", "SEPARATED": "CMYK"}
_ALPHA_SUFFIXES = {1: "a", 2: "A"}
"""By ExtraSamples value: associated (premultiplied) and unassociated alpha."""
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Damaged files are reported together, in one error.


def decode_tiff(stream: IO[bytes], name: str) -> Image.Image:
    """Return the largest image in a TIFF file, with 8 bits per sample. Smaller ones are a pyramid or thumbnails."""
    import tifffile

    with tifffile.TiffFile(stream) as tiff_file:
        page = _select_page(tiff_file, name)
        photometric = getattr(page.photometric, "name", str(page.photometric))
        # tifffile converts YCbCr only within JPEG, and never converts CIELAB.
        is_rgb = photometric != "YCBCR" or page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
        if photometric not in _MODES or not is_rgb:
            if (
                page.index
                or photometric not in ("CIELAB", "YCBCR")
                or page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
            ):
                raise UnreadableImageError(f"PhotometricInterpretation is {photometric}; save it as RGB")
            stream.seek(0)
            return Image.open(stream, formats=["TIFF"]).convert("RGB")
        if page.sampleformat != tifffile.SAMPLEFORMAT.UINT or page.bitspersample > 16:
            kind = {1: "unsigned", 2: "signed", 3: "floating-point"}.get(page.sampleformat, "complex")
            raise UnreadableImageError(
                f"SampleFormat is {kind} and BitsPerSample is {page.bitspersample} "
                f"({page.bitspersample}-bit); save it with unsigned 8- or 16-bit samples"
            )
        samples = page.asarray(maxworkers=1).reshape(page.shaped)[:, 0]  # (planes, height, width, interleaved)
        samples = np.moveaxis(samples, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        image = _make_image(page, photometric, samples)
        transposition = _ORIENTATIONS.get(page.tags.valueof("Orientation"))
    return image if transposition is None else image.transpose(transposition)


def _select_page(tiff_file: "tifffile.TiffFile", name: str) -> "tifffile.TiffPage":
    pages = [page.aspage() for page in tiff_file.pages]
    page = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    if len(pages) == 1 and page.subifds:  # A thumbnail may be the main page, with the image in a SubIFD.
        page = max((series.keyframe for series in tiff_file.series), key=lambda page: page.size)
    check_pixel_count(name, page.imagewidth, page.imagelength)
    page_count = sum(other.shape == page.shape and not other.is_mask for other in pages)
    imagej_count = (tiff_file.imagej_metadata or {}).get("images", 1)
    if max(page_count, page.imagedepth) > 1 or imagej_count > page.samplesperpixel:
        origin = "ImageDescription declares" if imagej_count > page_count else "it is"
        count = max(page_count, page.imagedepth, imagej_count)
        raise UnreadableImageError(f"{origin} a stack of {count} images; save it as one RGB image")
    return page


def _make_image(page: "tifffile.TiffPage", photometric: str, samples: NDArray[Any]) -> Image.Image:
    mode = _MODES[photometric]
    color_count, channel_count = len(mode), samples.shape[2]
    alpha = _ALPHA_SUFFIXES.get(page.extrasamples[0] if page.extrasamples else 2, "")
    if channel_count == color_count + 1 and mode in ("L", "RGB") and alpha:
        mode += alpha
    elif mode == "RGB" and channel_count == 4 and np.ptp(samples[..., 3]) == 0:  # Padding.
        samples = samples[..., :3]
    elif channel_count != color_count:
        raise UnreadableImageError(
            f"{channel_count} channels (SamplesPerPixel), but PhotometricInterpretation {photometric} describes "
            f"{color_count}; save it as RGB or as one channel"
        )
    size = (page.imagewidth, page.imagelength)
    if mode == "P":
        assert page.colormap is not None
        palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        return Image.fromarray(palette.T.astype(np.uint8)[samples[..., 0].astype(np.intp)])
    max_value = page.tags.valueof("MaxSampleValue")
    values = scale_to_8_bits(samples, page.bitspersample, None if max_value is None else int(np.max(max_value)))
    if photometric == "MINISWHITE":
        values[..., 0] = 255 - values[..., 0]
    image = Image.frombytes(mode, size, values.tobytes())
    return image.convert(mode.upper()) if mode.endswith("a") else image
