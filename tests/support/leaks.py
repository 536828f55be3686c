"""Searches a run's shareable outputs for planted identifiers and directory names."""

import io
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlparse

import histotune


def _read_files(root, *patterns):
    paths = (path for pattern in patterns for path in root.glob(pattern) if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def read_report_files(run_path):
    """Return the content of the report and its exports, by name."""
    return _read_files(run_path, "report.html", "statistics.json", "figures/*", "tables/*")


def read_model_files(run_path):
    """Return the content of the saved models' files, by name within `models/`."""
    return _read_files(run_path / "models", "*/*")


def _read_artifacts(owner_id, uri):
    artifacts = _read_files(Path(unquote(urlparse(uri).path)), "**/*")
    return {f"{owner_id}/{name}": artifact for name, artifact in artifacts.items()}


def read_mlflow_content(client):
    """Return the metadata, datasets and artifacts of all runs and logged models in a local database, by name."""
    content, experiment_ids = {}, [experiment.experiment_id for experiment in client.search_experiments()]
    for run in client.search_runs(experiment_ids):
        content[f"{run.info.run_id}/data"] = repr((run.info.run_name, run.data.to_dictionary())).encode()
        content[f"{run.info.run_id}/datasets"] = repr(run.inputs.to_dictionary()).encode()
        content |= _read_artifacts(run.info.run_id, run.info.artifact_uri)
    for model in client.search_logged_models(experiment_ids):
        content[f"{model.model_id}/data"] = repr((model.name, model.tags, model.params, model.metrics)).encode()
        content |= _read_artifacts(model.model_id, model.artifact_location)
    return content


def _extract_searchable_bytes(name, value):
    """Omit tensor data and compressed data, in which a short text occurs by chance, and the package's own source."""
    if name.endswith(".safetensors"):
        return value[: 8 + int.from_bytes(value[:8], "little")]
    if not name.endswith(".whl"):
        return value
    source_root = Path(histotune.__file__).parents[1]
    with zipfile.ZipFile(io.BytesIO(value)) as archive:
        generated = [archive.read(member) for member in archive.namelist() if not (source_root / member).is_file()]
        return b"\n".join([*map(str.encode, archive.namelist()), *generated])


def find_leaks(content, *planted):
    """Return the (name, text) pairs for which a `planted` text occurs in a name or a value of `content`."""
    assert content
    content = {name: _extract_searchable_bytes(name, value) for name, value in content.items()}
    return [
        (name, text) for name, value in content.items() for text in planted if text.encode() in name.encode() + value
    ]
