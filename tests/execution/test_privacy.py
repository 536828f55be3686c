"""The Ray that a study starts, on a machine that has a second interface and a route out that leads nowhere."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support.loopback import NAMESPACE_COMMAND

SECOND_INTERFACE_SCRIPT = """
ip link add outer type veth peer name nowhere && ip address add 192.0.2.7/24 dev outer &&
ip link set outer up && ip link set nowhere up && ip route add default via 192.0.2.1 && "$@"
"""
STUDY = """
import contextlib, json, os, pathlib, psutil
import ray  # As in a notebook, before histotune can set a variable that Ray reads on import.
from histotune.execution.executor import JobExecutor
from support.execution import FakeStage

def record_listeners(stage, record):
    sockets = [item for item in psutil.net_connections() if item.status in ("LISTEN", "NONE") and item.laddr]
    observed.update(addresses=[item.laddr.ip for item in sockets], home=record.hardware["home"])

pathlib.Path("summary.json").write_text("{}")
observed = {}
with contextlib.closing(JobExecutor(os.getcwd(), lambda: None, lambda line: None)) as executor:
    executor.run_trials(FakeStage({"a": os.getpid}, record_listeners))
    children = psutil.Process().children(recursive=True)
surviving = [child.name() for child in psutil.wait_procs(children, 10)[1] if child.status() != "zombie"]
print(json.dumps(observed | {"surviving": surviving}))
"""
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_our_ray_stays_on_loopback_and_ends_with_the_study(tmp_path):
    namespace = [*NAMESPACE_COMMAND, "sh", "-c", SECOND_INTERFACE_SCRIPT, "-"]
    if not all(map(shutil.which, ("unshare", "ip", "strace"))) or subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("needs root, unshare, ip and strace")
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", "calls"]
    # The test sets nothing that keeps Ray quiet: that is the product's job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    process = subprocess.run(
        [*namespace, *trace, sys.executable, "-c", STUDY],
        env=environment | {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert process.returncode == 0, process.stderr
    observed = json.loads(process.stdout)
    assert len(observed["addresses"]) > 3
    assert set(observed["addresses"]) <= LOOPBACK
    destinations = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text()))
    assert destinations
    assert destinations <= LOOPBACK
    assert (observed["home"], observed["surviving"]) == (str(tmp_path), [])
    assert not (tmp_path / ".ray").exists()


def test_ray_still_has_the_private_constant_that_keeps_it_on_loopback(monkeypatch):
    from ray._private import ray_constants, services

    from histotune.execution.ray_private import restrict_to_loopback

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with restrict_to_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER
