"""Reads the splits that names give: in a column, in Boolean columns such as `is_test`, or in directories."""

from collections.abc import Collection, Sequence

from histotune.core.csv_io import CsvTable
from histotune.core.identifiers import clean_name, normalize_number, split_words

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_INDICATOR_WORDS = {"is", "in", "for", "use", "set", "split"}
_BOOLEANS = {"1": True, "yes": True, "y": True, "0": False, "no": False, "n": False}


def find_split_in_name(name: str) -> str:
    """Return the split that one word of `name` gives, as in `CRC_DX_TRAIN` or `testset`, or an empty string."""
    words = (word.removesuffix("set") for word in split_words(name))
    splits = {SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else ""


def find_splits_in_paths(paths: Sequence[str]) -> list[str]:
    """Return the split that each path's directories give, or an empty string, at the level that has most splits."""
    directories = {directory: directory.split("/") for directory in {path.rpartition("/")[0] for path in paths}}
    levels = [
        {directory: find_split_in_name("".join(parts[index : index + 1])) for directory, parts in directories.items()}
        for index in range(max(map(len, directories.values()), default=0))
    ]
    splits = max(levels, key=lambda level: len(set(level.values()) - {""}), default={})
    has_several_splits = len(set(splits.values()) - {""}) > 1
    return [splits[path.rpartition("/")[0]] if has_several_splits else "" for path in paths]


def find_split_columns(table: CsvTable, used: Collection[int | None]) -> list[int]:
    """Return a column with a usual name, or the only one that holds split names, or else the indicator columns."""
    for name in _SPLIT_COLUMNS:
        if (column := table.find_column(name)) is not None and column not in used:
            return [column]
    columns = [column for column in range(len(table.header)) if column not in used]
    matches = []
    for column in columns:
        if table.rows and table.rows[0][column].lower() in SPLIT_ALIASES:
            splits = {SPLIT_ALIASES.get(value.lower()) for value in set(table.get_column(column))}
            if None not in splits and len(splits) > 1:
                matches.append(column)
    if len(matches) == 1:
        return matches
    return [
        column
        for column in columns
        if len(set(split_words(table.header[column])) - _INDICATOR_WORDS) == 1 and _read_indicator(table, column)
    ]


def _read_indicator(table: CsvTable, column: int) -> list[bool]:
    """Return the values of a column such as `is_valid`, or an empty list unless it is Boolean and not constant."""
    if not find_split_in_name(table.header[column]):
        return []
    cells = table.get_column(column)
    booleans = {cell: _BOOLEANS.get(normalize_number(cell) or cell.lower()) for cell in set(cells)}
    return [bool(booleans[cell]) for cell in cells] if set(booleans.values()) == {False, True} else []


def read_splits(table: CsvTable, columns: Sequence[int]) -> list[str]:
    """Return each row's split, or an empty string where `columns` give none or several.

    A row that no indicator column marks is in the first of train, test and val that has no column.
    """
    indicators = {find_split_in_name(table.header[column]): _read_indicator(table, column) for column in columns}
    if not all(indicators.values()):
        return [SPLIT_ALIASES.get(clean_name(value).lower(), "") for value in table.get_column(columns[0])]
    default = next((split for split in ("train", "test", "val") if split not in indicators), "")
    marked = ([split for split, values in indicators.items() if values[row]] for row in range(len(table.rows)))
    return [default if not splits else splits[0] if len(splits) == 1 else "" for splits in marked]
