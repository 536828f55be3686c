"""The result of a dataset audit, as plain values."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Audit:
    """The output of `histotune data check --json`. The field names are public and stored."""

    name: str
    source: str
    tiles: int
    classes: dict[str, int]
    """The tile count of each class, in class order."""
    groups: int
    """The group count; 0 if groups are unknown."""
    skipped: int
    """The count of unreadable files."""
    duplicates: int
    """The count of tiles that repeat an earlier one, exactly or flipped or rotated."""
    split: str
    """The kind of split: `tile`, `group`, `given`, or `external`."""
    splits: dict[str, dict[str, int]]
    """Tile counts by split, then class."""
    by_group: dict[str, dict[str, int]]
    """Tile counts by group, then class."""
    sizes: dict[str, int]
    """Tile counts by size, such as `224×224` (width first), in descending order."""
    formats: dict[str, int]
    """Tile counts by format, such as `TIFF RGB`, in descending order."""
    mpp: float | None
    skipped_files: dict[str, str]
    """Maps each unreadable file to the cause."""
    ignored_files: tuple[str, ...]
    """The first 100 files that are not images."""
    exact_copies: tuple[tuple[str, ...], ...]
    """Sets of paths with equal pixels."""
    turned_copies: tuple[tuple[str, ...], ...]
    """Sets of paths whose pixels are equal after a flip or 90° rotation; one path stands for its exact copies."""
    leaks: dict[str, tuple[str, ...]]
    """Maps each group that is in several splits to those splits. Duplicates across splits are an error instead."""
    colour_accuracy: float | None
    """The accuracy of a classifier of color statistics, fitted on `train` and scored on `val`."""
    majority_accuracy: float | None
    """The accuracy on `val` of always predicting the majority class of `train`."""
    synthetic: bool
    notes: tuple[str, ...]
    """Warnings for the user, as complete sentences."""
    roles: dict[str, str] = field(default_factory=dict)
    """Maps `class`, `patient`, `slide`, `split` and `path` to the directory level or column that was read as such."""
    groups_by_split: dict[str, dict[str, int]] = field(default_factory=dict)
    """Group counts by split, then class. Empty if groups are unknown."""
    excluded_classes: dict[str, int] = field(default_factory=dict)
    """The tile count of each class that `--class-map` or `--classes` dropped."""
