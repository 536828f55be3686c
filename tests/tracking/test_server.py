import contextlib
import sqlite3

import alembic.command
import pytest
import sqlalchemy

from histotune.core.errors import HistotuneError
from histotune.tracking import server


def execute_sql(database_path, statement):
    with contextlib.closing(sqlite3.connect(database_path, autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def test_embedded_database_of_an_older_mlflow_is_migrated(private_home, monkeypatch):
    database_path = private_home / "mlflow/mlflow.db"
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", server.get_tracking_uri())  # Prevents the creation of the database.
        server.initialize_mlflow()
    from mlflow.store.db import utils

    config = utils._get_alembic_config(server.get_tracking_uri())
    script = utils.ScriptDirectory.from_config(config)
    revision = list(script.walk_revisions())[1].revision
    utils.InitialBase.metadata.create_all(
        sqlalchemy.create_engine(server.get_tracking_uri(), poolclass=sqlalchemy.NullPool)
    )
    alembic.command.upgrade(config, revision)
    execute_sql(database_path, "INSERT INTO experiments (name, lifecycle_stage) VALUES ('old', 'active')")
    database_path.chmod(0o600)

    assert server.create_client().get_experiment_by_name("old")
    assert execute_sql(database_path, "SELECT * FROM alembic_version") == [(script.get_current_head(),)]
    (backup_path,) = database_path.parent.glob("*.bak")
    assert execute_sql(backup_path, "SELECT * FROM alembic_version") == [(revision,)]
    assert {path.stat().st_mode & 0o777 for path in (database_path, backup_path)} == {0o600}


def test_database_of_a_newer_mlflow_is_left_unchanged(make_study, private_home):
    database_path = private_home / "mlflow/mlflow.db"
    execute_sql(database_path, "UPDATE alembic_version SET version_num = 'f00000000000'")
    content = database_path.read_bytes()
    with pytest.raises(HistotuneError, match=r"revision f00000000000.*upgrade MLflow"):
        server.create_client()
    assert database_path.read_bytes() == content
    assert {path.name for path in database_path.parent.iterdir()} <= {"mlflow.db", "mlflow.lock"}
