import pytest

from support.run_builder import RunBuilder


@pytest.fixture
def new_run(tmp_path):
    return lambda name="run", **options: RunBuilder(tmp_path / name, **options)
