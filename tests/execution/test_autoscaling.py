"""Pending trials as the demand of Ray's own autoscaler."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from support.loopback import NAMESPACE_COMMAND

pytestmark = pytest.mark.slow


def test_the_cluster_grows_from_no_workers_to_its_maximum_and_shrinks_when_the_driver_ends():
    if not all(map(shutil.which, ("unshare", "ip"))) or subprocess.run([*NAMESPACE_COMMAND, "true"]).returncode:
        pytest.skip("needs root, unshare and ip")
    process = subprocess.run(
        [*NAMESPACE_COMMAND, sys.executable, "-m", "support.autoscaling"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    killed, finished, gpu_fractions = json.loads(process.stdout.splitlines()[-1])
    assert killed == {"workers": [0, 3, 0], "status": -signal.SIGKILL}
    assert finished == {"workers": [0, 3, 0], "status": 0}
    assert gpu_fractions == [1, 0.5, 1]  # Sized for the maximum of three workers, of which one was up.
