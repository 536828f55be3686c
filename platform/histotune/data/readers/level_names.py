"""Classifies a directory level by the form of its names.

The result never selects an unusual layout. It decides whether the standard layout is in doubt, and which alternatives
an error offers.
"""

import re
from collections.abc import Callable, Collection
from typing import Literal

from histotune.core.identifiers import find_patient_barcode, split_words
from histotune.core.split_names import find_split_in_name

type LevelKind = Literal["identifier", "code", "serial", "label", "technical"]
"""`identifier`: `patient_3`, `S12`, a barcode. `code`: `70001`, `B17-204`. `serial`: `0`, `T2`, which may be classes
or slides. `label`: `tumor`, `Gleason 4`, `01_TUMOR`. `technical`: `images`, `batch2`, `40X`."""

_PATIENT_WORDS = "patient|case|subject|donor|participant|pt|pat"
_NUMBER_OR_LETTER = r"(?:[ _-]?(?:id|no))?(?:[ _#-]*\d+|[ _-][a-z]$|(?-i:(?<=[a-z])[A-Z])$)"
_PATIENT_NAME = re.compile(rf"(?:{_PATIENT_WORDS}){_NUMBER_OR_LETTER}|p[ _-]?\d+", re.IGNORECASE)
_IDENTIFIER_NAME = re.compile(
    r"(?<![a-z])(?!(?-i:pT)\d)"  # `pT2` is a tumor stage.
    rf"(?:{_PATIENT_WORDS}|slide|wsi|specimen|sample|biopsy){_NUMBER_OR_LETTER}"
    r"|^[ps][ _-]?\d+(?:$|[ _-]+[a-z]+\d+$)",
    re.IGNORECASE,
)
_TECHNICAL_NAME = re.compile(
    r"""(?:images?|imgs?|tiles?|patch(?:es)?|data|files|raw|png|jpe?g|tiff?)(?:[\ _-]?\d+)?
    | (?:batch|fold|site|cent(?:er|re)|hospital|lab|cohort|scanner|run|part|level|shard|plate|set)
      (?:[\ _-]?\d+|[\ _-]?[a-z]|[\ _-][a-z]+)
    | [\d.]+\ ?(?:x|px) | x\d+0 | mag[\ _-]?\d+x? | .*[\ _-](?:sets|dataset)""",
    re.IGNORECASE | re.VERBOSE,
)
_DATE = re.compile(r"20\d\d(?:[_-]?[01]\d(?:[_-]?[0-3]\d)?)?")
_GRADED_NAME = re.compile(
    r".*(?:class|label|grade|gleason|isup|stage|score|type|category|cin|her2|gg|gs)[ _-]?\d{1,2}(?:\+\d?|[a-c])?"
    r"|\d\+\d?",
    re.IGNORECASE,
)
_SHORT_GRADE = re.compile(r"[a-z]|p?[gtnmfc]\d", re.IGNORECASE)
_MARKER_NAME = re.compile(r"p(?:16|21|27|40|53|57|63|120)|s100|(?:cd|ck)[1-9]\d{0,2}[a-z]?|ki-?67", re.IGNORECASE)
_SCALE_NAMES = {*map(str, (4, 5, 10, 20, 40, 60, 100, 200, 400, 32, 64, 80, 96, 120, 128, 160, 224, 256, 512, 1024))}
"""The usual magnifications and tile sizes, without a unit."""
_MAX_SERIAL_COUNT = 10
_MAX_DATE_COUNT = 5
"""More names that look like years or dates are taken for patient numbers."""


def _get_fraction(names: Collection[str], predicate: Callable[[str], object]) -> float:
    return sum(bool(predicate(name)) for name in names) / len(names)


def are_patient_names(names: Collection[str]) -> bool:
    """Return whether most of `names` are explicitly those of patients."""
    return _get_fraction(names, lambda name: _PATIENT_NAME.fullmatch(name) or find_patient_barcode(name)) > 0.5


def are_class_numbers(names: Collection[str]) -> bool:
    """Return whether `names` are class indices from 0 or 1, or grades such as `G2`."""
    if all(name.isdecimal() for name in names):
        return min(map(int, names)) <= 1 and max(map(int, names)) - min(map(int, names)) < len(names)
    return all(map(_SHORT_GRADE.fullmatch, names))


def classify_level(names: Collection[str]) -> LevelKind:
    """Return the kind of the distinct directory `names` at one level."""
    numbered = [name for name in names if re.fullmatch(r"[a-z]{0,2}\d+", name, re.IGNORECASE)]
    if numbered and all(map(_MARKER_NAME.fullmatch, numbered)) and _get_fraction(names, _MARKER_NAME.fullmatch) >= 0.5:
        return "label"  # Immunostains such as `p53`, unless other names of their form show that they are numbering.
    if _get_fraction(names, lambda name: _IDENTIFIER_NAME.search(name) or find_patient_barcode(name)) >= 0.5:
        return "identifier"
    digit_runs = {name: [] if _GRADED_NAME.fullmatch(name) else re.findall(r"\d+", name) for name in names}
    are_dates = len(names) <= _MAX_DATE_COUNT and all(map(_DATE.fullmatch, names))
    are_splits = len(names) > 1 and all(find_split_in_name(name) and not digit_runs[name] for name in names)
    are_scales = len(names) > 1 and _SCALE_NAMES.issuperset(names) and max(map(int, names)) >= 40
    if are_dates or are_splits or are_scales or _get_fraction(names, _TECHNICAL_NAME.fullmatch) > 0.5:
        return "technical"
    stems = {"".join(split_words(name)) for name in names}
    has_distinct_words = len(stems) == len(names) > 1 and min(map(len, stems)) >= 3
    if _get_fraction(names, digit_runs.__getitem__) <= 0.5 or (
        has_distinct_words and all(len(runs) <= 1 and len("".join(runs)) <= 3 for runs in digit_runs.values())
    ):
        return "label"
    is_long = _get_fraction(names, lambda name: len("".join(digit_runs[name])) >= 3) > 0.5
    return "code" if (is_long or len(names) > _MAX_SERIAL_COUNT) and not are_class_numbers(names) else "serial"
