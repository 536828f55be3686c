"""Removal of paths from values that leave a run directory. These rules need no knowledge of the run's data."""

import re
from pathlib import PurePosixPath
from typing import Any

PATH_PLACEHOLDER = "<path>"

_LOCAL_MODEL_SCHEME = "local-dir:"
_HUB_MODEL = r"(?i:hf[-_]hub):"
_FILE_SUFFIX = r"\.(?i:png|jpe?g|jp2|tiff?|bmp|webp|svs|ndpi|csv|tsv|xlsx|h5|hdf5|npz|parquet|zip|tar)\b"
# A path can contain spaces, so a match runs to the last separator of its clause, and on to the next punctuation.
_PATH_IN_TEXT = re.compile(
    rf"""(?<![^\s'"(\[=])(?:
        (?P<exempt>{_HUB_MODEL}\S+|I/O\b|\d+/\d+(?![\w/]|\.\w))
      | (?:(?!{_HUB_MODEL})[^\s'"(\[=])*?[/\\](?:(?:(?!:\ ).)*[/\\])?.*?(?=[:.]\ |\.?$|['")\]](?!\w)|\ \()
      | [^\s'"(\[=]+{_FILE_SUFFIX}
    )""",
    re.VERBOSE | re.MULTILINE,
)


def is_local_model(model: str) -> bool:
    """Return whether `model` has the form `local-dir:PATH`."""
    return model.lower().startswith(_LOCAL_MODEL_SCHEME)


def strip_model_directory(model: str) -> str:
    """Reduce `local-dir:PATH` to the last component of PATH, and return any other model name unchanged."""
    if not is_local_model(model):
        return model
    return _LOCAL_MODEL_SCHEME + (PurePosixPath(model[len(_LOCAL_MODEL_SCHEME) :]).name or ".")


def is_path_setting(value: str) -> bool:
    """Return whether the value of a setting or a hyperparameter may be a path or a URL."""
    return bool(re.search(rf"[/\\]|{_FILE_SUFFIX}$", value)) and not re.match(_HUB_MODEL, value)


def redact_paths(text: str) -> str:
    """Replace each path, URL and data file name in a message. The words that directly follow a path are lost too."""
    return _PATH_IN_TEXT.sub(lambda match: match["exempt"] or PATH_PLACEHOLDER, text)


def redact_model_description(description: Any, *, in_recipe: bool = False) -> Any:
    """Return the content of a `model.json` without paths in its recipes. Loading a model reads none of them."""
    if isinstance(description, dict):
        return {
            key: redact_model_description(value, in_recipe=in_recipe or key == "recipe")
            for key, value in description.items()
        }
    if isinstance(description, list | tuple):
        return [redact_model_description(item, in_recipe=in_recipe) for item in description]
    if in_recipe and isinstance(description, str):
        value = strip_model_directory(description)
        return PATH_PLACEHOLDER if is_path_setting(value) else value
    return description
