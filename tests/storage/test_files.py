import os
import socket
from unittest.mock import patch

import pytest

from histotune.storage.files import OBJECT_STORE_VARIABLES, Directory, StorageError


@pytest.mark.parametrize("local_name", ["plain", "odd::name [1]*", None])
def test_directory_writes_reads_lists_and_removes_files(local_name, tmp_path, bucket):
    directory = Directory(tmp_path / local_name) if local_name else bucket
    assert (directory.list_names(), directory.read_file("a/b")) == ([], None)
    directory.write_file("a/b", b"old")
    directory.write_file("a/b", b"new")
    assert Directory(directory.location).read_file("a/b") == b"new"
    assert (directory.list_names(), directory.list_names("a")) == (["a"], ["b"])
    directory.remove_file("a/b")
    directory.remove_file("a/b")
    assert directory.read_file("a/b") is None


def test_missing_credentials_raise_storage_error_without_metadata_request(tmp_path):
    pytest.importorskip("s3fs")
    with socket.create_server(("127.0.0.1", 0)) as server, patch.dict(os.environ):
        for name in (*OBJECT_STORE_VARIABLES, *(name for name in os.environ if name.startswith("AWS_"))):
            os.environ.pop(name, None)
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        os.environ.update(HOME=str(tmp_path), AWS_ENDPOINT_URL=endpoint, AWS_EC2_METADATA_SERVICE_ENDPOINT=endpoint)
        with pytest.raises(StorageError, match=r"^Cannot read s3://lab/run/summary.json: Unable to locate credentials"):
            Directory("s3://lab/run").read_file("summary.json")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("is_local", [True, False])
def test_create_file_keeps_an_existing_file(is_local, tmp_path, bucket):
    directory = Directory(tmp_path / "new") if is_local else bucket
    assert [directory.create_file("a", content) for content in (b"first", b"second")] == [True, False]
    assert directory.read_file("a") == b"first"


def test_only_histotune_s_temporary_files_are_removed(tmp_path):
    directory = Directory(tmp_path)
    for name in (f".histotune-{'a' * 32}.tmp", f"trials/a/.{'b' * 32}.tmp", ".notes.tmp"):
        directory.write_file(name, b"")
    directory.remove_temporary_files()
    assert [path.name for path in tmp_path.rglob("*.tmp")] == [".notes.tmp"]
