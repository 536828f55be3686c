"""Reads the classes, groups and splits of a directory tree from a standard layout or from `--layout`."""

import re
import shlex
from collections.abc import Collection
from dataclasses import replace

from histotune.core.errors import InputError
from histotune.core.formatting import format_count, format_truncated_list
from histotune.core.grouping import GroupField, link_groups
from histotune.core.identifiers import clean_name, find_missing_values, split_words
from histotune.core.metrics import is_diagnostic_word
from histotune.core.path_groups import apply_group_pattern, find_group_candidates
from histotune.core.split_names import SPLIT_ALIASES, find_split_in_name
from histotune.data.classes import match_classes
from histotune.data.readers.file_tree import FileTree, Parts
from histotune.data.readers.layout_inference import LayoutAnalysis, Level
from histotune.data.readers.listing import Layout, Listing, SourceOptions

_MAX_WRAPPER_COUNT = 4
_TISSUE_WORDS = {"stroma", "necrosis", "mucosa", "adipose", "muscle", "debris", "adenoma", "melanoma", "invasive"}
_DATASET_WORDS = {"data", "dataset", "set", "tiles", "images", "patches", "types", "subtypes", "classes", "grades"}


class MissingClassesError(InputError):
    """No directory level of a source can be its classes. A manifest beside the tiles may give them."""


def list_directory(tree: FileTree, options: SourceOptions) -> Listing:
    """List the tiles of `tree`.

    Raises:
        InputError: `options.layout` does not fit, or without it, the standard layout is in doubt.
    """
    if options.layout is not None:
        subtree = _skip_wrappers_above(tree, len(options.layout))
        if (misfit := _find_misfit(subtree, options.layout)) is None:
            return _apply_layout(subtree, options.layout, options)
        if not options.is_layout_optional:
            raise InputError(
                f"--layout {'/'.join(options.layout)} has {format_count(len(options.layout), 'level')}, but in "
                f"{options.source} the tiles of '{'/'.join(misfit) or '.'}' are at depth {len(misfit)}. "
                "Give one role per directory level, with * for a level to ignore."
            )
    subtree = _skip_wrappers(tree, options)
    analysis = LayoutAnalysis(_get_tile_directories(subtree))
    standard_layout = analysis.get_standard_layout()
    listing = _apply_layout(subtree, standard_layout, options)
    if options.needs_labels and not all(listing.labels):
        unlabelled = [path for path, label in zip(listing.paths, listing.labels, strict=True) if not label]
        raise MissingClassesError(
            f"{options.source} has {format_count(len(unlabelled), 'tile')} outside any class directory: "
            f"{format_truncated_list(unlabelled, 3)}. "
            "Move each into a directory named after its class, or pass a manifest with path and label columns."
        )
    if analysis.levels:
        layout = _select_layout(analysis, subtree, options, has_wrapper=subtree.root != tree.root)
        if layout != standard_layout:
            return _apply_layout(subtree, layout, options)
    return replace(listing, is_standard_layout=True)


def _get_tile_directories(tree: FileTree) -> list[Parts]:
    return [parts for parts, names in tree.images.items() if names]


def _skip_wrappers(tree: FileTree, options: SourceOptions) -> FileTree:
    """Descend through directories that hold one subdirectory and no tile, unless that is a class or a split."""
    for _ in range(_MAX_WRAPPER_COUNT):
        names = tree.get_subdirectories()
        if tree.images[()] or len(names) != 1 or match_classes(names, options.known_classes):
            break
        subtree = tree.get_subtree(names[0])
        inner_names = subtree.get_subdirectories()
        is_split = names[0].lower() in SPLIT_ALIASES and not any(name.lower() in SPLIT_ALIASES for name in inner_names)
        if is_split or (options.needs_labels and subtree.images[()] and not inner_names):
            break
        tree = subtree
    return tree


def _skip_wrappers_above(tree: FileTree, depth: int) -> FileTree:
    """Descend through single subdirectories until the highest tiles are at `depth`."""
    while min(map(len, _get_tile_directories(tree))) > depth and len(names := tree.get_subdirectories()) == 1:
        tree = tree.get_subtree(names[0])
    return tree


def _find_misfit(tree: FileTree, layout: Layout) -> Parts | None:
    """Return a directory of tiles that lacks a declared level, or has a further level that might be the patient."""
    min_depth = max((index + 1 for index, role in enumerate(layout) if role != "*"), default=0)
    allows_deeper = layout[-1] == "*" or "patient" in layout or "slide" in layout
    for parts in _get_tile_directories(tree):
        if len(parts) < min_depth or (len(parts) > len(layout) and not allows_deeper):
            return parts
    return None


def _apply_layout(tree: FileTree, layout: Layout, options: SourceOptions) -> Listing:
    directories = _get_tile_directories(tree)

    def read_level(role: str) -> list[str]:
        index = layout.index(role) if role in layout else None
        return [clean_name(parts[index]) if index is not None and index < len(parts) else "" for parts in directories]

    def repeat_per_tile(values: list[str]) -> list[str]:
        return [value for value, parts in zip(values, directories, strict=True) for _ in tree.images[parts]]

    def describe_level(role: str) -> str:
        return f"directory level {layout.index(role) + 1}"

    split_names = read_level("split")
    splits = list(map(find_split_in_name, split_names))
    if "split" in layout and not all(splits):
        strays = sorted({name or "." for name, split in zip(split_names, splits, strict=True) if not split})
        raise InputError(
            f"{options.source} should have split directories at level {layout.index('split') + 1}, but has tiles "
            f"outside them, in {format_truncated_list(strays)}. Move those into train, val or test, or elsewhere."
        )
    group_fields = []
    for role in ("patient", "slide"):
        if role in layout:
            names = read_level(role)
            missing = find_missing_values(names, are_identifiers=True)
            values = repeat_per_tile(["" if name in missing else name for name in names])
            group_fields.append(GroupField(role, describe_level(role), values))
    return Listing(
        root=str(tree.root),
        paths=tree.get_image_paths(),
        labels=repeat_per_tile(read_level("class")),
        splits=repeat_per_tile(splits),
        group_fields=group_fields,
        roles={"layout": "/".join(layout) or "no directories"}
        | {role: describe_level(role) for role in ("class", "split") if role in layout},
        empty_classes=_find_empty_classes(tree, layout),
        ignored=tuple(tree.other_files),
    ).sort_by_path()


def _find_empty_classes(tree: FileTree, layout: Layout) -> dict[str, str]:
    if layout[:1] != ("class",) and layout[:2] != ("split", "class"):  # A patient need not have every class.
        return {}
    depth = layout.index("class") + 1
    nonempty = {parts[:depth] for parts in _get_tile_directories(tree)}
    empty = (parts for parts in tree.images if len(parts) == depth and parts not in nonempty)
    return {"/".join(parts): clean_name(parts[-1]) for parts in empty}


def _select_layout(analysis: LayoutAnalysis, tree: FileTree, options: SourceOptions, *, has_wrapper: bool) -> Layout:
    """Return the standard layout, or the one that the known classes prove. Raise an error in any other case."""
    first = analysis.levels[0]
    class_level = _find_level_of_classes(analysis, options.known_classes)
    doubtful_level = analysis.find_doubtful_group_level() if options.needs_groups else None
    if options.role == "new":
        # Two levels are read tile by tile, since classes and slides may be mixed: see `sources`.
        is_deep = len(analysis.levels) > 2 or (len(analysis.levels) == 2 and first.kind == "technical")
        is_known = class_level is None or _get_known_fraction(class_level, options.known_classes) == 1
        if not is_known or not (doubtful_level if class_level is first else is_deep):
            return analysis.get_standard_layout()
        return next(analysis.iterate_layouts(class_level))
    if class_level is not None:
        if class_level is first and doubtful_level is None:
            return analysis.get_standard_layout()
        return next(analysis.iterate_layouts(class_level))
    doubtful_level = (
        analysis.find_doubtful_class_level(has_wrapper=has_wrapper, has_group_pattern=options.has_group_pattern)
        or doubtful_level
    )
    if doubtful_level is None:
        if has_wrapper and first.is_worded and _may_be_only_class(tree.root.name, first.names):
            standard_layout = analysis.get_standard_layout()
            raise MissingClassesError(
                f"{options.source} has the single directory {tree.root.name}, which may be a class whose patients are "
                f"{format_truncated_list(first.names, 3)}. If so, add the other classes beside it. If those names are "
                f"the classes, pass {options.format_option('--layout', '/'.join(standard_layout))}."
            )
        return analysis.get_standard_layout()

    names = format_truncated_list(doubtful_level.names, 3)
    candidates = analysis.list_candidates()
    if not candidates or len(analysis.levels) == 1:
        only_class = f" If {tree.root.name} is a class, add the other classes beside it." if has_wrapper else ""
        raise MissingClassesError(
            f"No directory level of {options.source} appears to hold two or more classes: level "
            f"{doubtful_level.index + 1} has {names}.{only_class} Pass the directory that contains the class "
            "directories, or a manifest with path and label columns. If a level does hold the classes, give the role "
            "of each level with the option --layout."
        )
    lines = "".join(f"\n  {_describe_reading(tree, layout, options)}" for layout in candidates)
    raise InputError(
        f"{options.source} does not have the standard layout CLASS/SLIDE/tile for certain: directory level "
        f"{doubtful_level.index + 1} has {names}. Declare the role of each level:{lines}"
    )


def _describe_reading(tree: FileTree, layout: Layout, options: SourceOptions) -> str:
    """Return the options that declare `layout` and what they read, with `--group` if the file names require it."""
    listing = _apply_layout(tree, layout, options)
    flags = options.format_option("--layout", "/".join(layout))
    groups = link_groups(listing.group_fields, listing.paths, listing.labels).groups
    if options.needs_groups and not options.scope and not any(groups):
        for candidate in find_group_candidates(listing.paths, listing.labels, groups, includes_directories=False)[:1]:
            values = apply_group_pattern(re.compile(candidate.pattern), listing.paths)
            listing = replace(listing, group_fields=[GroupField("group", "--group", values)])
            flags += f" --group {shlex.quote(candidate.pattern)}"
    return f"{flags}  reads {listing.describe_contents()}"


def _may_be_only_class(wrapper: str, names: Collection[str]) -> bool:
    """Return whether `wrapper` is named like a class, such as `tumor`, and none of the `names` below it is."""

    def is_class_name(name: str) -> bool:
        return is_diagnostic_word(name) or bool(_TISSUE_WORDS.intersection(split_words(name)))

    is_dataset = len(split_words(wrapper)) > 2 or _DATASET_WORDS.intersection(split_words(wrapper))
    return is_class_name(wrapper) and not is_dataset and not any(map(is_class_name, names))


def _get_known_fraction(level: Level, known_classes: Collection[str]) -> float:
    return len(match_classes(level.names, known_classes)) / len(level.names)


def _find_level_of_classes(analysis: LayoutAnalysis, known_classes: Collection[str]) -> Level | None:
    """Return the level with the largest fraction of known classes. Below the first level it must be a majority."""
    level = max(analysis.levels, key=lambda level: _get_known_fraction(level, known_classes))
    return level if _get_known_fraction(level, known_classes) > (0 if level is analysis.levels[0] else 0.5) else None
