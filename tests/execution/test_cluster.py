"""Which cluster a study uses, and the size of the one that it starts."""

import json
import os
import socket
import subprocess
import sys

import pytest

from histotune.core.errors import InputError
from histotune.execution import cluster
from histotune.execution.allocation import count_allocated_cpus, get_allocated_memory_bytes

DRIVER = """
import json, os, ray
from histotune.execution.cluster import connect_to_cluster, list_nodes
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
with connect_to_cluster():
    (node,) = list_nodes()
    print(json.dumps([node.cpus, node.memory, ray.get(ray.remote(lambda: os.nice(0)).remote()) - os.nice(0)]))
"""


def test_a_private_cluster_keeps_to_its_allocation_and_accepts_a_long_temporary_directory(tmp_path):
    (temporary_directory := tmp_path / ("scratch" * 10)).mkdir()
    variables = {"TMPDIR": str(temporary_directory), "SLURM_MEM_PER_NODE": "2048", "RAY_ADDRESS": "local"}
    process = subprocess.run(
        [sys.executable, "-c", DRIVER], env=os.environ | variables, capture_output=True, timeout=150
    )
    assert process.returncode == 0, process.stderr.decode()
    assert json.loads(process.stdout) == [1, int(cluster.TRIAL_MEMORY_FRACTION * 2**31), 0]


def test_slurm_variables_limit_the_cpus_and_the_memory(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert count_allocated_cpus() is None
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert (count_allocated_cpus(), get_allocated_memory_bytes()) == (8, 800 * 2**20)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert count_allocated_cpus() == 4


def test_the_address_file_counts_only_while_its_cluster_is_up(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert cluster._find_cluster_address() is None
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / "ray/ray_current_cluster").write_text(address := f"127.0.0.1:{server.getsockname()[1]}")
        assert cluster._find_cluster_address() == address
    assert cluster._find_cluster_address() is None


def test_a_ray_client_address_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    with pytest.raises(InputError, match="ray job submit"), cluster.connect_to_cluster():
        pass
