"""The id of a custom loss covers the user's modules that the loss depends on, and no others."""

import importlib
import runpy
import sys

import pytest

MODULES = {
    "lab/__init__.py": "",
    "lab/constants.py": "SCALE = 2\n",
    "lab/unused.py": "SCALE = 2\n",
    "lab/terms.py": """
import functools
from . import constants

def scale(value):
    return constants.SCALE * value

@functools.cache
def get_scale():
    return constants.SCALE

class Scaler:
    def __init__(self, offset=0):
        self.offset = offset

    def apply(self, value):
        return scale(value) + self.offset

def decorate(function):
    @functools.wraps(function)
    def wrapper(logits, labels):
        return scale(function(logits, labels))
    return wrapper
""",
}
USES = {
    "function": ("from lab.terms import scale", "return scale(logits)"),
    "module": ("from lab import terms", "return terms.scale(logits)"),
    "package": ("import lab.terms, lab.unused", "return lab.terms.scale(logits)"),
    "local import": ("", "from lab.terms import scale; return scale(logits)"),
    "cached function": ("from lab.terms import get_scale", "return get_scale() * logits"),
    "instance": ("from lab.terms import Scaler\nSCALER = Scaler(1)", "return SCALER.apply(logits)"),
    "bound method": ("from lab.terms import Scaler\napply = Scaler(1).apply", "return apply(logits)"),
    "base class": ("from lab.terms import Scaler\nclass Mine(Scaler): pass", "return Mine().apply(logits)"),
    "partial": ("import functools, lab.terms\nscale = functools.partial(lab.terms.scale)", "return scale(logits)"),
    "decorator": ("from lab.terms import decorate\n@decorate", "return logits"),
}


@pytest.fixture
def compute_loss_id(tmp_path_factory, monkeypatch):
    """Return a function that writes the modules and a study into a new directory, and imports them afresh."""

    def unload_modules():
        for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
            del sys.modules[name]

    def compute_id(header, body, changes=None):
        directory = tmp_path_factory.mktemp("study")
        (directory / "lab").mkdir()
        study = f"from histotune import own_loss\n{header}\ndef loss(logits, labels):\n    {body}\nID = own_loss(loss)"
        for name, source in (MODULES | {"study.py": study} | (changes or {})).items():
            (directory / name).write_text(source)
        unload_modules()
        monkeypatch.syspath_prepend(directory)
        importlib.invalidate_caches()
        return runpy.run_path(str(directory / "study.py"))["ID"]

    yield compute_id
    unload_modules()


@pytest.mark.parametrize("use", USES)
def test_id_changes_only_with_an_imported_module(compute_loss_id, use):
    original = compute_loss_id(*USES[use])
    assert compute_loss_id(*USES[use], {"lab/unused.py": "SCALE = 3\n"}) == original
    assert compute_loss_id(*USES[use], {"lab/constants.py": "SCALE = 3\n"}) != original


@pytest.mark.parametrize("use", ["instance", "bound method"])
def test_id_includes_the_state_of_an_imported_class_instance(compute_loss_id, use):
    header, body = USES[use]
    assert compute_loss_id(header, body) != compute_loss_id(header.replace("Scaler(1)", "Scaler(2)"), body)
