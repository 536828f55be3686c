"""The options that control how a source is read."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reading:
    """The data options, in the form in which they are given on the command line."""

    class_map: tuple[str, ...] = ()
    """Each is `[SRC:]old=new,…`."""
    classes: tuple[str, ...] = ()
    """The classes to keep, after `class_map`. All of them if empty."""
    group: str | None = None
    """A regular expression that finds a tile's patient or slide in its relative path."""
    mpp: tuple[str, ...] = ()
    """Each is `[SRC:]X`, in microns per pixel."""
    split: Literal["auto", "tile"] = "auto"
    """`auto` keeps each group in one split. `tile` ignores groups, which inflates scores."""
    skip_unreadable: bool = False
    """Whether to exclude unreadable files instead of raising an error."""
    layout: tuple[str, ...] = ()
    """Each is `[SRC:]ROLE/…`, with one role per directory level: `split`, `class`, `patient`, `slide` or `*`."""
    columns: tuple[str, ...] = ()
    """Each is `[SRC:]ROLE=COLUMN,…`, for a manifest's `path`, `label`, `patient`, `slide` and `split`."""

    def __post_init__(self) -> None:
        for name in ("class_map", "mpp", "layout", "columns"):  # One string stands for a tuple of one.
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
