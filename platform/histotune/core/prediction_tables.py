"""Finds the split and the groups in a prediction file that another program may have written."""

import shlex
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from histotune.core import columns, path_groups
from histotune.core.csv_io import CsvTable
from histotune.core.errors import InputError
from histotune.core.formatting import format_truncated_list
from histotune.core.grouping import GroupField, link_groups
from histotune.core.split_names import find_split_columns, read_splits


class MissingPatientColumnError(InputError):
    """A table lacks the column that `TableOptions.patient_column` names."""


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The options of `histotune compare` that control how its files are read."""

    split: str | None = None
    """The split whose rows are kept: `train`, `val`, `test` or `all`."""
    patient_column: str | None = None
    """An empty name declares that neither an unrecognized column nor the paths identify patients."""
    group: str | None = None
    """A regular expression that finds a tile's patient or slide in its path."""


def select_split(table: CsvTable, used: Collection[int], options: TableOptions) -> CsvTable:
    """Return the rows of `options.split`. A table without splits is returned whole.

    Raises:
        InputError: The table has several splits and `options.split` is None, or it lacks `options.split`.
    """
    split_columns = find_split_columns(table, used)
    splits = read_splits(table, split_columns) if split_columns else []
    counts = Counter(splits)
    if not any(counts) or options.split == "all" or (options.split is None and len(counts) == 1):
        return table
    if options.split not in counts:
        names = [name for name in ("test", "val", "train") if name in counts]
        problem = "holds several splits" if options.split is None else f"has no {options.split} tiles"
        raise InputError(
            f"{table.source_name}, column `{table.header[split_columns[0]]}`, {problem}. Scores on training tiles are "
            "inflated. Select the rows to compare:"
            + "".join(f"\n  --split {name}  reads {counts[name]:,} of {len(splits):,} tiles" for name in names)
            + "\nIf no model was trained on any of them, pass --split all."
        )
    rows = [row for row, split in enumerate(splits) if split == options.split]
    return replace(
        table, rows=[table.rows[row] for row in rows], line_numbers=[table.line_numbers[row] for row in rows]
    )


def read_groups(
    table: CsvTable, path_column: int, label_column: int, options: TableOptions, used: Collection[int] = ()
) -> list[str]:
    """Return each row's group, or an empty string where it is unknown. `used` lists columns with another role.

    Raises:
        InputError: An unused column or a part of the paths may identify patients, and `options` do not settle it.
    """
    used = {path_column, label_column, *used}
    paths = [path.replace("\\", "/") for path in table.get_column(path_column)]
    labels = table.get_column(label_column)
    declared = {}
    if options.patient_column:
        declared["patient"] = table.find_column(options.patient_column)
        if declared["patient"] is None:
            raise MissingPatientColumnError(
                f"--patient-column: {table.source_name} has no column `{options.patient_column}`, only "
                f"{format_truncated_list(table.header, 30)}."
            )
    group_columns = columns.find_group_columns(table, used, declared)
    fields = columns.read_group_fields(table, group_columns)
    if (pattern := path_groups.compile_group_pattern(options.group)) is not None:
        values = path_groups.apply_group_pattern(pattern, paths)
        path_groups.check_pattern_matches(pattern, values, paths, table.source_name)
        fields = [GroupField("group", "--group", values), *(field for field in fields if field.role == "patient")]
    grouping = link_groups(fields, paths, labels)
    if pattern is not None or options.patient_column is not None:
        return grouping.groups

    readings = []
    if (column := columns.find_possible_patient_column(table, {*used, *group_columns}, grouping, labels)) is not None:
        name, group_count = table.header[column], len(set(table.get_column(column)))
        subject = f"the column `{name}`, which"
        readings = [f"--patient-column {shlex.quote(name)}  reads {group_count:,} groups"]
    # A `group` column, even an empty one, is what histotune writes after it has examined the paths.
    elif table.find_column("group") is None and not any(field.role == "patient" for field in grouping.fields):
        candidates = path_groups.find_group_candidates(paths, labels, grouping.groups, includes_directories=True)
        subject = f"paths such as {paths[0]}, a part of which"
        readings = [f"--group {shlex.quote(item.pattern)}  reads {item.describe_groups()}" for item in candidates]
    if readings:
        raise InputError(
            f"{table.source_name} has {subject} may identify patients. If it does, pass:"
            + "".join(f"\n  {reading}" for reading in readings)
            + "\nOtherwise pass --patient-column ''."
        )
    return grouping.groups
