import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from histotune.core.errors import InputError
from histotune.data.options import Reading
from histotune.data.pixel_cache import load_pixels
from histotune.data.readers import sources
from histotune.data.readers.images import UnreadableImageError, decode_image, get_canonical_orientations, hash_pixels
from histotune.data.readers.scan import QUANTILES, compute_color_statistics

RGB = np.stack(np.broadcast_arrays(np.arange(32) * 4 + 60, np.arange(32)[:, None] * 3 + 40, 200), -1).astype(np.uint8)
SMALL = arrays(np.uint8, st.tuples(st.integers(1, 4), st.integers(1, 4), st.just(3)), elements=st.integers(0, 2))


def read_pixels(file):
    return load_pixels(sources.read_sources([(str(file.parent), "new")], Reading())[0].tiles, 32)[0].astype(int)


def encode_png(width, height, depth, color_type, rows):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0))]
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    parts = (
        struct.pack(">I", len(payload)) + kind + payload + struct.pack(">I", zlib.crc32(kind + payload))
        for kind, payload in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def encode_tiff(blocks, bits, tags):
    """A 32 × 32 RGB file in a form that Pillow cannot write."""
    starts = [8 + len(blocks[0]) * index for index in range(len(blocks))]
    offset_tags = (324, 325) if 322 in tags else (273, 279)
    tags = {256: [32], 257: [32], 258: [bits] * 3, 259: [1], 262: [2], 277: [3], **tags}
    tags |= {offset_tags[0]: starts, offset_tags[1]: list(map(len, blocks))}
    body, entries = b"".join(blocks), b""
    for tag, values in sorted(tags.items()):
        entries += struct.pack("<HHII", tag, 4, len(values), values[0] if len(values) == 1 else 8 + len(body))
        body += struct.pack(f"<{len(values)}I", *values)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("t.tif", {}, 0),
        ("t.TIF", {"compression": "tiff_lzw"}, 0),
        ("t.tiff", {"compression": "jpeg", "quality": 95}, 4),
        ("t.png", {}, 0),
        ("t.JPG", {"quality": 95}, 6),
        ("t.jpeg", {"quality": 95, "progressive": True}, 6),
        ("t.bmp", {}, 0),
        ("t.webp", {"lossless": True}, 0),
        ("t.tif", {"format": "PNG"}, 0),
    ],
)
def test_supported_formats_are_decoded(tmp_path, name, options, error):
    Image.fromarray(RGB).save(tmp_path / name, **options)
    assert np.abs(read_pixels(tmp_path / name) - RGB).max() <= error


def test_tiled_tiff(tmp_path):
    blocks = [RGB[y : y + 16, x : x + 16].tobytes() for y in (0, 16) for x in (0, 16)]
    (tmp_path / "t.tif").write_bytes(encode_tiff(blocks, 8, {322: [16], 323: [16]}))
    assert (read_pixels(tmp_path / "t.tif") == RGB).all()


@pytest.mark.parametrize(
    ("mode", "value", "options", "expected"),
    [
        ("L", 90, {}, (90, 90, 90)),
        ("1", 1, {}, (255, 255, 255)),
        ("P", (200, 30, 90), {}, (200, 30, 90)),
        ("P", (200, 30, 90), {"transparency": 0}, (255, 255, 255)),
        ("CMYK", (255, 0, 55, 0), {"format": "TIFF"}, (0, 255, 200)),
        ("RGBA", (10, 20, 30, 255), {}, (10, 20, 30)),
        ("RGBA", (10, 20, 30, 0), {}, (255, 255, 255)),
        ("RGBA", (0, 0, 0, 51), {}, (204, 204, 204)),
        ("LA", (0, 0), {}, (255, 255, 255)),
        ("I;16", 90 * 257, {}, (90, 90, 90)),
        ("I;16", 90 * 257, {"format": "TIFF"}, (90, 90, 90)),
        ("I;16B", 0x5A01, {"format": "TIFF"}, (90, 90, 90)),
    ],
)
def test_modes_become_rgb(tmp_path, mode, value, options, expected):
    Image.new(mode, (32, 32), value).save(tmp_path / "t.png", **options)
    assert (read_pixels(tmp_path / "t.png") == expected).all()


@pytest.mark.parametrize("kind", ["png", "tif"])
def test_16_bit_color_is_scaled(tmp_path, kind):
    deep = RGB.astype(np.uint16) * 256 + 7
    forms = {
        "png": encode_png(32, 32, 16, 2, [row.tobytes() for row in deep.astype(">u2")]),
        "tif": encode_tiff([deep.astype("<u2").tobytes()], 16, {}),
    }
    (tmp_path / f"t.{kind}").write_bytes(forms[kind])
    assert (read_pixels(tmp_path / f"t.{kind}") == RGB).all()


def test_ambiguous_tiffs_are_unreadable(tmp_path):
    grey = Image.fromarray(RGB[..., 0])
    grey.save(tmp_path / "stack.tif", save_all=True, append_images=[grey, grey])
    grey.convert("F").save(tmp_path / "floating.tif")
    grey.convert("I").save(tmp_path / "32-bit.tif")
    for cause in ("stack", "floating", "32-bit"):
        with pytest.raises(UnreadableImageError, match=cause):
            decode_image(str(tmp_path), f"{cause}.tif")
    Image.fromarray(RGB).save(tmp_path / "pyramid.tif", save_all=True, append_images=[grey.reduce(2)])
    assert (np.asarray(decode_image(str(tmp_path), "pyramid.tif").image) == RGB).all()


def test_one_message_lists_every_unreadable_file(make_source, load_dataset, write_tile):
    root = make_source()
    clean = load_dataset(root).to_record().fingerprint
    bad = {"a/empty.png": "empty", "b/text.jpg": "not a TIFF"}
    (root / "a/empty.png").touch()
    (root / "b/text.jpg").write_text("<html>")
    for suffix in ("png", "jpg", "tif", "bmp", "webp"):
        file = root / f"a/cut.{suffix}"
        write_tile(file, (64, 64))
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        bad[f"a/cut.{suffix}"] = "truncated"
    with pytest.raises(InputError, match=r"7 unreadable files.*--skip-unreadable") as raised:
        load_dataset(root)
    listed = dict(line.strip().split(": ") for line in str(raised.value).splitlines()[1:])
    assert listed.keys() == bad.keys()
    assert all(cause in listed[path] for path, cause in bad.items())
    dataset = load_dataset(root, skip_unreadable=True)
    assert (dataset.to_record().fingerprint, dataset.scanned_source.skipped) == (clean, listed)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("name", "side"), [("x.png", 5001), ("x.png", 10_000), ("x.png", 90_000), ("x.svs", 8)])
def test_whole_slide_is_rejected_from_its_header(make_source, load_dataset, name, side):
    root = make_source()
    (root / "a" / name).write_bytes(encode_png(side, side, 8, 2, []))
    with pytest.raises(InputError, match=rf"{name}.*Cut it into tiles"):
        load_dataset(root, skip_unreadable=True)


@given(SMALL, SMALL, st.integers(0, 7))
def test_canonical_digest_is_equal_only_for_flips_and_rotations(first, second, orientation):
    def compute_canonical_digest(values):
        return min(map(hash_pixels, get_canonical_orientations(Image.fromarray(np.ascontiguousarray(values)))))

    forms = [np.rot90(side, turns) for side in (first, first[::-1]) for turns in range(4)]
    assert compute_canonical_digest(forms[orientation]) == compute_canonical_digest(first)
    assert (compute_canonical_digest(second) == compute_canonical_digest(first)) == any(
        np.array_equal(second, form) for form in forms
    )


@given(arrays(np.uint8, (7, 9, 3)))
def test_color_statistics_agree_with_numpy(values):
    flat = values.reshape(-1, 3)
    expected = np.vstack([flat.mean(0), flat.std(0), np.quantile(flat, QUANTILES, axis=0, method="inverted_cdf")])
    np.testing.assert_allclose(
        compute_color_statistics(Image.fromarray(values).histogram()), expected.T.ravel(), atol=1e-4
    )
