"""The column names that every table reader shares, and the columns that identify patients and slides."""

import re
from collections.abc import Collection, Mapping, Sequence

from histotune.core.csv_io import CsvTable, normalize_column_name
from histotune.core.grouping import (
    MIN_GROUP_COUNT,
    SLIDE_SUFFIXES,
    GroupField,
    Grouping,
    GroupRole,
    is_function_of_label,
)
from histotune.core.identifiers import find_missing_values, find_patient_barcode, normalize_identifier, split_words
from histotune.core.path_groups import are_coordinates

_FILE_WORDS = ("file", "image", "img", "tile", "patch")
_ID_WORDS = ("id", "name", "number", "no", "nr", "num", "code", "barcode", "uid", "identifier", "uuid", "key", "ids")
_PATIENT_WORDS = ("patient", "case", "subject", "participant", "donor", "individual", "person", "pt", "pid", "mrn")
_PATIENT_WORD = re.compile(r"pa[tcz]ient.*|pat(?:id)?")
_TRANSLATED_PATIENT_COLUMN = re.compile(
    r"(?:(?:id|n|nº|no|num[eé]ro)(?:de|du|del|do)?)?pa[tcz]ient(?:en|e)?(?:id|nr|nummer)?"
)
_INDIVIDUAL_WORDS = {*_PATIENT_WORDS, "animal", "mouse", "subj", "fallnummer"}
_SPECIMEN_WORDS = {"sample", "specimen", "biopsy", "block", "accession", "lesion", "group", "slide", "wsi", "svs"}
ANNOTATOR_WORDS = ("annotator", "pathologist", "reader", "rater", "observer", "reviewer", "grader")
_ATTRIBUTE_WORDS = {
    *("age", "sex", "gender", "race", "weight", "height", "width", "count", "grade", "stage", "score", "type"),
    *("x", "y", "row", "col", "column", "coord", "level", "mag", "magnification", "zoom", "size", "date", "year"),
    *("stain", "scanner", "batch", "fold", "kfold", "site", "center", "centre", "tile", "patch"),
    *("status", "pred", "predicted", *ANNOTATOR_WORDS),
}
# These words suggest a measurement or a category, but may also be part of an identifier's name, as in `tumor_id`.
_DESCRIPTIVE_WORDS = {
    *("n", "num", "number", "total", "votes", "nuclei", "cells", "mitoses", "area", "fraction", "percent", "pct"),
    *("blur", "focus", "quality", "confidence", "rank", "index", "idx", "epoch", "seed", "days", "months", "time"),
    *("label", "class", "category", "subtype", "diagnosis", "tissue", "tumor", "tumour", "organ", "location"),
    *(
        "cohort",
        "dataset",
        "hospital",
        "institution",
        "lab",
        "country",
        "model",
        "note",
        "notes",
        "comment",
        "comments",
    ),
    *("left", "top", "right", "bottom", "xmin", "xmax", "ymin", "ymax", "i", "j", "z", "w", "h", "gleason", "isup"),
}
_REGION_WORDS = {"roi", "region", "annotation"}
_MIN_IDENTIFIER_COUNT = 5
"""A column with fewer distinct values is taken for a category, unless its name suggests patients."""


def _add_suffixes(*words: str) -> tuple[str, ...]:
    return tuple(word + suffix for word in words for suffix in ("", *_ID_WORDS, "s"))


PATH_COLUMNS = (
    "path",
    *(word + suffix for suffix in ("path", "file", "filename", "name", "") for word in _FILE_WORDS),
    *("fname", "paths", "relativepath"),
    *(word + suffix for suffix in ("paths", "names", "s", "id") for word in _FILE_WORDS),
)
LABEL_COLUMNS = (
    *("label", "labels", "class", "classname", "classlabel", "category"),
    *("tissue", "tissuetype", "tissueclass", "diagnosis", "target"),
    *("classes", "categories", "targets", "cls", "dx", "groundtruth", "truelabel", "trueclass"),
    *("klasse", "classe", "clase", "kategorie", "étiquette", "etiqueta", "diagnose", "diagnóstico", "标签"),
)
PATIENT_COLUMNS = _add_suffixes(*_PATIENT_WORDS)
SLIDE_COLUMNS = _add_suffixes("slide", "wsi")
GROUP_COLUMNS = _add_suffixes("group")
"""Each tuple is in order of priority, and is matched by `CsvTable.find_column`."""

_NAMING_COLUMNS = _add_suffixes("patient", "case", "subject", "slide", "wsi", "group")
"""The first of these columns names the groups. The names are part of a dataset's fingerprint, so the order is fixed."""


def find_group_columns(
    table: CsvTable, used: Collection[int | None], declared: Mapping[str, int | None] | None = None
) -> dict[int, GroupRole]:
    """Return the role of each column, apart from `used`, that identifies patients or slides.

    `declared` maps `patient` or `slide` to the only column with that role, or to None if there is none.
    """
    declared = declared or {}
    roles: dict[int, GroupRole] = {}
    for column, name in enumerate(table.header):
        if column in used or column in declared.values():
            continue
        key, words = normalize_column_name(name), split_words(name)
        is_id = bool(words) and words[-1] in _ID_WORDS and _ATTRIBUTE_WORDS.isdisjoint(words)
        if key in SLIDE_COLUMNS or (is_id and {"slide", "wsi"} & set(words)):
            roles[column] = "slide"
        elif (
            key in PATIENT_COLUMNS
            or _TRANSLATED_PATIENT_COLUMN.fullmatch(key)
            or (is_id and set(_PATIENT_WORDS) & set(words))
        ):
            roles[column] = "patient"
    roles = {column: role for column, role in roles.items() if role not in declared}
    for role in ("slide", "patient"):
        if (declared_column := declared.get(role)) is not None:
            roles[declared_column] = role
    # `group` may as well be a treatment arm, so it counts only without a patient or slide column.
    group = table.find_column(*GROUP_COLUMNS)
    if group is not None and group not in used and not declared and group == table.find_column(*_NAMING_COLUMNS):
        roles[group] = "patient"

    cases = [column for column in roles if "case" in split_words(table.header[column]) and roles[column] == "patient"]
    if "patient" not in declared and sum(role == "patient" for role in roles.values()) > len(cases):
        roles |= dict.fromkeys(cases, "case")

    def get_priority(column: int) -> tuple[int, bool]:
        key = normalize_column_name(table.header[column])
        rank = _NAMING_COLUMNS.index(key) if key in _NAMING_COLUMNS else len(_NAMING_COLUMNS)
        return -1 if column == declared.get("patient") else rank, roles[column] == "slide"

    return {column: roles[column] for column in sorted(roles, key=get_priority)}


def read_group_fields(table: CsvTable, columns: Mapping[int, GroupRole]) -> list[GroupField]:
    """Return the identifiers in `columns`, with missing values empty, and those of any other column of barcodes."""
    fields = []
    for column, role in columns.items():
        values = table.get_column(column)
        missing = find_missing_values(values, are_identifiers=True)
        cleaned = ["" if value in missing else value for value in values]
        fields.append(GroupField(role, f"column `{table.header[column]}`", cleaned))
    for column, name in enumerate(table.header):
        if column not in columns and any(find_patient_barcode(row[column]) for row in table.rows[:100]):
            barcodes = list(map(find_patient_barcode, table.get_column(column)))
            fields.append(GroupField("patient", f"barcodes in column `{name}`", barcodes))
    return fields


def find_possible_patient_column(
    table: CsvTable, used: Collection[int | None], grouping: Grouping, labels: Sequence[str]
) -> int | None:
    """Return a column, apart from `used`, that may identify patients and whose values `grouping` divides.

    If `grouping` has patients, only an explicit name such as `pat_id` counts: a patient may have several cases.
    A `group` column may as well be a category, so a column of individuals or with more values counts beside it.
    """
    origins = {field.origin for field in grouping.fields if field.role == "patient" and all(field.values)}
    group_column = table.find_column(*GROUP_COLUMNS)
    has_only_group_column = group_column is not None and origins == {f"column `{table.header[group_column]}`"}
    group_count = len(set(grouping.groups))
    for column, name in enumerate(table.header):
        words = split_words(name)
        patient_words = [word for word in words if _PATIENT_WORD.fullmatch(word)]
        is_explicit = bool(patient_words) and words[-1] in (*_ID_WORDS, *patient_words)
        has_slide_files = any(row[column].lower().endswith(SLIDE_SUFFIXES) for row in table.rows[:1])
        is_attribute = not _ATTRIBUTE_WORDS.isdisjoint(words) and not has_slide_files
        names_individuals = not _INDIVIDUAL_WORDS.isdisjoint(words)
        overrides_groups = has_only_group_column and (
            names_individuals or len(set(table.get_column(column))) > group_count
        )
        if column in used or (((origins and not overrides_groups) or is_attribute) and not is_explicit):
            continue
        values = list(map(normalize_identifier, table.get_column(column)))
        distinct = set(values) - find_missing_values(values)
        units = [group or index for index, group in enumerate(grouping.groups)]
        pairs = {(value, unit) for value, unit in zip(values, units, strict=True) if value in distinct}
        if len(distinct) < MIN_GROUP_COUNT or len(pairs) == len(distinct) or is_function_of_label(values, labels):
            continue
        # A few values that recur within most slides number their blocks or samples.
        is_local = all(grouping.groups) and len(distinct) < group_count and len(pairs) > 1.5 * group_count
        names_specimens = not is_local and not _SPECIMEN_WORDS.isdisjoint(words)
        if patient_words or has_slide_files or names_individuals or names_specimens:
            return column
        is_constant_per_unit = len(pairs) == len({unit for _, unit in pairs})
        if is_constant_per_unit and _may_be_identifiers(words, distinct, len(pairs)):
            return column
    return None


def _may_be_identifiers(words: Sequence[str], values: Collection[str], unit_count: int) -> bool:
    """Return whether a column's name and distinct normalized `values` do not rule out that it identifies patients."""
    if _REGION_WORDS.intersection(words):  # Regions are numbered within a slide, unless their names contain it.
        return all(re.search(r"\d\D+\d|\d{4}", value) for value in values)
    if words and (words[-1] in _ID_WORDS or words[-1].endswith("id")):
        return True
    if len(values) < _MIN_IDENTIFIER_COUNT:
        return False
    if all(re.search(r"[a-z] \d|\d [a-z\d]|^\d{5,}$", value) for value in values):
        return True
    has_fractions = any(re.fullmatch(r"-\d+|-?\d*\.\d+.*", value) for value in values)
    are_accessions = all(re.fullmatch(r"\d{3,}\.[012]\d", value) for value in values)  # A number and its year.
    is_measurement = (has_fractions and not are_accessions) or are_coordinates(values)
    return unit_count >= 2 * len(values) and not is_measurement and _DESCRIPTIVE_WORDS.isdisjoint(words)
