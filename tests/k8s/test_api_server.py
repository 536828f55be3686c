"""A real kube-apiserver on loopback, with KubeRay's CRDs. No controller runs, so no pod starts."""

import contextlib
import copy
import gzip
import json
import os
import re
import secrets
import shlex
import socket
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.waiting import wait_until

STRICT_FLAGS = ("--validate=strict", "--warnings-as-errors")
CREATE_DRY_RUN = ("create", "-f", "-", "--dry-run=server", *STRICT_FLAGS)


def find_free_ports(count):
    """Return `count` distinct free ports."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def run_in_background(command, log_path):
    with log_path.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def kubectl(find_program, shared, tmp_path_factory):
    etcd, api_server, client = map(find_program, ("etcd", "kube-apiserver", "kubectl"))
    definitions = sorted((shared / "k8s-schemas").glob("*.yaml.gz"))
    if not definitions:
        pytest.skip("needs KubeRay's definitions in ../shared/k8s-schemas")
    directory, token = tmp_path_factory.mktemp("api"), secrets.token_hex(16)
    etcd_port, peer_port, port = find_free_ports(3)
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters")
    (directory / "key").write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
    )
    etcd_flags = {
        "data-dir": directory / "etcd",
        "listen-client-urls": f"http://127.0.0.1:{etcd_port}",
        "advertise-client-urls": f"http://127.0.0.1:{etcd_port}",
        "listen-peer-urls": f"http://127.0.0.1:{peer_port}",
        "initial-advertise-peer-urls": f"http://127.0.0.1:{peer_port}",
        "initial-cluster": f"default=http://127.0.0.1:{peer_port}",
    }
    server_flags = {
        "etcd-servers": f"http://127.0.0.1:{etcd_port}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",  # The default reconciler rejects a loopback address.
        "secure-port": port,
        "cert-dir": directory,
        "token-auth-file": directory / "tokens",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": directory / "key",
        "service-account-signing-key-file": directory / "key",
        "service-cluster-ip-range": "10.0.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # No controller creates the default service account.
    }
    client_flags = {
        "kubeconfig": os.devnull,  # Never read the user's kubeconfig.
        "cache-dir": directory / "cache",
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": directory / "apiserver.crt",
        "token": token,
        "namespace": "histotune",
    }

    def build_command(name, flags):
        return [name, *(f"--{flag}={value}" for flag, value in flags.items())]

    def run_kubectl(*arguments, stdin=None):
        command = [*build_command(client, client_flags), *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120, check=False)

    with (
        run_in_background(build_command(etcd, etcd_flags), directory / "etcd.log"),
        run_in_background(build_command(api_server, server_flags), directory / "server.log") as server,
    ):

        def wait_for_resource(resource):
            def is_available():
                assert server.poll() is None, (directory / "server.log").read_text()[-2000:]
                return run_kubectl("get", resource).returncode == 0

            wait_until(is_available, f"`kubectl get {resource}` to succeed; see {directory / 'server.log'}")

        wait_for_resource("--raw=/readyz")
        for file in definitions:
            assert_accepted(
                run_kubectl("create", "-f", "-", "--validate=false", stdin=gzip.decompress(file.read_bytes()).decode())
            )
        wait_for_resource("rayjobs,rayclusters")
        yield run_kubectl


def assert_accepted(result):
    """Assert that kubectl succeeded, and return the lines of its output."""
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def serialize_as_pods(templates):
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": template["metadata"] | {"name": f"pod-{index}"},
            "spec": template["spec"],
        }
        for index, template in enumerate(templates)
    ]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})


@pytest.fixture(scope="module")
def namespace(kubectl, repository_root):
    assert_accepted(kubectl("apply", "-f", repository_root / "k8s/storage/namespace.yaml", *STRICT_FLAGS))


def test_api_server_accepts_manifests_and_their_pods(kubectl, namespace, manifests):
    objects = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests.objects})
    applied = assert_accepted(kubectl("apply", "-f", "-", "--dry-run=server", *STRICT_FLAGS, stdin=objects))
    assert len(applied) == len(manifests.objects)

    # A CRD validates only a pod template's schema. Mounts, resources and security are validated for a Pod.
    cluster = manifests.get_object("RayCluster", "histotune")["spec"]
    job = manifests.find_by_kind("RayJob")[0]["spec"]
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    templates = [job["submitterPodTemplate"], *(group["template"] for group in groups)]
    assert len(assert_accepted(kubectl(*CREATE_DRY_RUN, stdin=serialize_as_pods(templates)))) == 3


def test_api_server_rejects_unknown_field_and_root_pod(kubectl, namespace, base_manifests):
    cluster = copy.deepcopy(base_manifests.get_object("RayCluster", "histotune"))
    (workers,) = cluster["spec"]["workerGroupSpecs"]
    workers["maxReplica"] = 1
    workers["template"]["spec"]["securityContext"]["runAsUser"] = 0
    result = kubectl(*CREATE_DRY_RUN, stdin=json.dumps(cluster))
    assert 'unknown field "spec.workerGroupSpecs[0].maxReplica"' in result.stderr
    assert "violates PodSecurity" in kubectl(*CREATE_DRY_RUN, stdin=serialize_as_pods([workers["template"]])).stderr


def test_manual_commands_keep_volumes_and_other_jobs(kubectl, namespace, manual, repository_root, monkeypatch):
    def read_objects():
        """Return the identity and spec of each volume claim and job that is not being deleted."""
        items = json.loads(kubectl("get", "persistentvolumeclaims,rayjobs", "-o", "json").stdout)["items"]
        return {
            item["metadata"]["name"]: (item["metadata"]["uid"], item["spec"])
            for item in items
            if "deletionTimestamp" not in item["metadata"]
        }

    monkeypatch.chdir(repository_root)
    for directory in ("k8s/storage", *(repository_root / "k8s/jobs").iterdir()):
        assert_accepted(kubectl("apply", "-k", directory, *STRICT_FLAGS))
    expected = read_objects()
    code = "".join(re.findall(r"```sh\n(.*?)```", manual, re.DOTALL))
    commands = re.findall(r"^kubectl ((?:apply|delete|patch|replace) .*)", code, re.MULTILINE)
    assert {"delete -k k8s/cluster", "apply -k k8s/storage"} <= {command.split("#")[0].strip() for command in commands}
    for command in commands:
        arguments = shlex.split(command, comments=True)
        assert_accepted(kubectl(*arguments, "--wait=false"))
        actual = read_objects()
        if arguments[-1].startswith("k8s/jobs/"):
            name = arguments[-1].removeprefix("k8s/jobs/")
            if arguments[0] == "delete":
                del expected[name]
            else:
                expected.setdefault(name, actual[name])
        assert actual == expected, command
    assert not any(spec.get("suspend") for _, spec in expected.values())
    assert kubectl("get", "namespace", "histotune", "-o", "jsonpath={.status.phase}").stdout == "Active"
