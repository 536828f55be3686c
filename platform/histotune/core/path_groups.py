"""Finds the parts of tile paths that may identify patients or slides, and applies `--group` patterns."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from histotune.core.errors import InputError
from histotune.core.formatting import format_count, format_truncated_list
from histotune.core.grouping import MIN_GROUP_COUNT, TECHNICAL_WORDS, is_function_of_label
from histotune.core.identifiers import clean_name, normalize_identifier, split_words
from histotune.core.split_names import find_split_in_name

type _Part = tuple[str, list[str]]
"""The pattern that captures a directory or a field of the file name, and its value in each path."""

_SEPARATORS = "_., ()[]=-"
_FIELD = re.compile(f"[^{re.escape(_SEPARATORS)}]+")
# The papers of these datasets split them by tile: Kather 2016, NCT-CRC-HE-100K and CRC-VAL-HE-7K.
_CATALOG_NAME = re.compile(r"_CRC-Prim-HE-\d\d.*_Row_\d+_Col_\d+|(?:^|/)[A-Z]{3,4}-(?:TCGA-)?[A-Z]{8}\.")
_FIRST_SHARD = re.compile(r"(?<!\d)0{5,}(?!\d)")
_TILE_WORDS = {
    *("x", "y", "row", "col", "column", "level", "px", "mag", "zoom", "size", "idx", "index", "class", "label"),
    *("time", "grade", "tile", "patch", "crop", "aug", "rot", "rotated", "flip", "copy"),
}
_TILE_ABBREVIATION = re.compile(r"[rctijzv]\d{1,3}")
_TIMESTAMP = re.compile(r"(?<!\d)20\d\d[_.-][01]\d[_.-][0-3]\d[ _T-]+(?:at )?[0-2]?\d[_.-][0-5]\d[_.-][0-5]\d(?!\d)")
_NUMBER_AFTER_MAGNIFICATION = re.compile(r"\d[xX][ _-]+(\d+)\.\w+$")
_YEAR_PREFIX = re.compile(r"[A-Za-z]{0,3}[12]\d")
_LONG_CODE = re.compile(r"[A-Z]+\d{4,}[A-Z]*")
_JOINED_FIELDS = re.compile(r"(?:^|/)([A-Za-z]+\d+)[A-Za-z]+\d+\.\w+$")
"""A name of two fields without a separator, such as `S12t3.png`."""
_MIN_WORD_COUNT = 5
"""Fewer distinct words without a digit are taken for categories, such as stains."""
_MIN_COORDINATE_STRIDE = 8
_MAX_COORDINATE = 300_000
_MIN_TILES_PER_VALUE = 1.2
_MAX_CANDIDATE_COUNT = 3


class GroupCandidate(NamedTuple):
    """A value of `--group`, and the distinct names that it finds."""

    pattern: str
    names: list[str]

    def describe_groups(self) -> str:
        """Return the group count and the first names."""
        return f"{format_count(len(self.names), 'group')} ({format_truncated_list(self.names, 3)})"


def compile_group_pattern(text: str | None) -> re.Pattern[str] | None:
    """Compile the regular expression of `--group`, if there is one."""
    try:
        return None if text is None else re.compile(text)
    except re.error as error:
        raise InputError(f"--group takes a regular expression, and '{text}' is not one: {error}.") from error


def apply_group_pattern(pattern: re.Pattern[str], paths: Iterable[str]) -> list[str]:
    """Return the first capture group, or else the match, in each of `paths`; an empty string where there is none."""
    matches = (pattern.search(clean_name(path)) for path in paths)
    return [next(filter(None, match.groups() or [match[0]]), "") if match else "" for match in matches]


def check_pattern_matches(pattern: re.Pattern[str], groups: Sequence[str], paths: Sequence[str], source: str) -> None:
    """Raise `InputError` unless `apply_group_pattern` gave each of `paths` a group."""
    if not all(groups):
        raise InputError(
            f"--group '{pattern.pattern}' finds no group in {format_count(groups.count(''), 'path')} of {source}, "
            f"such as {paths[groups.index('')]}. It must match in every tile's relative path."
        )


def are_coordinates(values: Collection[str]) -> bool:
    """Return whether the distinct `values` are integers on a grid, as pixel offsets and magnifications are."""
    if not all(value.isdecimal() and len(value) < 8 for value in values):
        return False
    numbers = sorted(map(int, values))
    stride = math.gcd(*(number - numbers[0] for number in numbers))
    if stride < _MIN_COORDINATE_STRIDE or numbers[-1] > _MAX_COORDINATE:
        return False
    # Patients may be numbered in tens, and a few arbitrary numbers often share a small stride by chance.
    is_small_stride = stride == 10 or (stride < 50 and len(numbers) < 5 and numbers[0] % stride > 1)
    return not is_small_stride or numbers[0] <= 10


def find_group_candidates(
    paths: Sequence[str], labels: Sequence[str], groups: Sequence[str], *, includes_directories: bool
) -> list[GroupCandidate]:
    """Return patterns for the parts of `paths` that may identify patients whom `groups` divides, the likeliest first.

    A part is a directory or a field of the file name. It is a candidate if several tiles share each of its values, and
    it is not the class, a coordinate or a tile's number. Where `groups` are known, it must also be constant in each,
    or be a code such as `GT2001837` that they mostly divide.
    """
    if sum(bool(_CATALOG_NAME.search(path)) for path in paths) > len(paths) / 2:
        return []
    parts = [*(_iterate_directory_parts(paths) if includes_directories else ()), *_find_name_parts(paths, labels)]
    candidates: dict[frozenset[str], GroupCandidate] = {}
    for pattern, values in parts:
        spellings = {normalize_identifier(value): value for value in sorted(set(values)) if value}
        names = sorted(spellings.values())
        has_digits = sum(any(map(str.isdecimal, name)) for name in names) > len(names) / 2
        if len(names) < (MIN_GROUP_COUNT if has_digits else _MIN_WORD_COUNT) or are_coordinates(names):
            continue
        keys = list(map(normalize_identifier, values))
        if any(groups):
            pair_count = len(set(zip(keys, groups, strict=True)))
            is_divided_code = pair_count >= 1.5 * len(names) and _are_codes(names)
            if not (is_divided_code or len(set(keys)) < len(set(groups)) == pair_count):
                continue
        is_tile_number = _is_counter(names) and _are_after_magnifications(values, paths)
        if not (is_tile_number or is_function_of_label(keys, labels) or _are_accession_years(values, paths)):
            candidates.setdefault(frozenset(spellings), GroupCandidate(pattern, names))
    # A counter after the patient also repeats, and would divide every patient.
    likely = [candidate for candidate in candidates.values() if not _is_counter(candidate.names)]
    first = list(candidates.values())[:1]
    return (likely or first)[:_MAX_CANDIDATE_COUNT]


def _are_codes(names: Collection[str]) -> bool:
    """Return whether `names` are capitals and a long number that is neither a counter nor a coordinate."""
    if not all(map(_LONG_CODE.fullmatch, names)):
        return False
    numbers = {re.sub(r"\D", "", name) for name in names}
    is_consecutive = max(map(int, numbers)) - min(map(int, numbers)) <= 2 * len(numbers)
    return not is_consecutive and not are_coordinates(numbers)


def _are_accession_years(values: Sequence[str], paths: Sequence[str]) -> bool:
    """Return whether each of `values` is the year of an accession number in its path, as `H21` is of `H21-1043`."""
    if not all(map(_YEAR_PREFIX.fullmatch, set(values))):
        return False
    matches = [re.search(rf"{value}-(\d{{4,}})", path) for value, path in zip(values, paths, strict=True)]
    numbers = {match[1] for match in matches if match}
    is_shared = len(paths) >= _MIN_TILES_PER_VALUE * len(numbers)
    return all(matches) and is_shared and not _is_counter(numbers) and not are_coordinates(numbers)


def _are_after_magnifications(values: Sequence[str], paths: Sequence[str]) -> bool:
    """Return whether each of `values` follows a magnification and ends its file's name, as in `OSCC_100x_7.jpg`."""
    return apply_group_pattern(_NUMBER_AFTER_MAGNIFICATION, paths) == list(values)


def _is_counter(names: Collection[str]) -> bool:
    if not all(name.isdecimal() and len(name) < 8 for name in names):
        return False
    return min(map(int, names)) <= 1 and max(map(int, names)) <= 2 * len(names)


def _iterate_directory_parts(paths: Sequence[str]) -> Iterator[_Part]:
    """Yield each directory level that holds several tiles per name, and no shards."""
    split_paths = [path.split("/") for path in paths]
    for height in reversed(range(1, min(map(len, split_paths), default=0))):
        values = [parts[-1 - height] for parts in split_paths]
        names = set(values)
        is_technical = all(
            find_split_in_name(name) or TECHNICAL_WORDS.intersection(split_words(name)) for name in names
        )
        has_shard_numbers = len(split_paths[0]) == height + 1 and any(map(_FIRST_SHARD.search, names))
        if not is_technical and not has_shard_numbers and len(values) >= _MIN_TILES_PER_VALUE * len(names):
            yield "([^/]+)" + "/[^/]+" * height + "$", values


def _find_name_parts(paths: Sequence[str], labels: Sequence[str]) -> list[_Part]:
    """Return each field of the file names whose values repeat."""
    directories, _, names = zip(*(clean_name(path).rpartition("/") for path in paths), strict=True)
    rows = [_split_fields(name) for name in names]
    lengths = sorted(map(len, rows))
    if lengths[len(rows) // 2] < 3:  # One field and the extension.
        values = apply_group_pattern(_JOINED_FIELDS, names)
        is_shared = all(values) and len(values) >= _MIN_TILES_PER_VALUE * len(set(zip(values, labels, strict=True)))
        return [(_JOINED_FIELDS.pattern, values)] if is_shared and not _is_tile_attribute("", values[0]) else []
    indices = list(range(lengths[len(rows) // 2]))
    if lengths[0] != lengths[-1]:  # A prefix of varying length, such as the class, shifts the later fields.
        indices += range(-lengths[0], -1)
    numbers = [_find_numbers(name, label) for name, label in zip(names, labels, strict=True)]
    aligned_parts: list[_Part] = []
    misaligned_parts: list[_Part] = []
    for index in indices:
        fields = [row[index] if index < len(row) else ("", "") for row in rows]
        distinct = set(fields)
        if len(distinct) < MIN_GROUP_COUNT or sum(_is_tile_attribute(*field) for field in distinct) > len(distinct) / 2:
            continue
        numbered = {field for field in distinct if any(map(str.isdecimal, field[1]))} or distinct
        # Equal numbers in two classes are a coincidence, unless the other numbers in the names differ.
        keys = [key for key in zip(fields, directories, labels, numbers, strict=True) if key[0] in numbered]
        repeats = max(len(keys) / len({key[:3] for key in keys}), len({key[::3] for key in keys}) / len(numbered))
        if repeats >= _MIN_TILES_PER_VALUE:
            forms = {(value.isdecimal(), value.isalpha()) for _, value in distinct}
            parts = aligned_parts if len(forms) == 1 or lengths[0] == lengths[-1] else misaligned_parts
            parts.append((_make_field_pattern(names, index), [value for _, value in fields]))
    is_aligned = any(not _is_counter(set(values)) for _, values in aligned_parts)
    return aligned_parts if is_aligned else aligned_parts + misaligned_parts


def _find_numbers(name: str, label: str) -> tuple[str, ...]:
    """Return the numbers in a file name, apart from those of a `label` that ends it, as in `00017_train_2+.png`."""
    stem = name.rpartition(".")[0]
    has_label = bool(label) and any(stem.endswith(separator + label) for separator in _SEPARATORS)
    return tuple(re.findall(r"\d+", stem.removesuffix(label) if has_label else stem))


def _split_fields(name: str) -> list[tuple[str, str]]:
    """Return (prefix, value) for each field of a file name. The prefix of a number is the word before it.

    `train_1` and `test_1` are thus two names, and `row_1` is a coordinate.
    """
    fields, word = [], ""
    # The hours or minutes of a timestamp identify nothing, so each of its fields becomes one constant.
    for value in _FIELD.findall(_TIMESTAMP.sub(lambda match: _FIELD.sub("time", match[0]), name)):
        is_number = value.isdecimal()
        fields.append((word if is_number else "", value))
        if not is_number:
            word = value if value.isalpha() else ""
    return fields


def _make_field_pattern(names: Collection[str], index: int) -> str:
    """Return a pattern that captures the field of a file name at `index`, which is negative to count from the end."""
    characters = set("".join(names))
    separators = "".join(f"\\{char}" if char in "[]" else char for char in _SEPARATORS if char in characters)
    field, separator = f"[^/{separators}]+", f"[{separators}]+"
    if index < 0:
        return f"({field})(?:{separator}{field}){{{-index - 1}}}$"
    start = f"[{separators}]*" if any(name[:1] in _SEPARATORS for name in names) else ""
    skipped = f"(?:{field}{separator}){{{index}}}" if index else ""
    return f"(?:^|/){start}{skipped}({field})[^/]*$"


def _is_tile_attribute(prefix: str, value: str) -> bool:
    """Return whether a field is like `x12`, `40X` or `row_3`. A long number after `tile` may still be a patient."""
    words = split_words(f"{prefix} {value}")
    if {"tile", "patch"}.intersection(words) and len(value.lstrip("0")) > 3 and value.isdecimal():
        return False
    is_named = all(word in _TILE_WORDS or word in TECHNICAL_WORDS for word in words)
    return (bool(words) and is_named) or bool(_TILE_ABBREVIATION.fullmatch(value))
