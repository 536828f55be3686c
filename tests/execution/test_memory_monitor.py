"""A kill by Ray's memory monitor, which ends Tune's event loop."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow

DRIVER = """
import contextlib, json, os, pathlib, time
from histotune.execution.executor import JobExecutor
from support.execution import FakeStage, describe_worker

def allocate_with_one_cpu():
    if describe_worker()["cpus"] == 1:
        hoard = b"x" * int(os.environ["ALLOCATION_BYTES"])
        time.sleep(600)

def wait_for_retry():
    while not os.path.exists(retried_path):
        time.sleep(0.1)

def log_message(line):
    messages.append(line)
    if line.startswith("Retrying"):
        retried_path.touch()

pathlib.Path("summary.json").write_text("{}")
retried_path = pathlib.Path("retried").absolute()
messages, stage = [], FakeStage({"small": wait_for_retry, "large": allocate_with_one_cpu})
with contextlib.closing(JobExecutor(os.getcwd(), lambda: None, log_message)) as executor:
    executor.run_trials(stage)
print(json.dumps({"cpus": [worker["cpus"] for worker in stage.workers["large"]], "messages": messages}))
"""


def test_the_killed_trial_alone_is_retried_with_more_resources(tmp_path):
    memory = psutil.virtual_memory()
    variables = {
        "RAY_ADDRESS": "local",
        "RAY_memory_usage_threshold": str((memory.total - memory.available + 4e9) / memory.total),
        "ALLOCATION_BYTES": str(6 * 10**9),
        "PYTHONPATH": os.pathsep.join([*sys.path[1:], str(Path(__file__).parents[1])]),
    }
    process = subprocess.run(
        [sys.executable, "-c", DRIVER], env=os.environ | variables, cwd=tmp_path, capture_output=True, timeout=200
    )
    assert process.returncode == 0, process.stderr.decode()
    result = json.loads(process.stdout)
    assert result["cpus"] == [1, 2, 2]
    assert result["messages"][1:] == ["Retrying trial large with 2 CPUs. Out of memory: Ray killed the worker."]
