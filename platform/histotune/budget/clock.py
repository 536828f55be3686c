"""The timer of a time budget."""

import contextlib
import math
import time

from histotune.storage.run_directory import RunDirectory

CLOCK_FILE = "clock.json"
SAVE_INTERVAL_SECONDS = 5.0


class BudgetClock:
    """Counts time while a driver runs. A resumed run continues from the saved elapsed time.

    Args:
        run_directory: Holds the elapsed time.
        budget_seconds: The total budget.
        start_time: When this driver started, by `time.monotonic`.

    Attributes:
        is_saving: False until the budget is planned, so that a failed start consumes none of it.
    """

    def __init__(self, run_directory: RunDirectory, budget_seconds: float, start_time: float) -> None:
        self._run_directory, self._budget_seconds = run_directory, budget_seconds
        self._origin = start_time - (run_directory.read_json(CLOCK_FILE, dict[str, float]) or {}).get("spent", 0)
        self._last_save_time = -math.inf
        self.is_saving = False

    def get_remaining_seconds(self) -> float:
        """Return the remaining budget, which is negative after an overrun."""
        return self._budget_seconds - (time.monotonic() - self._origin)

    def save_elapsed_time(self) -> None:
        """Write the elapsed time, at most once per `SAVE_INTERVAL_SECONDS`."""
        if self.is_saving and (now := time.monotonic()) - self._last_save_time >= SAVE_INTERVAL_SECONDS:
            self._last_save_time = now
            with contextlib.suppress(OSError):  # The next save may succeed.
                self._run_directory.write_json(CLOCK_FILE, {"spent": round(now - self._origin, 1)}, dict[str, float])
