"""Jobs that are not trials, as Ray tasks or on idle actors: profiling, evaluation and cache clean-up."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from histotune.core.errors import HistotuneError
from histotune.execution.failures import JobFailure, classify_exception, make_study_error
from histotune.execution.resources import Node, ResourceRequest, select_worker_nodes
from histotune.execution.worker import SharedObjectRef, prepare_worker
from histotune.execution.worker_environment import WorkerEnvironment
from histotune.storage import chunk_cache

if TYPE_CHECKING:
    from histotune.execution.executor import JobExecutor


TASK_STARTUP_TIMEOUT_SECONDS = 30


class Job[T](Protocol):
    """Work for one Ray task. It is compared by identity."""

    def run_job(self) -> T:
        """Do the work in a worker, and return the result to the driver."""


def _run_job(
    job: Job[Any], environment: SharedObjectRef[WorkerEnvironment], threads: int
) -> Generator[Any, None, None]:
    yield None  # Tells the driver that the job has a worker.
    with prepare_worker(environment, threads):
        result = job.run_job()
    yield result


def iterate_actor_outcomes[T](
    executor: "JobExecutor", jobs: Sequence[Job[T]], request: ResourceRequest, actors: Sequence[Any]
) -> Generator[tuple[Job[T], T | JobFailure], None, list[Job[T]]]:
    """Run `jobs` on idle `Trainable` actors until one must be retried, and return the jobs that remain."""
    waiting, idle_actors = deque(jobs), list(actors)
    calls: dict[Any, tuple[Job[T], Any]] = {}
    retries: list[Job[T]] = []
    try:
        while calls or (waiting and not retries):
            while waiting and idle_actors and not retries:
                job, actor = waiting.popleft(), idle_actors.pop()
                calls[actor.run_job.options(name=type(job).__name__).remote(job, request.threads)] = job, actor
            ready: list[Any] = ray.wait(list(calls), timeout=1)[0]
            executor.send_heartbeat(None)
            for call in ready:
                job, actor = calls.pop(call)
                idle_actors.append(actor)
                try:
                    outcome: Any = ray.get(call)
                except RayError as error:
                    outcome = classify_exception(error)
                    if executor.retry_policy.should_retry(job, type(job).__name__, request, outcome):
                        retries.append(job)
                        continue
                yield job, outcome
    finally:
        for _, actor in calls.values():  # Tune would wait for the job before it stops the actor.
            ray.kill(actor)
    return [*retries, *waiting]


def iterate_outcomes[T](
    executor: "JobExecutor", jobs: Sequence[Job[T]], request: ResourceRequest, reuse_workers: bool
) -> Iterator[tuple[Job[T], T | JobFailure]]:
    """Run `jobs` as tasks. See `JobExecutor.iterate_outcomes`."""
    # A process keeps the first GPU that it has used, so it can be reused only where there is no other.
    reuse_workers = reuse_workers and all(node.gpus <= 1 for node in executor.list_nodes())
    task = ray.remote(max_calls=0 if reuse_workers else 1, max_retries=0)(_run_job)
    policy = executor.retry_policy
    streams: dict[Any, Job[T]] = {}
    started: set[Any] = set()

    def submit_job(job: Job[T]) -> None:
        current = policy.get_request(job, request)
        options = {"name": type(job).__name__, "num_cpus": current.cpus, "num_gpus": current.gpus}
        streams[task.options(**options).remote(job, executor.shared_environment, current.threads)] = job

    try:
        for job in jobs:
            submit_job(job)
        while streams:
            ready: list[Any] = ray.wait(list(streams), timeout=1)[0]
            executor.send_heartbeat(None if started & streams.keys() else request)
            for stream in ready:
                try:
                    outcome: Any = ray.get(next(stream))
                except RayError as error:
                    outcome = classify_exception(error)
                if outcome is None and stream not in started:
                    started.add(stream)
                    continue
                job = streams.pop(stream)
                if isinstance(outcome, JobFailure) and policy.should_retry(job, type(job).__name__, request, outcome):
                    submit_job(job)
                else:
                    yield job, outcome
    finally:
        for stream in streams:
            ray.cancel(stream, force=True)


def _call_on_nodes(
    executor: "JobExecutor", nodes: Sequence[Node], function: Callable[[WorkerEnvironment], None]
) -> list[Any]:
    """Start a quick function on each of `nodes`, and return the references of the calls."""

    def call_function(shared: SharedObjectRef[WorkerEnvironment]) -> None:
        (environment := shared.get_value()).apply_variables()
        function(environment)

    task = ray.remote(num_cpus=0, max_retries=0)(call_function)
    return [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(
            executor.shared_environment
        )
        for node in nodes
    ]


def check_nodes(executor: "JobExecutor", timeout_seconds: float) -> None:
    """Stop the study if a node cannot reach the run directory or the tiles. Each job repeats this check."""
    calls = _call_on_nodes(executor, select_worker_nodes(executor.list_nodes()), WorkerEnvironment.check_storage_access)
    for call in ray.wait(calls, num_returns=len(calls), timeout=timeout_seconds)[0]:
        with contextlib.suppress(RayError):  # A node may die. If no worker can start, the first job reports it.
            try:
                ray.get(call)
            except RayTaskError as error:
                if isinstance(error.cause, HistotuneError):
                    raise make_study_error(classify_exception(error)) from None


def remove_trunk_caches(
    executor: "JobExecutor", nodes: Sequence[Node], keys: Collection[str], timeout_seconds: float
) -> None:
    """See `JobExecutor.release_trunk_caches`. Without a timeout, this returns at once."""
    calls = _call_on_nodes(executor, nodes, lambda _: chunk_cache.remove_caches(keys, timeout_seconds))
    if calls and timeout_seconds:
        ray.wait(calls, num_returns=len(calls), timeout=timeout_seconds + TASK_STARTUP_TIMEOUT_SECONDS)
