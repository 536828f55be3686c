"""The changes to `decisions.json` and `trials.json` since they were last written.

Each entry is a file `journal/NUMBER.json`, because an object store cannot append. Replaying the last entries over files
that already include them changes nothing, so entries are removed oldest first, after those files are written.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from histotune.core.records import TrialRow

JOURNAL_DIRECTORY = "journal"

type RowKey = tuple[str, str, str]


@dataclass
class JournalEntry:
    """The changes of one flush. The field names are stored."""

    decisions: dict[str, Any] = field(default_factory=dict)
    list_items: list[tuple[str, int, Any]] = field(default_factory=list)
    """The key, index and value of each item that was appended to a decision."""
    rows: list[TrialRow] = field(default_factory=list)

    def update_decisions(self, decisions: dict[str, Any]) -> None:
        """Apply this entry's decisions and list items to `decisions`."""
        decisions.update(self.decisions)
        for key, index, value in self.list_items:
            decisions.setdefault(key, [])[index : index + 1] = [value]


def get_row_key(row: TrialRow) -> RowKey:
    """Return what identifies `row` within its run."""
    return row.stage, row.dataset, row.name


def mark_reused_rows(rows: Iterable[TrialRow]) -> list[TrialRow]:
    """Return `rows`, with `reused` set on all but the first row of each trial."""
    marked_rows, trial_ids = [], set()
    for row in rows:
        marked_rows.append(row if row.reused == (row.trial in trial_ids) else replace(row, reused=not row.reused))
        trial_ids.add(row.trial)
    return marked_rows
