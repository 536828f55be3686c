"""Keeps MLflow up to date while a study runs.

The sync runs in a subprocess, which shares no GIL, logging or environment with the driver, and can be killed during a
request that hangs.
"""

import contextlib
import math
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

from histotune.storage.run_directory import RunDirectory

STARTUP_TIMEOUT_SECONDS = 120.0
"""Time allowed for importing MLflow and creating its database on a busy machine."""
STALL_TIMEOUT_SECONDS = 6.0
"""Time without a heartbeat after which a study that has ended stops waiting for the final update."""
INTERRUPT_TIMEOUT_SECONDS = 3.0
"""Total time that a study waits for the final update after Ctrl-C."""
NOTICE_DELAY_SECONDS = 20.0
"""Time after which a study that waits for the final update says so."""


class _SyncProcess:
    """Driver-side handle of `sync_process`. A reader thread passes each error message to `on_error`."""

    def __init__(self, directory: RunDirectory, on_error: Callable[[str], None]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "histotune.tracking.sync_process", directory.location, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # It must survive Ctrl-C to report the interruption to MLflow.
        )
        self._heartbeat_deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        self._reader = threading.Thread(target=self._read_messages, args=(on_error,), daemon=True)
        self._reader.start()

    def _read_messages(self, on_error: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._heartbeat_deadline = time.monotonic() + STALL_TIMEOUT_SECONDS
                if message := line.decode().strip():
                    on_error(message)

    def finish_sync(self, timeout_seconds: float) -> bool:
        """Request the final update and wait while heartbeats arrive. Return whether MLflow is up to date."""
        assert self._process.stdin
        start = time.monotonic()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        while self._process.poll() is None and time.monotonic() < min(
            start + timeout_seconds, max(self._heartbeat_deadline, start + STALL_TIMEOUT_SECONDS)
        ):
            time.sleep(0.02)
        return self._process.poll() == 0

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._reader.join(1)


@contextlib.contextmanager
def sync_in_background(
    directory: RunDirectory, warn: Callable[[str], None], log_message: Callable[[str], None] = lambda message: None
) -> Iterator[None]:
    """Mirror `directory` to MLflow until the block exits, without raising or printing.

    The block must include the study's last write of its summary: a status that is still `running` on exit is mirrored
    as KILLED. If the sync fails or is incomplete, `warn` is called once, possibly from another thread. If the
    final update takes long, as the upload of a large model does, `log_message` is called once from another thread.
    """
    warned, command = threading.Lock(), f"histotune sync {shlex.quote(directory.location)}"

    def warn_once(reason: str) -> None:
        if warned.acquire(blocking=False):
            with contextlib.suppress(Exception):
                warn(f"{reason} No results are lost. To retry later: {command}")

    try:
        process = _SyncProcess(directory, warn_once)
    except OSError as error:
        warn_once(f"Cannot start the MLflow sync process: {error.strerror}.")
        process = None
    timeout_seconds = math.inf
    try:
        yield
    except KeyboardInterrupt:
        timeout_seconds = INTERRUPT_TIMEOUT_SECONDS
        raise
    finally:
        if process:
            message = f"Waiting for the upload to MLflow. To finish it later, press Ctrl-C and run: {command}"
            notice = threading.Timer(NOTICE_DELAY_SECONDS, log_message, [message])
            with contextlib.closing(process), contextlib.ExitStack() as stack:
                stack.callback(notice.cancel)
                notice.start()
                is_incomplete = _has_summary(directory) and not process.finish_sync(timeout_seconds)
            if is_incomplete:
                warn_once("MLflow is not up to date with this run.")


def _has_summary(directory: RunDirectory) -> bool:
    """Return whether `summary.json` exists, assuming that it does if the directory is unreadable."""
    with contextlib.suppress(Exception):
        return directory.read_file("summary.json") is not None
    return True
