"""Decides whether a directory tree has a standard layout, and lists the plausible layouts if it has not."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from histotune.core.identifiers import split_words
from histotune.core.split_names import SPLIT_ALIASES, find_split_in_name
from histotune.data.readers.file_tree import Parts
from histotune.data.readers.level_names import LevelKind, are_class_numbers, are_patient_names, classify_level
from histotune.data.readers.listing import Layout

_MIN_GROUP_COUNT = 3


@dataclass(frozen=True)
class Level:
    """The directories at one depth, from 0."""

    index: int
    names: list[str]
    kind: LevelKind

    @property
    def is_worded(self) -> bool:
        """Whether the names are words. Single letters may as well enumerate slides."""
        return self.kind == "label" and any(len(name) > 1 for name in self.names)

    @property
    def is_group(self) -> bool:
        """Whether the names can only be those of patients or slides."""
        return self.kind in ("identifier", "code")


def find_split_level(directories: Collection[Parts]) -> int | None:
    """Return the level at which directories are named after splits. At level 0 there may also be other directories."""
    # A directory called `test` that holds tiles itself, beside other classes, is a class.
    if any(len(parts) > 1 and parts[0].lower() in SPLIT_ALIASES for parts in directories):
        return 0
    for index in range(max(map(len, directories), default=0)):
        names = {parts[index] if len(parts) > index else "" for parts in directories}
        if all(name.lower() in SPLIT_ALIASES for name in names):
            return index
        splits = {name: split for name in names if (split := find_split_in_name(name))}
        split_count = len(set(splits.values()))
        affixes = {
            (*(word for word in split_words(name) if not find_split_in_name(word)), *re.findall(r"\d+", name))
            for name in splits
        }
        is_complete = len(splits) == len(names)
        if split_count > 1 and (is_complete or index == 0) and (len(affixes) == 1 or len(names) == split_count):
            return index
    return None


class LayoutAnalysis:
    """The levels of the `directories` that hold tiles."""

    def __init__(self, directories: Collection[Parts]) -> None:
        self._directories = directories
        self.depth = max(map(len, directories), default=0)
        self.split_level = find_split_level(directories)
        self.levels: list[Level] = []
        """All levels but that of the split."""
        for index in range(self.depth):
            if index != self.split_level:
                names = sorted({parts[index] for parts in directories if len(parts) > index})
                self.levels.append(Level(index, names, classify_level(names)))

    def _is_crossed(self, outer: Level, inner: Level) -> bool:
        """Return whether a name of `inner` occurs under several names of `outer`."""
        pairs = {(parts[outer.index], parts[inner.index]) for parts in self._directories if len(parts) > inner.index}
        return max(Counter(name for _, name in pairs).values()) > 1

    def _make_layout(self, roles: dict[int, str]) -> Layout:
        return tuple("split" if index == self.split_level else roles.get(index, "*") for index in range(self.depth))

    def get_standard_layout(self) -> Layout:
        """Return the reading `CLASS/SLIDE` or `CLASS/PATIENT/SLIDE`, with a split level anywhere."""
        roles = {level.index: role for level, role in zip(self.levels, ("class", "slide"), strict=False)}
        if len(self.levels) > 1 and are_patient_names(self.levels[1].names):
            roles[self.levels[1].index] = "patient"
            roles |= {level.index: "slide" for level in self.levels[2:3] if level.is_group}
        return self._make_layout(roles)

    def find_doubtful_class_level(self, *, has_wrapper: bool, has_group_pattern: bool) -> Level | None:
        """Return a level whose names suggest that the first level does not hold the classes."""
        first, *lower_levels = self.levels
        if first.kind == "technical" or (first.is_group and (lower_levels or len(first.names) > 1)):
            return first
        if has_wrapper and first.kind == "serial" and not lower_levels and not are_class_numbers(first.names):
            return first  # The wrapper may be the only class.
        for level in lower_levels:
            if len(level.names) < 2 or level.kind not in ("label", "serial"):
                continue
            is_crossed = self._is_crossed(first, level)
            if level.is_worded:
                is_doubtful = is_crossed or not has_group_pattern  # Nested words may be subtypes.
            elif level is lower_levels[0]:
                is_few = len(level.names) < max(len(first.names), _MIN_GROUP_COUNT)
                is_doubtful = is_crossed and (is_few or first.kind == "serial")
            else:
                is_doubtful = is_crossed and level.names == ["0", "1"]
            if is_doubtful:
                return level
        return None

    def find_doubtful_group_level(self) -> Level | None:
        """Return a level whose names suggest that grouping by the second level would divide patients."""
        if len(self.levels) < 2:
            return None
        second, *lower_levels = self.levels[1:]
        if second.kind == "technical" or (len(second.names) == 1 and not second.is_group):
            return second
        for level in lower_levels:
            is_within_group = second.is_group and not are_patient_names(level.names)
            if level.kind != "technical" and not is_within_group and self._is_crossed(second, level):
                return level
        return None

    def list_candidates(self) -> list[Layout]:
        """Return the plausible layouts, the likeliest first, with one for each distinct set of classes."""
        class_levels = [level for level in self.levels if level.kind in ("label", "serial") and len(level.names) > 1]
        candidates: list[Layout] = []
        accepted: list[Level] = []
        for level in sorted(class_levels, key=lambda level: (len(level.names), level.kind != "label")):
            is_redundant = any(
                (level.kind == "serial" and other.kind == "label" and len(other.names) < len(level.names))
                or (len(other.names) == len(level.names) and self._is_nested(other, level))
                for other in accepted
            )
            if not is_redundant:
                accepted.append(level)
                candidates.extend(self.iterate_layouts(level))
        return candidates

    def _is_nested(self, first: Level, second: Level) -> bool:
        return not self._is_crossed(*sorted((first, second), key=lambda level: level.index))

    def iterate_layouts(self, class_level: Level | None) -> Iterator[Layout]:
        """Yield the plausible layouts that have their classes at `class_level`."""
        others = [level for level in self.levels if level is not class_level]
        roles = {level.index: "split" for level in others if _has_split_names(level.names) and self.split_level is None}
        if class_level:
            roles[class_level.index] = "class"
        if group_levels := [level for level in others if level.is_group]:
            top = min(group_levels, key=lambda level: not are_patient_names(level.names))
            is_slide = len(group_levels) == 1 and "slide" in split_words(top.names[0])
            roles[top.index] = "slide" if is_slide else "patient"
            slide_levels = [level for level in group_levels if level.index > top.index or level.kind == "identifier"]
            roles |= {level.index: "slide" for level in [level for level in slide_levels if level is not top][:1]}
            yield self._make_layout(roles)
            return
        possible = [level for level in others if level.kind != "technical" and len(level.names) >= _MIN_GROUP_COUNT]
        if group_level := max(possible, key=lambda level: len(level.names), default=None):
            yield self._make_layout(roles | {group_level.index: "patient"})
        # Words that each occur in one class may be its subtypes instead of patients.
        if group_level is None or (group_level.is_worded and class_level and self._is_nested(class_level, group_level)):
            yield self._make_layout(roles)


def _has_split_names(names: Sequence[str]) -> bool:
    splits = set(map(find_split_in_name, names))
    return "" not in splits and len(splits) > 1 and classify_level(names) == "technical"
