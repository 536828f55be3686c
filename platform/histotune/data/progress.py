"""Progress of a slow step on stderr: a bar in a terminal, periodic lines in a log, and nothing if it is fast."""

import sys
import time
from typing import Any, Self

LOG_INTERVAL_SECONDS = 15


class ProgressBar:
    """The progress display of one step."""

    def __init__(self, title: str, total: int, unit: str = "tiles") -> None:
        self.total = total
        self._title, self._completed, self._last_log_time = title, 0, time.monotonic()
        self._bar: Any = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(desc=title, total=total, unit=unit, unit_scale=True, delay=1, leave=False)

    def update(self, amount: int) -> None:
        """Advance by `amount` units."""
        self._completed += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif self.total and time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            print(f"{self._title}: {min(self._completed / self.total, 1):.0%}", file=sys.stderr, flush=True)

    def set_completed(self, amount: int) -> None:
        """Set the completed amount, which may be lower than before."""
        self.update(amount - self._completed)

    def close(self) -> None:
        """Remove the bar from the terminal."""
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
