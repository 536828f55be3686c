"""The subprocess of `sync_in_background`: `python -m histotune.tracking.sync_process RUN DRIVER_PID`.

It updates MLflow periodically, and a final time after it reads a byte from stdin. On stdout it writes an empty line as
a heartbeat after each unit of work, and a line of text for each error. It exits with 0 if MLflow is up to date.
"""

import itertools
import os
import sys
import threading
import time

from histotune.core.errors import HistotuneError
from histotune.storage.run_directory import RunDirectory
from histotune.tracking import server
from histotune.tracking.mirror import Mirror

UPDATE_INTERVAL_SECONDS = 3.0
RETRY_INTERVAL_SECONDS = 10.0
UPDATES_PER_ARTIFACT_UPLOAD = 10
"""Artifacts are uploaded less often than metrics, because they are large and change with every trial."""


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.25)
    os._exit(1)


def main(location: str, driver_pid: int) -> int:
    """Mirror the run directory at `location` until the driver requests a final update. Return the exit status."""
    driver_fd = os.dup(1)
    os.dup2(2, 1)  # Redirect libraries' output to stderr, so that the driver does not read it as an error.
    stop_requested = threading.Event()

    def notify_driver(message: str = "") -> None:
        os.write(driver_fd, f"{' '.join(message.split())}\n".encode(errors="replace"))

    def wait_for_stop_request() -> None:
        os.read(0, 1)
        stop_requested.set()

    threading.Thread(target=_exit_with_parent, args=(driver_pid,), daemon=True).start()
    threading.Thread(target=wait_for_stop_request, daemon=True).start()
    directory = RunDirectory(location)
    mirror = Mirror(directory, notify_driver)
    for update_index in itertools.count():
        is_final, delay_seconds = stop_requested.is_set(), UPDATE_INTERVAL_SECONDS
        try:
            if update_index == 0:
                with server.translate_mlflow_errors():
                    server.initialize_mlflow()
                notify_driver()
            if "summary.json" in directory.list_names():
                upload_artifacts = is_final or update_index % UPDATES_PER_ARTIFACT_UPLOAD == 0
                mirror.send_updates(driver_exited=is_final, upload_artifacts=upload_artifacts)
            if is_final:
                return 0
        except (HistotuneError, OSError) as error:
            notify_driver(str(error))
            if is_final:
                break
            delay_seconds = RETRY_INTERVAL_SECONDS
        stop_requested.wait(delay_seconds)
    return 1


if __name__ == "__main__":
    # Skip interpreter shutdown: the driver is waiting, and there is nothing to flush.
    os._exit(main(sys.argv[1], int(sys.argv[2])))
