"""The source `demo`: synthetic tiles that resemble H&E. Scores on them say nothing about real tissue.

Each tile has a random stain, and nuclei cover a similar area in every class, so the classes differ more in shape than
in color. Their parameter ranges overlap, so no model is perfect.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from histotune.data.cache import build_once, get_shared_cache_path
from histotune.data.transforms.stain import VECTORS

NAME = "demo"
CREDIT = "Synthetic tiles drawn by histotune; not real tissue."
TILE_SIZE_PIXELS = 64
VERSION = 1
_CANVAS_PIXELS = 2 * TILE_SIZE_PIXELS
"""Tiles are rendered at twice their size and downsampled, for antialiasing."""

_HAEMATOXYLIN, _EOSIN, _ = VECTORS


class Pattern(NamedTuple):
    """The parameters of one synthetic class."""

    tile_count: int
    radius: float
    """The radius of a nucleus, in canvas pixels."""
    stretch: float
    """The aspect ratio of a nucleus."""
    rings: float = 0
    """The fraction of nuclei that line glands."""


PATTERNS = {
    "stroma": Pattern(240, radius=4.2, stretch=3.2),
    "tumour": Pattern(170, radius=6.4, stretch=1.35),
    "lymphocytes": Pattern(100, radius=3.4, stretch=1.1),
    "glands": Pattern(55, radius=4.2, stretch=1.6, rings=0.8),
    "dysplasia": Pattern(35, radius=6.0, stretch=2.4, rings=0.35),
}


def generate_dataset() -> Path:
    """Return the directory of the demo tiles, generating them on first use."""
    return build_once(get_shared_cache_path("demo", VERSION, PATTERNS), _write_tiles)


def _write_tiles(root: Path) -> None:
    random = np.random.RandomState(0)  # Unlike `default_rng`, its numbers are the same in every NumPy version.
    for name, pattern in PATTERNS.items():
        (root / name).mkdir(parents=True)
        for index in range(pattern.tile_count):
            _render_tile(pattern, random).save(root / name / f"{name}-{index:03}.png", compress_level=1)


def _render_tile(pattern: Pattern, random: np.random.RandomState) -> Image.Image:
    radius = pattern.radius * random.lognormal(0, 0.16)
    stretch = max(1.0, pattern.stretch * random.lognormal(0, 0.2))
    nucleus_count = round(random.uniform(0.12, 0.3) * _CANVAS_PIXELS**2 / (np.pi * radius**2))
    centers = random.uniform(0, _CANVAS_PIXELS, (nucleus_count, 2))
    angles = random.uniform(0, np.pi) + random.normal(0, random.uniform(0.15, 0.8), nucleus_count)

    glands = random.uniform(0.15, 0.85, (2, 2)) * _CANVAS_PIXELS
    sizes = random.uniform(20, 30, 2)
    is_on_gland = random.rand(nucleus_count) < pattern.rings
    gland_indices, ring_angles = random.randint(2, size=nucleus_count), random.uniform(0, 2 * np.pi, nucleus_count)
    ring = glands[gland_indices] + sizes[gland_indices, None] * np.column_stack(
        [np.cos(ring_angles), np.sin(ring_angles)]
    )
    centers[is_on_gland], angles[is_on_gland] = ring[is_on_gland], ring_angles[is_on_gland]

    nuclei, gaps = Image.new("L", (_CANVAS_PIXELS, _CANVAS_PIXELS)), Image.new("L", (_CANVAS_PIXELS, _CANVAS_PIXELS))
    canvas, steps = ImageDraw.Draw(nuclei), np.linspace(0, 2 * np.pi, 12, endpoint=False)
    outline = radius * (np.cos(steps) * stretch**0.5 + 1j * np.sin(steps) / stretch**0.5)
    for (x, y), angle in zip(centers, angles, strict=True):
        points = x + 1j * y + outline * np.exp(1j * angle) * random.uniform(0.8, 1.2)
        canvas.polygon(list(zip(points.real, points.imag, strict=True)), fill=random.randint(150, 256))
    for (x, y), size in zip(glands, sizes, strict=True):  # Every class has gaps; only in glands are they lined.
        ImageDraw.Draw(gaps).circle((x, y), size * random.uniform(0.3, 0.7), fill=230)

    haematoxylin = _downsample_mask(nuclei) * random.uniform(1.1, 2.0) + random.uniform(0.05, 0.2)
    eosin = (0.5 + _downsample_mask(Image.fromarray(random.randint(0, 256, (16, 16), np.uint8)))) * random.uniform(
        0.3, 0.7
    )
    density = (haematoxylin[..., None] * _HAEMATOXYLIN + eosin[..., None] * _EOSIN) * (1 - _downsample_mask(gaps))[
        ..., None
    ]
    intensity = 250 * np.exp(-density * random.uniform(0.9, 1.1, 3)) + random.normal(0, 4, density.shape)
    return Image.fromarray(intensity.clip(0, 255).astype(np.uint8))


def _downsample_mask(image: Image.Image) -> NDArray[np.float64]:
    return (
        np.asarray(image.resize((TILE_SIZE_PIXELS, TILE_SIZE_PIXELS), Image.Resampling.BICUBIC), dtype=np.float64) / 255
    )
