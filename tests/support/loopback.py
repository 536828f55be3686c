"""Ray nodes and other servers on the loopback interface. Every process is terminated by its process id."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.waiting import wait_until

BIN_DIRECTORY = Path(sys.executable).parent
NAMESPACE_COMMAND = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
NAMESPACE_COMMAND += ['ip link set lo up && "$@"', "-"]
"""A prefix that runs a command with loopback as its only network, and ends all that it starts. It needs root."""
_TESTS_DIRECTORY = Path(__file__).absolute().parents[1]
# RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 keeps Ray on loopback, but also makes `ray start` refuse a second node.
_RAY_CLI_SOURCE = """
from ray._private import ray_constants, services
ray_constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda address=None: "127.0.0.1"
from ray.scripts.scripts import main
main()
"""


def find_free_port():
    """Return a loopback TCP port that is not in use."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_port_open(port):
    """Return whether a server accepts TCP connections on the loopback `port`."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def list_process_tree(pid):
    """Return the process `pid` and its descendants as `psutil.Process` objects, or an empty list if it has exited."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


def kill_process_tree(process):
    """Send SIGKILL to `process`, a `subprocess.Popen`, and to all its descendants, then wait for it."""
    for member in list_process_tree(process.pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


class LoopbackCluster(contextlib.ExitStack):
    """A multi-node Ray cluster on this machine. Leaving the context kills its processes.

    The head node has no CPUs for trials, as on Kubernetes. Each node has its own cache directory, and can import the
    packages `support` and `benchmarks`.

    Args:
        dashboard: Whether the head serves the dashboard and the job API, at `dashboard_url`.
        **environment: Environment variables of every process.
    """

    def __init__(self, dashboard=False, **environment):
        super().__init__()
        # Ray's Unix socket paths must be short.
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        # Without this file the head queries cloud metadata services to identify its provider.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self._port, self._dashboard_port = find_free_port(), dashboard and find_free_port()
        self.address, self.dashboard_url = f"127.0.0.1:{self._port}", f"http://127.0.0.1:{self._dashboard_port}"
        import_paths = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), _TESTS_DIRECTORY]
        self.environment = environment | {
            "HOME": str(self.directory),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(str(Path(path).absolute()) for path in import_paths),
            "RAY_enable_worker_prestart": "0",
            "RAY_worker_niceness": "0",  # As in the manual. At the default, other processes starve the workers.
            "RAY_prestart_worker_first_driver": "0",
            "OMP_NUM_THREADS": "1",
        }
        self.nodes = {}

    def start_process(self, name, command, cwd=None, **environment):
        """Start `command` with its output in `NAME.log` in `directory`, and return the process."""
        with (self.directory / f"{name}.log").open("w") as log_file:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | self.environment | environment,
                cwd=cwd or self.directory,
                stdout=log_file,
                stderr=log_file,
            )
        self.callback(lambda: process.poll() is None and kill_process_tree(process))
        return process

    def start_head(self, *extra_flags, **environment):
        """Start the head node, and wait until it is ready."""
        flags = ["--head", "--disable-usage-stats", "--num-cpus=0", "--num-gpus=0", f"--port={self._port}"]
        flags += [f"--temp-dir={self.directory}/ray", f"--ray-client-server-port={find_free_port()}"]
        if self._dashboard_port:
            flags += ["--dashboard-host=127.0.0.1", f"--dashboard-port={self._dashboard_port}"]
        else:
            flags += ["--include-dashboard=false"]
        self._start_node("head", [*flags, *extra_flags], environment)
        self.wait_for_nodes("head")

    def start_worker(self, name, cpus, gpus=0, **environment):
        """Start a worker node without waiting for it. Its processes have `name` in the variable NODE."""
        flags = [f"--address={self.address}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        # In a shared directory, a node that unpacks a job's working directory would delete the head's copy.
        self._start_node(name, [*flags, f"--temp-dir={self.directory}/{name}"], environment)

    def _start_node(self, name, flags, environment):
        command = [sys.executable, "-c", _RAY_CLI_SOURCE, "start", "--block", "--node-ip-address=127.0.0.1"]
        command += ["--object-store-memory=80000000"]
        command += [f"--dashboard-agent-listen-port={find_free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
        defaults = {"NODE": name, "HISTOTUNE_CACHE": str(self.get_cache_directory(name)), "PYTHONUNBUFFERED": "1"}
        self.nodes[name] = self.start_process(name, [*command, *flags], **defaults | environment)

    def get_cache_directory(self, name):
        """Return the HISTOTUNE_CACHE directory of the node `name`."""
        return self.directory / f"{name}-cache"

    def wait_for_nodes(self, *names):
        """Wait until the named nodes have started. If one exits, fail with its log and the raylets' errors."""
        for name in names:
            self._wait_for_node(name)

    def _wait_for_node(self, name):
        log_path, process = self.directory / f"{name}.log", self.nodes[name]
        wait_until(lambda: "Ray runtime started" in log_path.read_text() or process.poll() is not None, f"node {name}")
        errors = [path.read_text()[-2000:] for path in self.directory.glob("*/session_latest/logs/raylet*.err")]
        assert process.poll() is None, "\n".join([log_path.read_text(), *errors])
