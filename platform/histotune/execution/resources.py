"""The resources of one trial. They follow from a fixed rule, so that timings never change a result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

MAX_PENDING_TRIALS = 200
"""The largest demand that an autoscaler sees."""
MAX_THREADS = 16
MAX_TRIALS_PER_GPU = 4
THREAD_SCALING_EXPONENT = 0.8
"""A trial's speed is assumed to grow with this power of its thread count."""


@dataclass(frozen=True)
class Node:
    """The total resources of a Ray node."""

    cpus: float
    gpus: float
    memory: float
    id: str = ""


@dataclass(frozen=True)
class ResourceRequest:
    """The CPUs, GPU fraction and torch threads of a job."""

    cpus: int
    gpus: float
    threads: int
    """Unchanged when a request is enlarged, because the thread count affects the result's last bits."""
    memory_bytes: int = 0
    """Host memory, if the job needs more than the share of a node that its CPUs or GPUs stand for.

    Otherwise it is not requested, because an autoscaler launches no node type that does not declare its memory.
    """
    min_gpus: float = field(default=0, compare=False)
    """The fraction of a GPU that the job's memory needs. `gpus` is larger if few jobs run at once."""

    def to_bundle(self) -> dict[str, float]:
        """Return the request as a bundle of a Ray placement group."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory_bytes}
        return {name: amount for name, amount in amounts.items() if amount}


def select_worker_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes that run trials: those with GPUs if there are any, and otherwise those with CPUs."""
    return [node for node in nodes if node.gpus and node.cpus] or [node for node in nodes if node.cpus]


def count_useful_nodes(template: Node, concurrency: int) -> int:
    """Return how many nodes like `template` give each of `concurrency` trials the request of a lone trial."""
    trials_per_node = max(1, template.gpus or template.cpus // MAX_THREADS)
    return math.ceil(min(concurrency, MAX_PENDING_TRIALS) / trials_per_node)


def count_slots(nodes: Sequence[Node], request: ResourceRequest) -> int:
    """Return how many jobs with `request` fit on `nodes` at once."""
    demands = request.cpus, request.gpus, request.memory_bytes
    return sum(
        int(min(total / demand for total, demand in zip((n.cpus, n.gpus, n.memory), demands, strict=True) if demand))
        for n in nodes
    )


def describe_resources(items: Sequence[Node | ResourceRequest]) -> str:
    """Return the total of `items` as text, such as "4 CPUs and 1 GPU"."""
    totals = {"CPU": sum(item.cpus for item in items), "GPU": sum(item.gpus for item in items)}
    return " and ".join(f"{n:g} {name}{'s' * (n != 1)}" for name, n in totals.items() if n or name == "CPU")


def compute_resource_request(
    nodes: Sequence[Node],
    concurrency: int,
    memory_bytes: float,
    gpu_memory_bytes: float,
    threads: int | None = None,
    host_memory_bytes: float = 0,
) -> ResourceRequest:
    """Return the request of each of `concurrency` trials: one core each for many trials, and many cores for few.

    Args:
        nodes: The cluster.
        concurrency: The number of trials that can run at once.
        memory_bytes: The estimated peak memory of a trial.
        gpu_memory_bytes: The memory of one GPU.
        threads: The thread count from before a resume, which is kept if the nodes have the cores.
        host_memory_bytes: The part of `memory_bytes` that a trial on a GPU needs on the host.
    """
    workers = select_worker_nodes(nodes) or [Node(1, 0, memory_bytes)]
    if gpu_count := sum(node.gpus for node in workers):
        cpus_per_gpu = min(node.cpus / node.gpus for node in workers)
        # The estimate holds for the GPU and for the host, where a trial keeps its checkpoint's tensors.
        host_share_bytes = min(node.memory / node.gpus for node in workers)
        memory_per_gpu = min(gpu_memory_bytes, host_share_bytes)
        limits = memory_per_gpu / memory_bytes, math.ceil(concurrency / gpu_count), cpus_per_gpu, MAX_TRIALS_PER_GPU
        host_memory_bytes = min(host_memory_bytes, *(node.memory for node in workers))
        requested_bytes = int(host_memory_bytes) if host_memory_bytes > host_share_bytes else 0
        gpus = math.floor(100 / max(1, int(min(limits)))) / 100
        return ResourceRequest(1, gpus, 1, requested_bytes, min(gpus, memory_bytes / memory_per_gpu))
    cpus_for_speed = threads or min(sum(node.cpus for node in workers) // concurrency, MAX_THREADS)
    # Memory is claimed as cores, so that trials of different sizes can reuse one actor.
    cpus_for_memory = max(math.ceil(memory_bytes * node.cpus / node.memory) for node in workers)
    cpus = max(1, int(min(max(cpus_for_speed, cpus_for_memory), *(node.cpus for node in workers))))
    return ResourceRequest(cpus, 0, min(cpus, threads or MAX_THREADS))


def balance_request(nodes: Sequence[Node], request: ResourceRequest, trial_count: int) -> ResourceRequest:
    """Return twice the cores if that shortens `trial_count` independent trials by a tenth, and otherwise `request`.

    That is so if the last trials would leave many cores idle, as the third of three does on two cores. A running trial
    cannot take them over, because the thread count changes its gradients in their last bits.
    """
    doubled = replace(request, cpus=2 * request.cpus, threads=2 * request.threads)
    if request.gpus or doubled.threads > MAX_THREADS or not count_slots(nodes, doubled):
        return request
    current, candidate = (
        math.ceil(trial_count / count_slots(nodes, option)) / option.threads**THREAD_SCALING_EXPONENT
        for option in (request, doubled)
    )
    return doubled if candidate < 0.9 * current else request


def enlarge_request(nodes: Sequence[Node], request: ResourceRequest) -> ResourceRequest:
    """Return twice the request, limited to one GPU or one node."""
    max_cpus = max((int(node.cpus / (node.gpus or 1)) for node in select_worker_nodes(nodes)), default=1)
    gpus = 2 * request.gpus if request.gpus <= 0.25 else 1  # Above half a GPU, no other trial fits beside it.
    return replace(request, cpus=max(request.cpus, min(2 * request.cpus, max_cpus)), gpus=gpus)


def can_substitute(nodes: Sequence[Node], existing: ResourceRequest, request: ResourceRequest, job_count: int) -> bool:
    """Return whether workers with the `existing` resources run `job_count` jobs as `request` would.

    Where there is only one GPU, its fraction matters only for the memory and for the number of jobs at once.
    """
    if existing == request:
        return True
    return (
        sum(node.gpus for node in nodes) == 1
        and replace(existing, gpus=request.gpus) == request
        and 0 < request.min_gpus <= existing.gpus
        and min(job_count, count_slots(nodes, existing)) == min(job_count, count_slots(nodes, request))
    )
