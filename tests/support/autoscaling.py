"""Runs stages under Ray's own autoscaler, with its fake multi-node provider, and prints the node counts as JSON.

`ray.cluster_utils.AutoscalingCluster` would end every Ray process on the machine, so this starts the head itself. The
provider's nodes listen on the machine's address, so run it in a network namespace that has only loopback.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
import types

import ray
from ray.autoscaler._private.fake_multi_node import node_provider

from histotune.execution.executor import JobExecutor
from histotune.execution.resources import ResourceRequest
from support.execution import ONE_CPU, FakeJob, FakeStage
from support.loopback import LoopbackCluster
from support.waiting import wait_until

MAX_WORKERS = 3
TRIAL_COUNT = 70


def count_workers():
    return sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())


def run_stage(directory):
    """Run more trials than the cluster can hold. None ends before the file `release` exists."""

    def wait_for_release():
        while not os.access(f"{directory}/release", os.F_OK):
            time.sleep(0.1)

    stage = FakeStage(dict.fromkeys(map(str, range(TRIAL_COUNT)), wait_for_release), request=ResourceRequest(2, 0, 1))
    with contextlib.closing(JobExecutor(directory, lambda: None, lambda line: None)) as executor:
        executor.run_trials(stage)
    assert [len(workers) for workers in stage.workers.values()] == [2] * TRIAL_COUNT


def size_trials(directory):
    """Return the GPU fraction of a trial in stages of several sizes, on a cluster that starts with one worker."""
    with contextlib.closing(JobExecutor(directory, lambda: None, lambda line: None)) as executor:
        executor.run_jobs([FakeJob()], ONE_CPU)
        executor.worker_hardware = types.SimpleNamespace(gpu_memory_bytes=1e9)
        assert count_workers() == 1
        return [executor.compute_resource_request(count, 1).gpus for count in (2, 2 * MAX_WORKERS, MAX_WORKERS)]


def observe_driver(directory, is_killed):
    driver = subprocess.Popen([sys.executable, "-m", "support.autoscaling", directory])
    counts = [count_workers()]
    wait_until(lambda: count_workers() >= MAX_WORKERS or driver.poll() is not None, "the scale-up", 180)
    counts.append(count_workers())
    driver.kill() if is_killed else (directory / "release").touch()
    status = driver.wait(180)
    wait_until(lambda: count_workers() == 0, "the scale-down", 180)
    return {"workers": [*counts, count_workers()], "status": status}


def main():
    resources = {"CPU": 2, "GPU": 1, "object_store_memory": 80_000_000}
    # As an external provider, because Ray's wheel lacks the defaults file of the type "fake_multinode".
    provider = {"type": "external", "module": f"{node_provider.__name__}.FakeMultiNodeProvider"}
    provider |= dict.fromkeys(("launch_multiple", "use_node_id_as_ip", "disable_node_updaters"), True)
    provider |= {"disable_launch_config_check": True, "head_node_id": node_provider.FAKE_HEAD_NODE_ID}
    config = {
        "cluster_name": "test",
        "max_workers": MAX_WORKERS,
        "idle_timeout_minutes": 0.1,
        "provider": provider,
        "head_node_type": "ray.head.default",
        "cluster_synced_files": [],
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "cpu": {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": MAX_WORKERS},
        },
        **{key: {} for key in ("auth", "file_mounts")},
        **{f"{name}_commands": [] for name in ("setup", "head_setup", "worker_setup", "initialization")},
        **{f"{name}_start_ray_commands": [] for name in ("head", "worker")},
    }
    with LoopbackCluster() as cluster:
        (cluster.directory / "summary.json").write_text("{}")
        provider["gcs_address"] = cluster.address
        (cluster.directory / "autoscaler.json").write_text(json.dumps(config))
        log_paths = cluster.directory / "head.log", cluster.directory / "ray/session_latest/logs/monitor.log"
        cluster.callback(lambda: print(*(path.read_text()[-3000:] for path in log_paths), file=sys.stderr))
        cluster.start_head(
            "--autoscaling-config=autoscaler.json",
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            RAY_FAKE_CLUSTER="1",
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=node_provider.FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=node_provider.FAKE_HEAD_NODE_ID,
        )
        os.environ.update(cluster.environment, RAY_ADDRESS=cluster.address)
        ray.init(log_to_driver=False)
        results = [observe_driver(cluster.directory, is_killed) for is_killed in (True, False)]
        results.append(size_trials(str(cluster.directory)))
        ray.shutdown()
    print(json.dumps(results))


if __name__ == "__main__":
    run_stage(sys.argv[1]) if sys.argv[1:] else main()
