"""Joins the tiles that share a patient or a slide into groups, the units of every split and statistical test."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from histotune.core.identifiers import clean_name, find_patient_barcode, normalize_identifier, split_words

type GroupRole = Literal["patient", "case", "slide", "group"]
"""`case` is one of several examinations of a patient, where another field gives the patient."""

MIN_GROUP_COUNT = 3
TECHNICAL_WORDS = frozenset(
    (
        "batch",
        "fold",
        "site",
        "center",
        "centre",
        "hospital",
        "lab",
        "cohort",
        "scanner",
        "part",
        "shard",
        "chunk",
        "tma",
    )
)
"""Words that name sets of several patients."""

SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".bif", ".czi", ".isyntax", ".qptiff")

_PATIENT_IN_PATH = [re.compile(rf"(?<![a-z]){word}[ _-]?\d+", re.IGNORECASE) for word in ("patient", "subject", "case")]
_SHORT_PATIENT_IN_PATH = re.compile(r"(?<![a-z0-9])p(?:t|at|id)?[_-]?\d+(?![a-z0-9]|[.-]\d{3})", re.IGNORECASE)
_SLIDE_IN_PATH = re.compile(r"(?<![a-z])(?:slide|wsi)[ _-]?\d+", re.IGNORECASE)
_SLIDE_FILE_IN_PATH = re.compile(
    rf"(?<![^/])[^/]+?(?=(?:{'|'.join(map(re.escape, SLIDE_SUFFIXES))})(?![a-z]))", re.IGNORECASE
)
# A long number after the separator is excluded, because `P19-12345` is an accession number of the year 2019.
_PATIENT_IN_SLIDE = re.compile(
    r"(?:patient|case|subject|pt|p)[ _-]?\d+(?=[ _-]+[a-z]|(?:[ _-]\d{1,2}|[a-z]\d?)?$)", re.IGNORECASE
)
# A number, and then a block, a stain or a section: `-A1`, `B`, `_HE`, `-2`.
_NUMBERED_SLIDE = re.compile(
    r"(.*?\d{5,})(?:[a-z]\d{0,2})?(?:[ _.-].*)?"
    r"|(.*?\d)(?:[a-z]\d{0,2})?(?:[ _.-]+(?:\d{1,2}|[a-z][a-z&]*\d{0,2}))*",
    re.IGNORECASE,
)
_ACCESSION_WITH_BLOCK = re.compile(r"(.*\d[ _.-]\d{3,}|.*\d{5})[ _.-]?[a-z]\d{0,2}(?:[ _.-]\d{1,2})?", re.IGNORECASE)
_LONG_NUMBER = re.compile(r"\d{3}")
_DATE_SUFFIX = re.compile(r"(?<!\d)(?:19|20)\d\d(?:[01]\d[0-3]\d)?$")
_MAX_SLIDES_PER_SHORT_NUMBER = 6
_MAX_MEAN_SLIDES_PER_PATIENT = 20


class GroupField(NamedTuple):
    """One identifier per tile, from a column, a directory level or a pattern. An unknown value is empty."""

    role: GroupRole
    origin: str
    """Where the values come from, for the audit."""
    values: Sequence[str]


class Grouping(NamedTuple):
    """The result of `link_groups`."""

    groups: list[str]
    """Each tile's group; empty where it is unknown."""
    fields: list[GroupField]
    """The fields that were used, including those derived from barcodes and names."""


def is_function_of_label(values: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether all tiles of a class have one value, so that `values` name classes and not patients."""
    return bool(labels) and len(set(zip(values, labels, strict=True))) == len(set(labels))


def link_groups(fields: Sequence[GroupField], paths: Sequence[str], labels: Sequence[str] = ()) -> Grouping:
    """Return the groups in which tiles are connected by any of `fields`, or by a barcode in those or in `paths`.

    The groups keep the names in the first field, unless that field divides a group. `labels` prevent a class such as
    `p53` from being read as a patient.
    """
    fields = [field for field in fields if any(field.values)]
    fields += [field for field in _find_named_groups(fields, paths) if not is_function_of_label(field.values, labels)]
    reference = next((field for field in fields if field.role in ("patient", "group")), None)
    if reference is not None:
        fields = [field if field is reference else _remove_local_names(field, reference) for field in fields]
        fields = [field for field in fields if any(field.values)]
    barcodes = [find_patient_barcode(" / ".join(row)) for row in zip(paths, *(f.values for f in fields), strict=True)]
    if any(barcodes):
        fields.append(GroupField("patient", "barcodes", barcodes))
    if not fields:
        return Grouping([""] * len(paths), [])

    rows = list(zip(*(field.values for field in fields), strict=True))
    components = _find_components(set(rows))
    first_keys = {(component, normalize_identifier(row[0])) for row, component in components.items()}
    keeps_first_field = len(first_keys) == len(set(components.values()))
    ranks = [
        0
        if keeps_first_field and index == 0
        else 1
        if field.origin == "barcodes"
        else 2 + (field.role in ("case", "slide"))
        for index, field in enumerate(fields)
    ]
    candidates: dict[int, list[tuple[int, int, str]]] = {}
    for row, component in components.items():
        candidates.setdefault(component, []).extend(
            (ranks[index], index, clean_name(value)) for index, value in enumerate(row) if value
        )
    names = {component: min(options)[-1] if options else "" for component, options in candidates.items()}
    return Grouping([names[components[row]] for row in rows], fields)


def _find_named_groups(fields: Sequence[GroupField], paths: Sequence[str]) -> list[GroupField]:
    """Return the patients that the names in `fields` or `paths` contain, or without any field, the slides."""
    if named := [field for field in fields if field.role != "slide"]:
        if any(field.role == "group" for field in named):
            return []
        accessions = [
            match[1] if (match := _ACCESSION_WITH_BLOCK.fullmatch(name)) else name for name in named[0].values
        ]
        is_coarser = len(set(accessions)) < len(set(named[0].values))
        return [GroupField("patient", "accession numbers", accessions)] if is_coarser else []
    slides = fields[0].values if fields else ()
    patients = _extract_names(map(_PATIENT_IN_SLIDE.match, slides)) or _remove_slide_suffixes(slides)
    if patients not in ([], list(slides)):
        return [GroupField("patient", "slide names", patients)]
    for pattern in (*_PATIENT_IN_PATH, _SHORT_PATIENT_IN_PATH):
        patients = _extract_names(map(pattern.search, paths))
        if patients and slides:
            patient_count, slide_count = len(set(patients)), len(set(slides))
            is_nested = patient_count < slide_count == len(set(zip(patients, slides, strict=True)))
            is_plausible = is_nested or (pattern is not _SHORT_PATIENT_IN_PATH and patient_count > slide_count)
        else:  # `p3` may also number a patch.
            is_plausible = pattern is not _SHORT_PATIENT_IN_PATH or _are_shared_prefixes(patients, paths)
        if patients and is_plausible:
            return [GroupField("patient", "paths", patients)]
    if fields:
        return []
    slides = _extract_names(map(_SLIDE_IN_PATH.search, paths))
    if not slides:
        files = _extract_names(map(_SLIDE_FILE_IN_PATH.search, paths))
        # If the tiles of one directory do not share these names, a tile's number precedes the slide.
        pairs = {(name, path.rpartition("/")[0]) for name, path in zip(files, paths, strict=False)}
        slides = files if 2 * len(pairs) <= len(files) else []
    if not slides:
        return []
    field = GroupField("slide", "paths", slides)
    return [*_find_named_groups([field], paths), field]


def _are_shared_prefixes(names: Sequence[str], paths: Sequence[str]) -> bool:
    """Return whether each of `names` is the first number in its file's name, and some occur in two file names."""
    pairs = {(name, path.rpartition("/")[2]) for name, path in zip(names, paths, strict=False)}
    is_first = all(not any(map(str.isdecimal, file.partition(name)[0])) for name, file in pairs if name in file)
    return is_first and len(set(names)) < len(pairs)


def _remove_slide_suffixes(slides: Sequence[str]) -> list[str]:
    """Return the patients in slide names such as `S19-00001-A1` and `12_2`, or an empty list if no slides share one."""
    names = set(slides) - {""}
    if not names or any(map(find_patient_barcode, names)):
        return []
    stems = {name: (match[1] or match[2]) if (match := _NUMBERED_SLIDE.fullmatch(name)) else name for name in names}
    are_dates = all(map(_DATE_SUFFIX.search, stems.values()))
    has_long_numbers = not are_dates and any(map(_LONG_NUMBER.search, names))
    if has_long_numbers:  # Beside `S19-100`, the `S19` of `S19-99` is a year.
        stems = {name: stem if _LONG_NUMBER.search(stem) else name for name, stem in stems.items()}
    counts = Counter(normalize_identifier(stems[name]) for name in {normalize_identifier(n): n for n in names}.values())
    is_plausible = (
        counts.total() <= _MAX_MEAN_SLIDES_PER_PATIENT * len(counts)
        if has_long_numbers
        else max(counts.values()) <= _MAX_SLIDES_PER_SHORT_NUMBER
    )
    is_technical = any(TECHNICAL_WORDS.intersection(split_words(stem)[-1:]) for stem in stems.values())
    if is_technical or not is_plausible or not MIN_GROUP_COUNT <= len(counts) < counts.total():
        return []
    return [stems.get(name, "") for name in slides]


def _extract_names(matches: Iterable[re.Match[str] | None]) -> list[str]:
    """Return the text of `matches`, or an empty list if one is None or they name too few groups."""
    names = []
    for match in matches:
        if match is None:
            return []
        names.append(match[0])
    return names if len(set(map(normalize_identifier, names))) >= MIN_GROUP_COUNT else []


def _remove_local_names(field: GroupField, reference: GroupField) -> GroupField:
    """Return `field` without the names that only have meaning within a patient, such as the slides `1` and `A2`.

    A name under two patients joins them, because one of the two may be mistyped.
    """
    pairs = {
        (normalize_identifier(value), normalize_identifier(patient))
        for value, patient in set(zip(field.values, reference.values, strict=True))
        if value and patient
    }
    patient_count, patients_per_value = len({patient for _, patient in pairs}), Counter(value for value, _ in pairs)
    if patient_count < MIN_GROUP_COUNT:
        return field
    is_category = field.role != "slide" and len(patients_per_value) < MIN_GROUP_COUNT  # Such as case or control.
    if is_category or (reference.role == "patient" and max(patients_per_value.values()) > patient_count / 2):
        return field._replace(values=[])
    short_names = {value for value in set(field.values) if not _LONG_NUMBER.search(value)}
    if field.role == "patient" or all(patients_per_value[normalize_identifier(name)] <= 2 for name in short_names):
        return field
    return field._replace(values=["" if value in short_names else value for value in field.values])


def _find_components(rows: set[tuple[str, ...]]) -> dict[tuple[str, ...], int]:
    """Map each row to its connected component, where rows with an equal value in one position are adjacent."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    value_nodes: dict[tuple[int, str], int] = {}
    edges = [
        (row_node, len(rows) + value_nodes.setdefault((position, normalize_identifier(value)), len(value_nodes)))
        for row_node, row in enumerate(rows)
        for position, value in enumerate(row)
        if value
    ]
    graph = coo_array(([1] * len(edges), tuple(zip(*edges, strict=True))), shape=(len(rows) + len(value_nodes),) * 2)
    return dict(zip(rows, connected_components(graph, directed=False)[1].tolist(), strict=False))
