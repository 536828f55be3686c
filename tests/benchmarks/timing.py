"""Wall-clock time, CPU time and peak memory of a command and its descendant processes."""

import contextlib
import os
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.loopback import kill_process_tree, list_process_tree

REPOSITORY_ROOT = Path(__file__).absolute().parents[2]
SAMPLING_INTERVAL_SECONDS = 0.5
_REMOVED_VARIABLE_PREFIXES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_", "MLFLOW_TRACKING_URI", "HISTOTUNE_CACHE")


class CommandError(Exception):
    """A benchmarked command failed or timed out."""


@dataclass
class Timing:
    """Resource usage of a process tree. CPU time and memory are sampled every `SAMPLING_INTERVAL_SECONDS`."""

    start_time: float
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_bytes: int = 0


def get_private_memory_bytes(process):
    """Return the resident memory of a `psutil.Process`, excluding mapped files on Linux."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _sample_usage(pid, timing, finished):
    cpu_seconds_by_pid = {}
    while not finished.wait(SAMPLING_INTERVAL_SECONDS):
        memory_bytes = 0
        for process in list_process_tree(pid):
            with contextlib.suppress(psutil.Error), process.oneshot():
                memory_bytes += get_private_memory_bytes(process)
                cpu_seconds_by_pid[process.pid] = sum(process.cpu_times()[:2])
        timing.peak_bytes = max(timing.peak_bytes, memory_bytes)
        timing.cpu_seconds = sum(cpu_seconds_by_pid.values())


def time_command(command, home_directory, timeout_seconds, checkout=REPOSITORY_ROOT):
    """Run `command` on all cores, isolated from the caller's Ray and MLflow servers, and return its `Timing`.

    Args:
        command: The program and its arguments.
        home_directory: The command's HISTOTUNE_HOME. Its output goes to `output.log` there.
        timeout_seconds: Time after which the process tree is killed.
        checkout: The source tree from which the command imports histotune.

    Raises:
        CommandError: The command timed out, or its exit status is not 0.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_REMOVED_VARIABLE_PREFIXES)}
    import_path = os.pathsep.join([str(checkout / "platform"), str(REPOSITORY_ROOT / "tests")])
    environment |= {"HISTOTUNE_HOME": str(home_directory), "RAY_ADDRESS": "local", "PYTHONPATH": import_path}
    home_directory.mkdir(parents=True, exist_ok=True)
    log_path, finished = home_directory / "output.log", threading.Event()
    with log_path.open("wb") as log_file:
        timing, start = Timing(time.time()), time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=log_file, stderr=log_file)
        threading.Thread(target=_sample_usage, args=(process.pid, timing, finished), daemon=True).start()
        # Popen.wait polls if it has a timeout, which would add to the measured time.
        watchdog = threading.Timer(timeout_seconds, kill_process_tree, [process])
        watchdog.start()
        try:
            exit_status = process.wait()
        finally:
            timing.seconds = time.perf_counter() - start
            watchdog.cancel()
            finished.set()
    if exit_status:
        timed_out = timing.seconds >= timeout_seconds
        reason = f"timed out after {timeout_seconds:g} s" if timed_out else f"exit status {exit_status}"
        raise CommandError(f"{reason}. End of its output:\n{log_path.read_text(errors='replace')[-3000:]}")
    return timing
