import uuid

import pytest

from histotune.storage.files import Directory


@pytest.fixture
def bucket():
    """An empty directory in fsspec's in-memory file system, in place of an object store."""
    return Directory(f"memory://{uuid.uuid4().hex}")
