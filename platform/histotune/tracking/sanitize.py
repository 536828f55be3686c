"""Conversion of user-supplied text to the forms that MLflow accepts."""

import hashlib
import json
import re


def compute_digest(value: object) -> str:
    """Return a hexadecimal hash of `value`, which needs no escaping in an MLflow filter query."""
    return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).hexdigest()[:20]


def sanitize_key(name: str) -> str:
    """Return `name` as a valid part of a metric or parameter key. A changed name gets a hash suffix to stay unique."""
    sanitized = re.sub(r"[^\w.\- ]|^\.|[. ]$", "_", name)[:100]
    return name if name and sanitized == name else f"{sanitized}-{compute_digest(name)[:6]}"


def sanitize_text(value: object, max_length: int = 5000) -> str:
    """Return `value` as a run name, tag or parameter: at most `max_length` characters, without URL credentials."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = re.sub(r"://[^/\s]*@", "://", text).replace("\0", "")
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def escape_markdown(text: str) -> str:
    """Escape `text` for a run description, where MLflow could render a name as a link or a remote image."""
    markup_pattern = r"[\\`*\[\]~|#]|<(?![\s=])|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup_pattern, lambda match: f"&#{ord(match[0])};", text)
