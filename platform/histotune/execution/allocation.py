"""The part of this machine that a container or a SLURM job may use. Ray alone would take the whole machine."""

import os
from pathlib import Path

import psutil

from histotune.data.readers.images import count_cpus

_CGROUP_MEMORY_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _read_integer_variable(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def count_allocated_cpus() -> int | None:
    """Return the limit of the affinity mask and of SLURM, or None to let Ray apply a container's CPU quota."""
    slurm_count = _read_integer_variable("SLURM_CPUS_PER_TASK") or _read_integer_variable("SLURM_CPUS_ON_NODE")
    cpu_count = min(filter(None, (count_cpus(), slurm_count)))
    return None if cpu_count == os.cpu_count() else cpu_count


def get_allocated_memory_bytes() -> int:
    """Return the smallest of the machine's, the container's and the SLURM job's memory."""
    cgroup_limits = [path.read_text().strip() for path in _CGROUP_MEMORY_LIMITS if path.exists()]
    slurm_mebibytes = _read_integer_variable("SLURM_MEM_PER_NODE") or (
        _read_integer_variable("SLURM_MEM_PER_CPU") * _read_integer_variable("SLURM_CPUS_ON_NODE")
    )
    limits = psutil.virtual_memory().total, slurm_mebibytes * 2**20, *map(int, filter(str.isdecimal, cgroup_limits))
    return int(min(filter(None, limits)))
