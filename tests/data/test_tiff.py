import numpy as np
import pytest
import tifffile
from PIL import Image

from histotune.data.readers.formats.pixel_formats import UnreadableImageError
from histotune.data.readers.images import decode_image

RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
GRAY, PLANES = RGB[..., 0], RGB.transpose(2, 0, 1)


def decode_file(file):
    return np.asarray(decode_image("", str(file)).image)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (RGB, {"compression": "jpeg2000", "compressionargs": {"reversible": True}}, RGB),
        (RGB, {"compression": "webp", "compressionargs": {"lossless": True}}, RGB),
        (RGB, {"bigtiff": True, "tile": (16, 16), "compression": "zstd"}, RGB),
        (PLANES * np.uint16(257), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (RGB * np.uint16(16), {"extratags": [(281, "H", 3, (4095,) * 3)]}, RGB),
        (GRAY * np.uint16(16), {"bitspersample": 12}, GRAY[..., None]),
        ((255 - GRAY) * np.uint16(257), {"photometric": "miniswhite"}, GRAY[..., None]),
        (np.dstack([RGB, GRAY * 0]), {"photometric": "rgb", "extrasamples": [0]}, RGB),
        (RGB[::-1], {"extratags": [(274, "H", 1, 4)]}, RGB),
    ],
)
def test_tags_give_the_right_pixels(tmp_path, samples, options, expected):
    tifffile.imwrite(tmp_path / "t.tif", samples, **options)
    assert (decode_file(tmp_path / "t.tif") == expected).all()


@pytest.mark.parametrize(
    ("samples", "options", "tag"),
    [
        (RGB * np.uint16(16), {}, "BitsPerSample is 16, but the values use only 12 bits"),
        (PLANES, {"photometric": "minisblack", "planarconfig": "separate"}, "3 channels .* MINISBLACK"),
        (np.dstack([RGB, RGB]), {"photometric": "rgb", "planarconfig": "contig"}, r"6 channels \(SamplesPerPixel\)"),
        (np.dstack([RGB, GRAY]), {"photometric": "rgb", "extrasamples": [0]}, "4 channels"),
        (PLANES, {"imagej": True, "truncate": True}, "ImageDescription declares a stack of 3"),
        (GRAY.astype(np.int8), {}, "SampleFormat is signed"),
    ],
)
def test_ambiguous_pixels_raise_with_the_tag(tmp_path, samples, options, tag):
    tifffile.imwrite(tmp_path / "t.tif", samples, **options)
    with pytest.raises(UnreadableImageError, match=tag):
        decode_file(tmp_path / "t.tif")


def test_thumbnail_on_the_first_page_is_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "t.tif") as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB)
    assert np.array_equal(decode_file(tmp_path / "t.tif"), RGB)


@pytest.mark.parametrize("mode", ["RGB", "L", "1", "P", "CMYK", "YCbCr", "LAB"])
def test_pixels_equal_pillows_so_that_fingerprints_are_stable(tmp_path, mode):
    for compression in ("tiff_lzw", *(["jpeg"] if mode in ("RGB", "L", "YCbCr") else [])):
        Image.fromarray(RGB).convert(mode).save(tmp_path / "t.tif", compression=compression)
        assert np.array_equal(decode_file(tmp_path / "t.tif"), Image.open(tmp_path / "t.tif").convert("RGB"))


def test_png_with_large_icc_profile_is_read(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "t.png", icc_profile=bytes(1_500_000))
    assert np.array_equal(decode_file(tmp_path / "t.png"), RGB)


def test_png_with_12_bit_values_raises(tmp_path):
    Image.fromarray(GRAY * np.uint16(16)).save(tmp_path / "t.png")
    with pytest.raises(UnreadableImageError, match="only 12 bits"):
        decode_file(tmp_path / "t.png")
