import re
import signal
import socket
import subprocess
import sys

import psutil
import requests

from histotune.cli import main
from histotune.tracking.mirror import sync_run


def test_ui_is_one_loopback_process_and_accepts_a_sync(study, make_study, monkeypatch):
    study.finish()
    sync_run(study.directory)
    parent = study.get_mlflow_runs()["run"].info
    command = [sys.executable, "-m", "histotune", "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as ui:
        try:
            pattern = r"(http://127.0.0.1:(\d+))/\?token=(\w{48})(\S+)"
            address, port, token, page = re.search(pattern, ui.stdout.readline()).groups()
            assert page == f"#/experiments/{parent.experiment_id}/runs?workflowType=machine_learning"
            artifact_url = f"{address}/get-artifact?run_uuid={parent.run_id}&path=summary.json"
            for url in (address, f"{address}/?token=", f"{address}/?token=é{token}", artifact_url):
                assert requests.get(url).status_code == 401
            for header in ("Bearer wrong", "Basic ?é", "Basic /w==", "Basic"):
                assert requests.get(address, headers={"Authorization": header}).status_code == 401

            with requests.Session() as session:
                index = session.get(address, params={"token": token})
                assert (index.status_code, index.url) == (200, f"{address}/")
                assert "default-src 'self'" in index.headers["Content-Security-Policy"]
                assert session.get(artifact_url, headers={"Origin": address}).json()["id"] == study.summary.id
                assert session.get(artifact_url, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
                assert session.get(f"{address}/ajax-api/3.0/mlflow/ui-telemetry").json()["disable_ui_telemetry"]
                assert session.get(f"{address}/ajax-api/3.0/mlflow/assistant/config").status_code == 404
            headers = {"Host": "rebound.example", "Authorization": f"Bearer {token}"}
            assert requests.get(address, headers=headers).status_code == 403

            monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
            monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
            remote = make_study("remote")
            remote.add_trial("#1", (0.9, 0.3))
            remote.finish()
            sync_run(remote.directory)
            sync_run(remote.directory)
            assert remote.get_mlflow_runs()["search: #1"].data.metrics["val_mcc"] == 0.9

            process = psutil.Process(ui.pid)
            listening = [tuple(c.laddr) for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            assert (listening, process.children()) == ([("127.0.0.1", int(port))], [])
            ui.send_signal(signal.SIGTERM)
            assert ui.communicate(timeout=60)[0] == ""
        finally:
            ui.kill()


def test_occupied_or_invalid_port_is_rejected(capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["ui", "--port", str(listener.getsockname()[1])]) == 2
    assert "Choose another --port" in capsys.readouterr().err
    assert main(["ui", "--port", "70000"]) == 2


def test_ui_prints_the_url_of_a_configured_server(start_broken_server, capsys):
    port = start_broken_server(hangs=False).getsockname()[1]
    assert main(["ui"]) == 0
    assert capsys.readouterr().out.endswith(f" http://127.0.0.1:{port}\n")
