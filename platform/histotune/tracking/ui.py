"""Serves MLflow behind a token: on loopback for `histotune ui`, and as the tracking server of a cluster.

`mlflow server` has no option that disables its assistant. It would also start four web workers and a job runner with
its own workers, each of which imports MLflow.
"""

import base64
import os
import secrets
import socket
import warnings
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import TYPE_CHECKING

from histotune.core.errors import InputError
from histotune.tracking import server

if TYPE_CHECKING:
    from fastapi import FastAPI, Request, Response
    from mlflow import MlflowClient

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
UI_DEFAULTS_SCRIPT = r"""<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
for (const [, id] of location.hash.matchAll(/experiments\/(\d+)/g)) {
  const scores = ["val_mcc", "test_mcc", "test_accuracy"].map(name => "metrics.`" + name + "`");
  const columns = [...scores, "attributes.`Models`", "attributes.`Dataset`", "attributes.`Source`"];
  localStorage[`MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`] ??=
    JSON.stringify({selectedColumns: columns, columnOrder: columns});
}
</script>"""
"""Without these keys, a first visit shows the menus for language models and the assistant, and no scores."""


def _create_listener(port: int | None) -> socket.socket:
    if port is not None and not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}.")
    try:
        return socket.create_server((HOST, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _create_listener(0)
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {reason}. Choose another --port.") from None


def _get_landing_page(client: "MlflowClient") -> str:
    """Return the URL fragment of the latest study's run table. MLflow's home page is about language models."""
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    latest_runs = client.search_runs(experiment_ids, max_results=1)
    path = f"/{latest_runs[0].info.experiment_id}/runs" if latest_runs else ""
    return f"#/experiments{path}?workflowType=machine_learning"


def _read_authorization(header: str) -> str:
    """Return the bearer token or the Basic password in an Authorization header, or "" if it is malformed."""
    scheme, _, credentials = header.partition(" ")
    if scheme.lower() != "basic":
        return credentials
    try:
        return base64.b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return ""


def _check_access(request: "Request", token: str, *, prompt_for_password: bool) -> "Response | None":
    """Return the response that refuses or redirects `request`, or None if MLflow may handle it."""
    from fastapi.responses import PlainTextResponse, RedirectResponse

    def is_token(value: str) -> bool:
        return secrets.compare_digest(value.encode(errors="replace"), token.encode())

    path = request.scope["path"]  # `request.url` depends on the Host header.
    if path == "/health":
        return None
    # Browsers send credentials from a page on any port of the same host, and MLflow trusts every localhost origin.
    if (origin := request.headers.get("Origin")) and origin.partition("://")[2] != request.headers.get("Host"):
        return PlainTextResponse("Cross-origin requests are refused.", 403)
    cookie_name = f"histotune-token-{request.scope['server'][1]}"  # Cookies are not scoped by port.
    if path == "/" and is_token(request.query_params.get("token", "")):
        response = RedirectResponse("/", 303)  # Removes the token from the address bar. Browsers keep the fragment.
        response.set_cookie(cookie_name, token, httponly=True, samesite="lax")
        return response
    credentials = request.cookies.get(cookie_name, ""), _read_authorization(request.headers.get("Authorization", ""))
    if not any(map(is_token, credentials)):
        if prompt_for_password:
            message = "Log in, or set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            return PlainTextResponse(message, 401, {"WWW-Authenticate": 'Basic realm="MLflow", charset="UTF-8"'})
        return PlainTextResponse("Open the full address that `histotune ui` printed, including its token.", 401)
    if "/mlflow/assistant" in path:
        # The assistant runs commands as this user, and sends data to a language-model provider.
        return PlainTextResponse("The assistant is disabled.", 404)
    return None


def _create_app(token: str, artifact_root: str, *, prompt_for_password: bool) -> "FastAPI":
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    from mlflow.server import constants

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = server.get_tracking_uri()
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = server.get_tracking_uri()
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = artifact_root
    from fastapi.responses import HTMLResponse

    with warnings.catch_warnings(action="ignore"):  # The import's warnings concern only MLflow's developers.
        from mlflow.server.fastapi_app import create_fastapi_app

    index_file = resources.files("mlflow.server").joinpath("js/build/index.html")
    index_html = index_file.read_text(encoding="utf-8").replace("</head>", f"{UI_DEFAULTS_SCRIPT}</head>")

    async def handle_request(request: "Request", call_next: Callable[["Request"], Awaitable["Response"]]) -> "Response":
        response = _check_access(request, token, prompt_for_password=prompt_for_password) or await call_next(request)
        if request.scope["path"] == "/" and response.status_code == 200:
            response = HTMLResponse(index_html)
        response.headers.append("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        return response

    app: FastAPI = create_fastapi_app()
    app.middleware("http")(handle_request)
    return app


def create_server_app() -> "FastAPI":
    """Return a cluster's tracking server, for `uvicorn --factory --ws=none`. The Kubernetes manifests name it.

    It serves the database `MLFLOW_TRACKING_URI`, stores uploads in `MLFLOW_ARTIFACTS_DESTINATION`, and requires the
    password `MLFLOW_TRACKING_PASSWORD`, with any user name.
    """
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_ARTIFACTS_DESTINATION", "MLFLOW_TRACKING_PASSWORD"):
        if not os.environ.get(name):
            raise InputError(f"The tracking server requires the environment variable {name}, which is unset or empty.")
    with server.translate_mlflow_errors():
        server.create_client()
    from mlflow.server import constants

    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = os.environ["MLFLOW_ARTIFACTS_DESTINATION"]
    return _create_app(os.environ["MLFLOW_TRACKING_PASSWORD"], "mlflow-artifacts:/", prompt_for_password=True)


def serve_ui(port: int | None, log_message: Callable[[str], None]) -> None:
    """Serve the UI until interrupted. If `port` is None, use `DEFAULT_PORT`, or any free port if that is in use."""
    if not server.is_database():
        log_message(f"MLFLOW_TRACKING_URI names a server that has its own UI: {server.get_redacted_uri()}")
        return
    with _create_listener(port) as listener:
        os.environ["MLFLOW_SERVER_ALLOWED_HOSTS"] = f"{HOST}:*,localhost:*"
        with server.translate_mlflow_errors():
            landing_page = _get_landing_page(server.create_client())
        import uvicorn

        token = secrets.token_hex(24)
        app = _create_app(token, server.get_artifact_root(), prompt_for_password=False)
        # MLflow's lifespan hooks only manage its assistant and its jobs. A WebSocket would bypass the token check.
        config = uvicorn.Config(app, lifespan="off", ws="none", log_level="error", timeout_graceful_shutdown=2)
        address = f"http://{HOST}:{listener.getsockname()[1]}/?token={token}{landing_page}"
        log_message(f"MLflow is at {address} (Ctrl-C stops it)")
        uvicorn.Server(config).run([listener])
