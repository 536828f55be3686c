"""Input size limits. docs/data.md lists each of them."""

MAX_TILE_PIXELS = 25_000_000
MAX_FILE_COUNT = 2_000_000
"""Per source."""
MAX_CLASS_COUNT = 500
MAX_MANIFEST_BYTES = 500 * 10**6
MAX_ARCHIVE_BYTES = 200 * 10**9
"""Total extracted size of an archive."""
MAX_TILE_FILE_BYTES = 250 * 10**6
"""Per archived or remote tile: `MAX_TILE_PIXELS` in four 16-bit channels, plus a margin."""
MAX_COMPRESSION_RATIO = 100
"""Applies to archives that extract to over 1 GB. Tissue images compress by a factor of about 2."""
MAX_FIELD_OF_VIEW_RATIO = 10
"""Between the fields of view of new tiles and training tiles."""
MAX_TILE_SIZE_RATIO = 1.5
"""Between the sides of new tiles and training tiles, where microns per pixel are unknown."""
