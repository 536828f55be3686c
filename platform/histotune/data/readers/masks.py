"""Detects segmentation masks among the tiles of a directory, where they would be counted as tiles."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from histotune.core.errors import InputError
from histotune.data.readers.file_tree import FileTree
from histotune.data.readers.formats.pixel_formats import UnreadableImageError
from histotune.data.readers.images import decode_image

_MASK_WORD = re.compile(
    r"[ _.-]?(?<![a-z])(?:masks?|seg|segmentations?|labels?|labell?ed|annotations?|anno|gt)(?![a-z])[ _-]?",
    re.IGNORECASE,
)
_MAX_MASK_COLORS = 32
_MAX_DECODED_FILES = 24


def check_no_masks(tree: FileTree, source: str) -> None:
    """Raise `InputError` if a file has a mask's name or a tile's stem, and its content confirms that it is a mask."""
    paths_by_stem = defaultdict(list)
    for path in tree.get_image_paths():
        paths_by_stem[posixpath.splitext(path)[0]].append(path)
    if mask := next(_iterate_masks(tree, paths_by_stem), None):
        raise InputError(
            f"{source} has segmentation masks among its tiles, such as {mask}. They would be counted as tiles. "
            "Move them out of the source, or list the tiles alone in a manifest."
        )


def _iterate_masks(tree: FileTree, paths_by_stem: dict[str, list[str]]) -> Iterator[str]:
    def has_few_colors(path: str, *, or_is_grey: bool = False) -> bool:
        try:
            image = decode_image(str(tree.root), path).image
        except UnreadableImageError:  # The scan reports it.
            return False
        is_grey = or_is_grey and len({band.tobytes() for band in image.split()}) == 1
        return is_grey or image.getcolors(_MAX_MASK_COLORS) is not None

    def sample_stems(stems: list[str]) -> list[str]:
        return stems[:: len(stems) // _MAX_DECODED_FILES + 1]

    for stem in sample_stems([stem for stem, paths in paths_by_stem.items() if len(paths) > 1]):
        paths = sorted(paths_by_stem[stem], key=has_few_colors)
        if has_few_colors(paths[-1]) and not has_few_colors(paths[0]):
            yield f"{paths[-1]}, which has the name of {paths[0]} and at most {_MAX_MASK_COLORS} colors"
    named_stems = [stem for stem in paths_by_stem if _MASK_WORD.search(stem)]
    if not named_stems:
        return
    tile_names = {posixpath.basename(stem) for stem in paths_by_stem.keys() - set(named_stems)}
    for stem in named_stems:
        directory, name = posixpath.split(stem)
        if name in tile_names and "masks" in directory.lower().split("/"):
            yield paths_by_stem[stem][0]
        tile_stem = posixpath.join(directory, _MASK_WORD.sub("", name))
        if tile_stem != stem and tile_stem in paths_by_stem:
            yield f"{paths_by_stem[stem][0]} beside {paths_by_stem[tile_stem][0]}"
    # A directory called `mask` may be a class, so its files must be greyscale or have few colors.
    twins = [stem for stem in named_stems if "mask" in stem.lower().split("/")[:-1]]
    sample = [paths_by_stem[stem][0] for stem in sample_stems(twins) if posixpath.basename(stem) in tile_names]
    if sample and all(has_few_colors(path, or_is_grey=True) for path in sample):
        yield sample[0]
    # Blank tiles also have few colors, and a directory such as `label_0` may be a class of them.
    sample = [paths_by_stem[stem][0] for stem in sample_stems(named_stems)]
    if len(named_stems) < len(paths_by_stem) and all(map(has_few_colors, sample)):
        yield f"{sample[0]}, which has at most {_MAX_MASK_COLORS} colors"
