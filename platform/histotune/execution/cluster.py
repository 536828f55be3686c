"""Joins a running Ray cluster, or starts a private one that makes no network connection."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from histotune.core.errors import HistotuneError, InputError, summarize_exception
from histotune.execution.allocation import count_allocated_cpus, get_allocated_memory_bytes
from histotune.execution.ray_private import restrict_to_loopback
from histotune.execution.resources import MAX_PENDING_TRIALS, Node

_DRIVER_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The newer output ignores `verbose=0`.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Otherwise a call after the shutdown would start a cluster.
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # Otherwise a job that sets one of the workers' variables is refused.
    "RAY_USAGE_STATS_ENABLED": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler makes an interrupted `fit()` return as if it had finished.
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # The run directory holds the state, not Tune's snapshots.
    "TUNE_MAX_PENDING_TRIALS_PG": str(MAX_PENDING_TRIALS),  # A custom searcher's default is 1.
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
}
_PRIVATE_CLUSTER_ENVIRONMENT = {
    # One token per process, because Ray keeps the first that it reads, also for a later study in the same notebook.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # A prestarted worker lacks the runtime environment that trials need, and would outlive a killed driver.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any other process on the machine starves the trials.
}
MALLOC_ENVIRONMENT = {
    # Otherwise glibc returns each large tensor to the system, and every page of the next one costs a page fault.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_TOP_PAD_": str(2**26),
}
TRIAL_MEMORY_FRACTION = 0.7
"""The fraction of the machine's memory that Ray offers when it is idle."""
MAX_TEMPORARY_DIRECTORY_BYTES = 38
"""Ray appends up to 69 bytes to it for a Unix socket, whose path is limited to 107."""


@contextlib.contextmanager
def _set_environment(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _get_temporary_directory() -> str:
    return os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"


def _find_cluster_address() -> str | None:
    """`ray.init("auto")` would also join another study's private cluster, and retry a stale address for minutes."""
    if address := os.environ.get("RAY_ADDRESS"):
        if address.startswith("ray://"):
            raise InputError(
                f"RAY_ADDRESS={address} is a Ray Client address, but a study's driver must run on the cluster. "
                "Use `ray job submit --address http://HEAD:8265`."
            )
        return None if address == "local" else address
    with contextlib.suppress(OSError, ValueError):  # `ray start` writes this file, which outlives the cluster.
        address = Path(_get_temporary_directory(), "ray/ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5):
            return address
    return None


def _get_worker_variables() -> dict[str, str]:
    """Return the variables that must be set before a worker imports anything. Secrets go in `WorkerEnvironment`."""
    variables = {name: os.environ[name] for name in ("HISTOTUNE_PRECISION", "HF_HUB_OFFLINE") if name in os.environ}
    for name in ("HISTOTUNE_HOME", "HF_HOME", "HF_HUB_CACHE"):
        if directory := os.environ.get(name):  # A worker has another working directory.
            variables[name] = str(Path(directory).expanduser().absolute())
    return {name: os.environ.get(name, value) for name, value in MALLOC_ENVIRONMENT.items()} | variables


def _start_private_cluster(stack: contextlib.ExitStack, options: dict[str, Any]) -> None:
    import ray
    import torch

    stack.enter_context(_set_environment(_PRIVATE_CLUSTER_ENVIRONMENT))
    stack.enter_context(restrict_to_loopback())
    # Unless this file is in its home directory, a head queries the cloud providers' metadata addresses.
    private_home = stack.enter_context(tempfile.TemporaryDirectory(prefix="histotune-ray-"))
    Path(private_home, "ray_bootstrap_config.yaml").write_text("{}")
    runtime_env = {"env_vars": _get_worker_variables() | {"HOME": str(Path.home())}}
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # Ray also counts unusable GPUs.
    stack.callback(ray.shutdown)
    cpu_count = count_allocated_cpus()
    # Ray would offer the memory that is free at its start, which would make the thread count vary.
    options = options | {"_memory": int(TRIAL_MEMORY_FRACTION * get_allocated_memory_bytes())}
    if len(os.fsencode(_get_temporary_directory())) > MAX_TEMPORARY_DIRECTORY_BYTES:
        stack.enter_context(_set_environment({"RAY_TMPDIR": "/tmp"}))
    with _set_environment({"HOME": private_home}):
        ray.init(
            "local", include_dashboard=False, num_cpus=cpu_count, num_gpus=gpu_count, runtime_env=runtime_env, **options
        )


@contextlib.contextmanager
def connect_to_cluster() -> Iterator[bool]:
    """Connect to Ray for the duration of the block, and yield whether this process started the cluster."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_set_environment(_DRIVER_ENVIRONMENT))
        import ray

        if ray.is_initialized():  # A notebook has connected by itself, and stays connected.
            yield False
            return
        address, sigterm_handler = _find_cluster_address(), signal.getsignal(signal.SIGTERM)
        options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
        try:
            if address:
                stack.callback(ray.shutdown)
                ray.init(address, runtime_env={"env_vars": _get_worker_variables()}, **options)
            else:
                _start_private_cluster(stack, options)
        except SystemExit:  # Raised by the SIGTERM handler that Ray installs.
            raise KeyboardInterrupt from None
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            action = f"join the Ray cluster at {address}" if address else "start Ray"
            raise HistotuneError(f"Cannot {action}: {summarize_exception(error, 300)}.") from error
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handlers would end the study with no status stored.
        yield address is None


def list_nodes() -> list[Node]:
    """Return the live nodes of the connected cluster."""
    import ray

    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return [
        Node(total.get("CPU", 0), total.get("GPU", 0), total.get("memory", 1), node_id)
        for node_id, total in totals.items()
    ]
