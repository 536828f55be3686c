"""The MLflow pod's own commands and environment, on loopback and with SQLite in place of PostgreSQL."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from histotune.core.errors import InputError
from histotune.tracking.ui import create_server_app

PASSWORD = "s3cret"
CLIENT_CODE = """
from histotune.tracking.server import create_client
client = create_client()
run_id = client.create_run(client.create_experiment("study")).info.run_id
client.log_text(run_id, "content", "note.txt")
print(run_id)
"""


def get_environment(container):
    """Return a container's variables. The value of a Secret is `PASSWORD` followed by the Secret's name."""
    return {
        variable["name"]: variable["value"]
        if "value" in variable
        else PASSWORD + variable["valueFrom"]["secretKeyRef"]["name"]
        for variable in container["env"]
    }


def test_server_migrates_requires_login_and_has_no_assistant(base_manifests, tmp_path):
    pod = base_manifests.get_object("Deployment", "mlflow")["spec"]["template"]["spec"]
    (migration,), (container,) = pod["initContainers"], pod["containers"]
    environment = get_environment(container)
    (service_port,) = (port["port"] for port in base_manifests.get_object("Service", "mlflow")["spec"]["ports"])
    assert f"--port={service_port}" in container["command"] and pod["enableServiceLinks"] is False
    assert migration["command"] == ["mlflow", "db", "upgrade", environment["MLFLOW_TRACKING_URI"]]
    assert environment["MLFLOW_ARTIFACTS_DESTINATION"] == container["volumeMounts"][0]["mountPath"]
    head = base_manifests.get_object("RayCluster", "histotune")["spec"]["headGroupSpec"]["template"]["spec"]
    client_environment = {k: v for k, v in get_environment(head["containers"][0]).items() if k.startswith("MLFLOW_")}
    assert client_environment["MLFLOW_TRACKING_URI"] == f"http://mlflow:{service_port}"

    database_uri, bin_directory = f"sqlite:///{tmp_path}/mlflow.db", Path(sys.executable).parent
    local_paths = {"MLFLOW_TRACKING_URI": database_uri, "MLFLOW_ARTIFACTS_DESTINATION": str(tmp_path / "artifacts")}
    base_environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}  # As in the image.
    command = [bin_directory / "mlflow", "db", "upgrade", database_uri]
    subprocess.run(command, env=base_environment | get_environment(migration), cwd=tmp_path, timeout=300, check=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        name, *arguments = (argument for argument in container["command"] if not argument.startswith("--host"))
        command = [bin_directory / name, *arguments, f"--fd={descriptor}"]
        environment = base_environment | environment | local_paths
        server = subprocess.Popen(command, env=environment, cwd=tmp_path, pass_fds=[descriptor])

    def get_response(path, password=PASSWORD + "mlflow", **headers):
        return requests.get(address + path, auth=password and ("alice", password), headers=headers, timeout=300)

    with server:
        try:
            assert get_response(container["livenessProbe"]["httpGet"]["path"], None, Host="10.0.0.7:5000").ok
            client_environment |= {"MLFLOW_TRACKING_URI": address, "MLFLOW_HTTP_REQUEST_TIMEOUT": "120"}
            command = [sys.executable, "-c", CLIENT_CODE]
            run_id = subprocess.check_output(command, env=os.environ | client_environment, text=True, timeout=300)
            artifact_path = f"/get-artifact?run_uuid={run_id.strip()}&path=note.txt"
            assert get_response(artifact_path).text == next(tmp_path.glob("artifacts/**/note.txt")).read_text()
            for path in ("/", artifact_path, "/api/2.0/mlflow-artifacts/artifacts"):
                assert [get_response(path, password).status_code for password in (None, "wrong")] == [401, 401]
            assert get_response("/", None).headers["WWW-Authenticate"].startswith("Basic ")
            assert get_response("/ajax-api/3.0/mlflow/assistant/config").status_code == 404
            hosts = [f"mlflow:{service_port}", "localhost:5001", "example.com"]
            assert [get_response("/", Host=host).status_code for host in hosts] == [200, 200, 403]
        finally:
            server.kill()


def test_server_does_not_start_with_an_empty_password(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_ARTIFACTS_DESTINATION", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "")
    with pytest.raises(InputError, match="MLFLOW_TRACKING_PASSWORD"):
        create_server_app()
