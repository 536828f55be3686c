"""Run `slurm/histotune.sbatch` on a two-node SLURM cluster on this machine.

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. It runs in its own namespaces.

    PYTHONPATH=tests python -m benchmarks.slurm_job
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support.loopback import BIN_DIRECTORY, NAMESPACE_COMMAND
from support.waiting import wait_until

SCRIPT = Path(__file__).parents[2] / "slurm" / "histotune.sbatch"
STUDY = "hybrid_b3 --quick --no-pretrained --models test_resnet --image-size 32 --trials 4 --stages search --out run"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
SlurmdSpoolDir={0}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=2 RealMemory=8000
NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""


def run_job(directory):
    # SLURM resolves no address unless some interface other than loopback has one.
    setup = "hostname localhost && ip link add v0 type veth peer name v1 && ip address add 192.0.2.7/24 dev v0"
    subprocess.run(f"{setup} && ip link set v0 up && ip link set v1 up", shell=True, check=True)
    (directory / "slurm.conf").write_text(CONFIGURATION.format(directory))
    (directory / "key").touch(0o600)
    (directory / "key").write_bytes(os.urandom(64))
    os.environ |= {"SLURM_CONF": str(directory / "slurm.conf"), "HOME": str(directory)}
    os.environ["PATH"] = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    subprocess.Popen(["munged", "-F", "--force", *(f"--{flag}={directory / name}" for flag, name in files.items())])
    wait_until((directory / "munge.socket").exists, "munged")
    for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "a"], ["slurmd", "-D", "-N", "b"]):
        subprocess.Popen(command)
    wait_until(lambda: "2 idle" in subprocess.getoutput("sinfo -h -o '%D %T'"), "both nodes")
    flags = ["--wait", "--nodes=2", "--cpus-per-task=1", "--mem=6000", "--output=job.log"]
    status = subprocess.run(["sbatch", *flags, SCRIPT, *STUDY.split()], cwd=directory, timeout=900).returncode
    print(log := (directory / "job.log").read_text())
    assert status == 0 and "Joined a Ray cluster with 2 CPUs" in log
    assert json.loads((directory / "run/summary.json").read_bytes())["status"] == "finished"
    wait_until(lambda: "2 idle" in subprocess.getoutput("sinfo -h -o '%D %T'"), "the job to release both nodes")
    assert "raylet" not in subprocess.getoutput("ps -e -o comm=")
    print("The study finished on two nodes, and left no Ray process.")


def main():
    if sys.argv[1:] != ["--inside-namespace"]:
        sys.exit(subprocess.call([*NAMESPACE_COMMAND, sys.executable, "-m", __spec__.name, "--inside-namespace"]))
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        run_job(Path(directory))


if __name__ == "__main__":
    main()
