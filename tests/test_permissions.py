"""A path that cannot be accessed is not reported as missing. From Python 3.14, `Path.is_file` hides the difference."""

import errno
import os

import pytest
from PIL import Image

from histotune import cli


@pytest.fixture(autouse=True)
def locked_directory(tmp_path, monkeypatch):
    """Make `stat` fail below `locked/`, as it does without search permission. Root would ignore a real `chmod`."""
    locked, real_stat = tmp_path / "locked", os.stat

    def stat_with_lock(path, **options):
        if not isinstance(path, int) and os.path.realpath(path).startswith(f"{locked}/"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return real_stat(path, **options)

    (locked / "tiles").mkdir(parents=True)
    (locked / "study.py").touch()
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "a").symlink_to(locked / "missing")
    for name in ("a", "b"):
        Image.new("RGB", (8, 8)).save(locked / f"{name}.png")
    (tmp_path / "tiles.csv").write_text("path,label\nlocked/a.png,a\nlocked/b.png,b\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "stat", stat_with_lock)


@pytest.mark.parametrize(
    "command", ["data check locked/tiles", "data check tiles.csv", "data check linked", "run locked/study.py"]
)
def test_error_names_denied_permission(command, capsys):
    assert cli.main(command.split()) == 2
    assert "Permission denied" in capsys.readouterr().err
