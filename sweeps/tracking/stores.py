"""What differs between the places that MLflow can keep its runs. The mirror's process alone imports this."""

import shutil
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import mlflow
import sqlalchemy
from mlflow.store.db import utils as databases

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def connect() -> Any:
    """A client would migrate an older MLflow's database in place, after which that MLflow refuses it."""
    if (uri := mlflow.get_tracking_uri()).startswith(_DATABASES):
        databases._make_parent_dirs_if_sqlite(uri)
        engine = sqlalchemy.create_engine(uri)
        is_empty, version = databases._is_empty_database(engine), databases._get_schema_version(engine)
        engine.dispose()
        if not is_empty and version != databases._get_latest_schema_revision():
            raise RuntimeError(
                "the database is another MLflow version's, and was left as it is. Give --mlflow a new file.db or "
                "that MLflow's server, or back it up and run `mlflow db upgrade`"
            )
    return mlflow.MlflowClient()


def upload(client: Any, run: str, file: Path, folder: str) -> None:
    """An experiment that a server made keeps its files in `mlartifacts`, which by default lies beside the database."""
    home, uri = urlparse(client.get_run(run).info.artifact_uri), mlflow.get_tracking_uri()
    if home.scheme == "mlflow-artifacts" and uri.startswith("sqlite"):
        database = Path(str(sqlalchemy.make_url(uri).database))
        (target := Path(database.parent, "mlartifacts", home.path.lstrip("/"), folder)).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(file, target)
    else:
        client.log_artifact(run, str(file), folder or None)
