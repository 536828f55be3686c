"""Parses a score table: one column of dataset names, and one column per model.

Rows and columns that are not scores are rejected, because each would count as one more dataset or model.
"""

import re
from itertools import permutations

import numpy as np

from histotune.core.csv_io import CsvTable, parse_number, read_csv
from histotune.core.errors import InputError
from histotune.core.metrics import Array

_DATASET_COLUMN_NAMES = ("dataset", "datasets", "data", "class", "fold", "task", "name")
_INDEX_HEADER = re.compile(r"|unnamed: ?\d+(\.\d+)?|\.\.\.\d+|#|x|index|idx|id|row|no\.?|nr\.?", re.IGNORECASE)
_MODEL_HEADER = re.compile(r"(model|method|classifier|algorithm|architecture|backbone|encoder)(s| name)?")
_SUMMARY_WORDS = (
    r"means?|averages?|avg|median|(sub)?totals?|sum|summary|overall(?! survival)|std|sd(?! \d+$)|stdev|stddev|variance"
)
_TRANSLATED_SUMMARY = (
    r"\b(gesamt\w*|insgesamt|mittelwert|durchschnitt|summe|moyenne|promedio|m[eé]dian[ae]|totale|gemiddelde|средн\w+|итого)\b"
    r"|^m[eé]dia( ponder\w+)?$|平均|合[计計]|总计|総計|中位|中央値|평균"
)
_SUMMARY_ROW = re.compile(
    rf"\b({_SUMMARY_WORDS})\b|{_TRANSLATED_SUMMARY}|^(pooled|combined)\b|^all( \w+s| data)?( n \d.*)?$"
    r"|^(min|max|count|rank|wins|win rate|p value|macro|micro|weighted|sem|s d|ø)$"
)
_DERIVED_WORDS = "std|sd|stdev|stddev|sem|stderr|variance|diff|difference|delta|improvement|gain|ci"
# "mean" is also part of model names ("mean pooling", "Mean Teacher"), so it counts only at the end or before a metric.
# The same holds for "SD" and "Diff", as in "SD-MIL".
_SUMMARY_COLUMN = re.compile(
    r"^((grand|row) )?(mean|average|avg|median|total|sum|overall|min|max|best)( (score|accuracy|acc|mcc|auc|rank))?$"
    rf"|\b({_DERIVED_WORDS})( \d+| low(er)?| high| upper)?$|^(δ|se|rank|p|p ?val(ue)?)$|. (err|var|lower|upper)$"
    r"|^(std|stdev|stddev|stderr|variance|difference|improvement)\b"
)
_DERIVED_NAME = re.compile(rf"\b({_DERIVED_WORDS}|se|err|error|var|dev|δ|σ)\b")
_COUNT_COLUMN = re.compile(
    r"^(n|size|support|year|seed|run|fold|mpp|prevalence)$"
    r"|^(test )?(tiles|patches|images|samples|slides|patients|cases|classes)$"
    r"|^(n|num|number|no) (of|test|train|tiles|patches|images|samples|slides|patients|cases|classes)\b|\b(count|size)$"
)
_CAMEL_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_MAX_COINCIDENCE_PROBABILITY = 0.01
_MAX_DERIVED_FRACTION = 1 / 3
"""A spread or a difference is below this fraction of the largest score in every row."""
_MIN_DIFFERENCE_ROW_COUNT = 4


def read_scores(content: bytes, source_name: str) -> tuple[list[str], list[str], list[list[float]]]:
    """Return the model names, dataset names and scores, as `compare_table` takes them."""
    table = read_csv(content, source_name)
    name_column, columns = _select_columns(table)
    for column in columns:
        _check_column_name(table, column)
    for row, cells in enumerate(table.rows):
        if not cells[name_column]:
            raise InputError(f"{table.describe_cell(row, name_column)} is empty. Name the dataset, or remove its row.")
        if _SUMMARY_ROW.search(_split_words(_CAMEL_BOUNDARY.sub(" ", cells[name_column]))):
            raise InputError(
                f"{table.describe_cell(row, name_column)}: {cells[name_column]!r} summarizes other rows and is not a "
                "dataset. Remove it, or rename it if it is a dataset."
            )
    scores = table.parse_numbers(columns)
    if len(columns) > 1 and scores:
        values = np.array(scores)
        _check_summary_values(table, name_column, columns, values)
        _check_scales(table, columns, values)
        _check_derived_columns(table, columns, values)
    return [table.header[column] for column in columns], [cells[name_column] for cells in table.rows], scores


def _split_words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _select_columns(table: CsvTable) -> tuple[int, list[int]]:
    """Return the column of dataset names and the columns of scores, skipping the row index that pandas or R writes."""
    columns = list(range(len(table.header)))
    declared = table.find_column(*_DATASET_COLUMN_NAMES)
    is_numeric = [all(parse_number(cells[column]) is not None for cells in table.rows) for column in columns]
    while len(columns) > 1 and _INDEX_HEADER.fullmatch(table.header[columns[0]]):
        has_names = declared in columns[1:] or not is_numeric[columns[1]]
        is_followed_by_index = _INDEX_HEADER.fullmatch(table.header[columns[1]])
        if not (all(cells[columns[0]].isdecimal() for cells in table.rows) and (has_names or is_followed_by_index)):
            break
        columns.pop(0)
    name_column = columns[0] if declared is None else declared
    columns.remove(name_column)
    header = table.header[name_column]
    if _MODEL_HEADER.fullmatch(_split_words(header)):
        raise InputError(
            f"{table.source_name} must have one row per dataset, but its rows are models. Transpose it, or rename "
            f"{header!r} to 'dataset' if the columns are the models."
        )
    if declared is None and header:
        if columns and all(parse_number(table.header[column]) is not None for column in columns):
            raise InputError(
                f"{table.source_name} must start with a header that names the models, but starts with {header!r} and "
                "numbers. Add a header whose first cell is 'dataset'."
            )
        # Without this check, the first model of a table without dataset names would be dropped silently.
        if table.rows and is_numeric[name_column]:
            raise InputError(
                f"{table.describe_cell(0, name_column)} must name a dataset, but {table.rows[0][name_column]!r} may be "
                "a score. Start the table with a column headed 'dataset'."
            )
    return name_column, columns


def _check_column_name(table: CsvTable, column: int) -> None:
    name = table.header[column]
    if not name:
        raise InputError(f"{table.source_name}: column {column + 1} has no name. Put its model's name in the header.")
    for pattern, role in ((_SUMMARY_COLUMN, "summarizes scores"), (_COUNT_COLUMN, "describes the datasets")):
        if pattern.search(_split_words(name)):
            raise InputError(
                f"{table.source_name}: the column {name!r} {role} and is not a model. Remove it, or rename it if it is "
                "a model."
            )


def _find_resolution(values: Array) -> float:
    """Return the largest power of ten, up to 1, of which all `values` are multiples."""
    digits = next((n for n in range(12) if np.allclose(values.round(n), values, rtol=0, atol=1e-13)), 12)
    return 10.0**-digits


def _find_summary_function(values: Array, resolution: float) -> str | None:
    """Return "sum" or "mean" if the last row is that function of the others, and a coincidence is improbable."""
    others, last = values[:-1], values[-1]
    if len(others) < 2:
        return None
    tolerance = max(resolution, _find_resolution(last)) / 2 + 1e-12
    if (
        len(last) > 1
        and (others > 0).all()
        and np.allclose(last, others.sum(0), rtol=0, atol=len(values) * resolution / 2)
    ):
        return "sum" if (last > 1.5 * others.max(0)).all() else None
    # Entries of a row are correlated, so the chance of a match is estimated from their successive differences.
    ranges = np.ptp(np.diff(others, axis=1, prepend=0), axis=0)
    probability = np.prod(2 * tolerance / np.maximum(ranges, 2 * tolerance))
    is_mean = np.allclose(last, others.mean(0), rtol=0, atol=tolerance)
    return "mean" if is_mean and probability < _MAX_COINCIDENCE_PROBABILITY else None


def _check_summary_values(table: CsvTable, name_column: int, columns: list[int], values: Array) -> None:
    """Reject a first or last row, or a last column, that is the sum or mean of the others under any name."""
    resolution = _find_resolution(values)
    outer_rows = [(len(values) - 1, values), (0, values[::-1])]
    if len(values) > 2 and (np.abs(values[-1]) <= _MAX_DERIVED_FRACTION * np.abs(values[-2])).all():
        outer_rows.append((len(values) - 2, values[:-1]))  # The last row may be the spread under a mean.
    for row, ordered in outer_rows:
        if function := _find_summary_function(ordered, resolution):
            raise InputError(
                f"{table.describe_cell(row, name_column)}: {table.rows[row][name_column]!r} is the {function} of the "
                "other rows and is not a dataset. Remove it, or move it between two rows if it is a dataset."
            )
    if function := _find_summary_function(values.T, resolution):
        raise InputError(
            f"{table.source_name}: the column {table.header[columns[-1]]!r} is the {function} of the other columns and "
            "is not a model. Remove it, or move it to the left if it is a model."
        )


def _check_derived_columns(table: CsvTable, columns: list[int], values: Array) -> None:
    """Reject a column of small values that is named after a model or a statistic, or is the difference of two others.

    The name alone does not decide, because `ResNet-SE` and `CNN-ViT` are models, unlike `A_se` and `A-B`.
    """
    names = [f" {_split_words(_CAMEL_BOUNDARY.sub(' ', table.header[column]))} " for column in columns]
    is_small = (np.abs(values) <= _MAX_DERIVED_FRACTION * np.abs(values).max(axis=1, keepdims=True)).all(axis=0)
    tolerance = 1.5 * _find_resolution(values)
    for index in np.flatnonzero(is_small).tolist():
        others = np.flatnonzero(~is_small).tolist()
        name, column_values = names[index], values[:, index]
        is_named = _DERIVED_NAME.search(name) or any(names[other] in name for other in others)
        is_informative = len(values) >= _MIN_DIFFERENCE_ROW_COUNT and np.ptp(column_values) > 8 * tolerance
        is_difference = is_informative and any(
            np.allclose(values[:, first] - values[:, second], column_values, rtol=0, atol=tolerance)
            for first, second in permutations(others, 2)
        )
        if others and (is_named or is_difference):
            raise InputError(
                f"{table.source_name}: the column {table.header[columns[index]]!r} appears to hold a spread or a "
                "difference of scores, and is not a model. Remove it, or rename it if it is a model."
            )


def _check_scales(table: CsvTable, columns: list[int], values: Array) -> None:
    """Reject a table that mixes fractions with percentages, or scores with counts."""
    is_fraction, is_large = (np.abs(values) <= 1) & (values != 0), values > 1
    is_count = np.zeros_like(is_large)
    for index, column_values in enumerate(values.T):
        others = np.delete(values, index, axis=1)
        is_flag = set(column_values.tolist()) == {0, 1} and (others % 1).any(axis=0).all()
        if is_flag or ((column_values % 1 == 0).all() and column_values.max() > 1):
            are_fractions = others.max() <= 1 and (others % 1).any()
            is_count[:, index] = is_flag or are_fractions or others.max() <= 100 < column_values.max()
    # A continuous scale, such as a log-likelihood, has values near 1 as well.
    is_mixed = is_fraction.any() and is_large.any() and values[is_large].min() > 5 and values.min() >= -1
    if not (is_count.any() or is_mixed):
        return
    is_outlier = is_count if is_count.any() else is_large if is_large.sum() <= is_fraction.sum() else is_fraction
    row, index = np.argwhere(is_outlier)[np.argmax(values[is_outlier])].tolist()
    others = values[~is_outlier]
    raise InputError(
        f"{table.describe_cell(row, columns[index])} holds {table.rows[row][columns[index]]!r}, but the other scores "
        f"run from {others.min():g} to {others.max():g}. Put all scores on one scale, and remove any column that is "
        "not a model's score."
    )
