"""Classifies the failures of jobs, and decides whether and with which resources a job is retried."""

import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ray.exceptions import ActorDiedError, RayError, RayTaskError

from histotune.core.errors import HistotuneError, InputError, summarize_exception
from histotune.data.cache import DiskFullError
from histotune.execution.resources import Node, ResourceRequest, describe_resources, enlarge_request
from histotune.execution.worker_environment import UnreachableError
from histotune.storage.files import is_disk_full_error

MAX_RETRIES = 3
"""Maximum consecutive retries of a job with the same resources. The count resets when the job reports a result."""
MAX_MESSAGE_LENGTH = 500
RAY_OUT_OF_MEMORY_TEXT = "low on memory"
"""Ray's memory monitor reports a kill with this text, in more than one exception type."""


@dataclass(frozen=True)
class JobFailure:
    """Why a job failed."""

    kind: Literal["error", "memory", "lost", "cluster", "disk", "unreachable"]
    """The last three would fail any job. `cluster` is a worker that cannot start or lacks a file."""
    message: str
    details: str = ""


class JobError(Exception):
    """Carries a `JobFailure`, its only argument. Pickling the original exception would drop its chain of causes."""

    def __str__(self) -> str:
        return f"{self.args[0].message}.\n\n{self.args[0].details}"


def classify_exception(error: BaseException) -> JobFailure:
    """Classify an exception that a job raised, or that Ray raised for its worker."""
    if isinstance(error, RayTaskError):
        return classify_exception(error.cause)
    if isinstance(error, JobError):
        failure: JobFailure = error.args[0]
        return failure
    details, message = "".join(traceback.format_exception(error)), summarize_exception(error, MAX_MESSAGE_LENGTH)
    if isinstance(error, RayError):
        if RAY_OUT_OF_MEMORY_TEXT in details:
            return JobFailure("memory", "Out of memory: Ray killed the worker", details)
        if isinstance(error, ActorDiedError) and error.actor_init_failed:
            return make_startup_failure(details)
        if not any(text in details for text in ("ModuleNotFoundError", "ImportError")):
            return JobFailure("lost", "The worker died, or ran out of memory", details)
        return make_startup_failure(details)
    if isinstance(error, MemoryError) or any(text in message for text in ("out of memory", "allocate memory")):
        return JobFailure("memory", f"Out of memory: {message}", details)
    if isinstance(error, DiskFullError) or is_disk_full_error(error):
        return JobFailure("disk", message, details)
    if isinstance(error, UnreachableError):
        return JobFailure("unreachable", message, details)
    if isinstance(error, OSError | HistotuneError):  # The driver has checked the weights and tiles, so it is the node.
        return JobFailure("cluster", message, details)
    # After a CUDA error or an invalidated graph capture, the job needs a new process.
    kind: Literal["lost", "error"] = (
        "lost" if message.startswith("CUDA error") or "graph capture" in message else "error"
    )
    return JobFailure(kind, f"{type(error).__name__}: {message}", details)


def make_startup_failure(details: str) -> JobFailure:
    """Return the failure of a worker that died before it received its job, given Ray's description."""
    lines = details.strip().splitlines() or ["Ray gave no cause"]
    cause = next((line for line in reversed(lines) if "Error: " in line), lines[0]).strip()[:MAX_MESSAGE_LENGTH]
    hint = "Every node needs free memory, this histotune, and the same Python and Ray"
    return JobFailure("cluster", f"A worker cannot start ({cause}). {hint}", details)


def make_study_error(failure: JobFailure) -> HistotuneError:
    """Return the error that stops the study. Continuing would select among the trials that escaped the failure."""
    if failure.kind == "unreachable":
        return InputError(f"{failure.message}.")
    if failure.kind == "disk":
        return HistotuneError(f"The disk is full. {failure.message}. Free some space, then the same command resumes.")
    return HistotuneError(f"{failure.message}. Fix that, then the same command resumes.")


class RetryPolicy:
    """Counts each job's consecutive failures, and keeps the resources of those that needed more."""

    def __init__(self, list_nodes: Callable[[], Sequence[Node]], log_message: Callable[[str], None]) -> None:
        self._list_nodes, self._log_message = list_nodes, log_message
        self._failure_counts: Counter[object] = Counter()
        self._enlarged: dict[object, ResourceRequest] = {}
        self._nodes = set(list_nodes())

    def get_request(self, key: object, initial: ResourceRequest) -> ResourceRequest:
        """Return the resources for the next attempt of the job `key`."""
        return self._enlarged.get(key, initial)

    def record_progress(self, key: object) -> None:
        """Reset the failure count of a job that has reported a result."""
        self._failure_counts.pop(key, None)

    def should_retry(self, key: object, name: str, initial: ResourceRequest, failure: JobFailure) -> bool:
        """Record a failure, and return whether the job is retried.

        Raises:
            HistotuneError: If the failure would fail any job.
        """
        if failure.kind == "error":
            return False
        self._failure_counts[key] += 1
        failure_count, request, nodes = self._failure_counts[key], self.get_request(key, initial), self._list_nodes()
        node_was_lost, self._nodes = not self._nodes <= set(nodes), set(nodes)
        if failure.kind in ("disk", "unreachable") or (failure.kind == "cluster" and failure_count > MAX_RETRIES):
            raise make_study_error(failure)
        # The kernel's out-of-memory kill is indistinguishable from any other death of a worker.
        if failure.kind == "memory" or (failure.kind == "lost" and failure_count > 1):
            self._enlarged[key] = enlarge_request(nodes, request)
        if self.get_request(key, initial) == request and failure_count > (
            1 if failure.kind == "memory" else MAX_RETRIES
        ):
            if failure.kind == "lost" and node_was_lost:
                raise HistotuneError(
                    f"{name} failed {failure_count} consecutive times, the last time because a Ray node died. "
                    "The same command resumes."
                )
            return False
        resources = describe_resources([self.get_request(key, initial)])
        self._log_message(f"Retrying {name} with {resources}. {failure.message}.")
        return True
