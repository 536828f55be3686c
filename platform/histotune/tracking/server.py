"""Configuration of the MLflow tracking store, and connection to it.

MLflow reads some environment variables at import time, so call `initialize_mlflow` before importing it.
"""

import contextlib
import functools
import os
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy
from filelock import FileLock

from histotune.core.atomic_write import write_atomically
from histotune.core.errors import HistotuneError, summarize_exception
from histotune.core.paths import get_home_directory

if TYPE_CHECKING:
    from mlflow import MlflowClient

FORCED_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # By default MLflow fetches a price list from GitHub.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # A retried POST can create a duplicate run. The mirror retries instead.
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
DEFAULT_ENVIRONMENT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "10", "MLFLOW_LOGGING_LEVEL": "CRITICAL"}
MIN_SERVER_BYTES_PER_SECOND = 1e6
"""Sets the timeout for the response to an upload, which the server sends only after it has stored the artifact."""


def get_mlflow_directory() -> Path:
    """Return the directory of the embedded database, its artifacts and the sync locks."""
    return get_home_directory() / "mlflow"


def get_artifact_root() -> str:
    """Return the artifact URI for experiments in a database that is accessed without a server."""
    return (get_mlflow_directory() / "artifacts").as_uri()


def _make_sqlite_uri(path: str | Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()


def get_tracking_uri() -> str:
    """Return `MLFLOW_TRACKING_URI`, or else the URI of the embedded SQLite database."""
    return os.environ.get("MLFLOW_TRACKING_URI") or _make_sqlite_uri(get_mlflow_directory() / "mlflow.db")


def is_database() -> bool:
    """Return whether the tracking URI names a database directly, with no server to assign artifact locations."""
    return get_tracking_uri().startswith(("sqlite", "postgresql", "mysql", "mssql"))


def is_local_store() -> bool:
    """Return whether MLflow's data stays on this machine. A server on a loopback address may be a forwarded port."""
    return get_tracking_uri().startswith("sqlite")


def get_redacted_uri() -> str:
    """Return the tracking URI without its credentials and query string."""
    return re.sub(r"^([\w+]+://)?.*@", r"\1", get_tracking_uri(), flags=re.DOTALL).partition("?")[0]


@functools.cache
def _get_latest_revision() -> str:
    from mlflow.store.db import utils

    return str(utils._get_latest_schema_revision())


def _read_revision(database_path: Path) -> str | None:
    """Return the schema revision of a SQLite database, or None if the file is missing or has no schema."""
    from mlflow.store.db import utils

    engine = sqlalchemy.create_engine(_make_sqlite_uri(database_path), poolclass=sqlalchemy.NullPool)
    return utils._get_schema_version(engine) if database_path.exists() else None


def _migrate_database(database_path: Path, revision: str) -> None:
    """Replace the database with a migrated copy, and keep a backup. MLflow's migrations are not transactional."""
    from mlflow.store.db import utils

    with write_atomically(database_path) as stream:
        shutil.copymode(database_path, stream.name)
        with (
            contextlib.closing(sqlite3.connect(database_path)) as source,
            contextlib.closing(sqlite3.connect(stream.name)) as target,
        ):
            source.backup(target)
        try:
            utils._upgrade_db(sqlalchemy.create_engine(_make_sqlite_uri(stream.name), poolclass=sqlalchemy.NullPool))
        except Exception as error:
            raise HistotuneError(
                f"Cannot migrate {database_path} from schema revision {revision}: {summarize_exception(error)}. "
                "The file is unchanged. If a newer MLflow wrote it, upgrade MLflow. Otherwise move the file away, and "
                "restore each run with `histotune sync`."
            ) from error
        shutil.copy(database_path, database_path.with_name(f"{database_path.name}.{revision}.bak"))


def initialize_mlflow() -> None:
    """Configure and import MLflow, and create or migrate the embedded database if it is used. Slow, but local."""
    os.environ.update(DEFAULT_ENVIRONMENT | dict(os.environ) | FORCED_ENVIRONMENT)
    import mlflow  # noqa: F401

    directory = get_mlflow_directory()
    directory.mkdir(parents=True, exist_ok=True)
    database_path = directory / "mlflow.db"
    if os.environ.get("MLFLOW_TRACKING_URI") or _read_revision(database_path) == _get_latest_revision():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with FileLock(directory / "mlflow.lock"):
        for stale_path in directory.glob(".*.tmp*"):  # A killed process's temporary database and journal.
            stale_path.unlink()
        if not database_path.exists():
            # MLflow cannot open a partly created database. SQLite treats the empty temporary file as a new one.
            with write_atomically(database_path) as stream:
                SqlAlchemyStore(_make_sqlite_uri(stream.name), get_artifact_root()).engine.dispose()
        elif (revision := _read_revision(database_path)) and revision != _get_latest_revision():
            _migrate_database(database_path, revision)


def create_client() -> "MlflowClient":
    """Initialize MLflow, and return a client for the tracking URI."""
    initialize_mlflow()
    from mlflow import MlflowClient

    if is_database():
        # Fail fast: MLflow would retry an unreachable database for minutes.
        sqlalchemy.create_engine(get_tracking_uri(), poolclass=sqlalchemy.NullPool).connect().close()
    return MlflowClient(get_tracking_uri())


@contextlib.contextmanager
def extend_request_timeout(extra_seconds: float) -> Iterator[None]:
    """Add `extra_seconds` to the timeout of MLflow's HTTP requests in the block."""
    variable = "MLFLOW_HTTP_REQUEST_TIMEOUT"
    timeout = os.environ.get(variable, DEFAULT_ENVIRONMENT[variable])
    os.environ[variable] = str(int(timeout) + round(extra_seconds))
    try:
        yield
    finally:
        os.environ[variable] = timeout


@contextlib.contextmanager
def stage_upload(files: Mapping[str, bytes]) -> Iterator[str]:
    """Yield a temporary directory that holds `files`, and extend the request timeout in proportion to their size."""
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        with extend_request_timeout(sum(map(len, files.values())) / MIN_SERVER_BYTES_PER_SECOND):
            yield directory


def _describe_root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if get_redacted_uri() != get_tracking_uri():  # The message may quote all or part of the credentials.
        return str(getattr(error, "error_code", type(error).__name__))
    return summarize_exception(error, max_length=200)


@contextlib.contextmanager
def translate_mlflow_errors() -> Iterator[None]:
    """Re-raise errors of MLflow, its database or its transport as a one-line `HistotuneError` without credentials."""
    try:
        yield
    except HistotuneError:
        raise
    except Exception as error:
        has_custom_uri = os.environ.get("MLFLOW_TRACKING_URI")
        hint = "Check the server and MLFLOW_TRACKING_URI" if has_custom_uri else "Check that file and its disk"
        message = f"Cannot use MLflow at {get_redacted_uri()}: {_describe_root_cause(error)}. {hint}."
        raise HistotuneError(message) from None
