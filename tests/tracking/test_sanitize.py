import html
import os

from hypothesis import example, given
from hypothesis import strategies as st

from histotune.tracking import sanitize, server


@given(st.text())
@example("..")
@example("a/../b")
def test_mlflow_accepts_any_sanitized_key(name):
    os.environ.update(server.FORCED_ENVIRONMENT)
    from mlflow.utils.validation import _validate_metric_name

    assert _validate_metric_name(f"{sanitize.sanitize_key(name)}/mcc") is None


def test_escape_markdown_removes_markup():
    text = "![x](http://a/b.png) <b>*y*</b> _z_ &amp;"
    assert html.unescape(sanitize.escape_markdown(text)) == text
    assert not set("[]<*_") & set(sanitize.escape_markdown(text))
    assert sanitize.escape_markdown("efficientnet_b0: p < 0.05") == "efficientnet_b0: p < 0.05"
