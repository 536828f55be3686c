"""Describes what the data options removed from a dataset or renamed, for the report and MLflow."""

from histotune.core.formatting import format_count, format_truncated_list
from histotune.core.records import DatasetRecord

_MAX_LISTED_CLASSES = 30


def describe_exclusions(dataset: DatasetRecord) -> str:
    """Return clauses on the excluded classes, renamed classes and skipped files, or an empty string."""
    excluded = [f"{name} ({format_count(count, 'tile')})" for name, count in dataset.excluded_classes.items()]
    renamed = [f"{old} to {new}" for old, new in dataset.renamed_classes.items()]
    clauses = [
        f"these classes were {verb}: {format_truncated_list(items, _MAX_LISTED_CLASSES)}"
        for verb, items in (("excluded", excluded), ("renamed", renamed))
        if items
    ]
    if dataset.skipped_count:
        clauses.append(f"{dataset.skipped_count:,} of the files were skipped as unreadable")
    return "; ".join(clauses)
