import hashlib
import shutil
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from histotune.cli import main
from histotune.core.errors import InputError
from histotune.data import progress
from histotune.data.readers import catalog, download


@pytest.fixture(autouse=True)
def zenodo(make_source, tmp_path, monkeypatch):
    """Replace Zenodo with a loopback server that has a small `kather2016`."""
    root = make_source(["01_TUMOR", "02_STROMA"], name="wrap/Kather")
    content = Path(shutil.make_archive(tmp_path / "k", "zip", root.parent)).read_bytes()
    state = SimpleNamespace(content=content, status=200, requests=[], faults=[], headers=[], has_ranges=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            state.headers.append(self.headers)
            fault = state.faults.pop(0) if state.faults else None
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.has_ranges else 0
            status = fault if isinstance(fault, int) else 206 if start else state.status
            body = state.content[start:] if status < 300 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(content) - start if status < 300 else 0))
            if status == 429:
                self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(body[:100] if fault == "disconnect" else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(catalog, "HOST", f"http://127.0.0.1:{server.server_port}")
        small = replace(catalog.CATALOG["kather2016"], bytes=len(content), md5=hashlib.md5(content).hexdigest())
        monkeypatch.setitem(catalog.CATALOG, "kather2016", small)
        state.delays = []
        monkeypatch.setattr(download, "CHUNK_BYTES", 50)
        monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=state.delays.append, time=time.time))
        yield state
        server.shutdown()


def test_counts_add_up_to_the_published_totals():
    assert [sum(entry.classes.values()) for entry in catalog.CATALOG.values()] == [5000, 100_000, 100_000, 7180]


def test_set_is_downloaded_once_with_plain_progress(zenodo, load_dataset, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    assert not catalog.is_fetched("kather2016")
    assert main(["data", "fetch", "kather2016"]) == 0
    output = capsys.readouterr()
    assert "CC BY 4.0" in output.out and "Downloading kather2016" in output.err and "\r" not in output.err
    catalog.get_archive_path("kather2016").unlink()
    assert catalog.is_fetched("kather2016")
    dataset = load_dataset("kather2016", mpp=("2",))
    assert zenodo.requests == ["/records/53169/files/Kather_texture_2016_image_tiles_5000.zip?download=1"]
    assert (dataset.name, dataset.tiles.paths[0], dataset.tiles.mpp) == ("kather2016", "01_TUMOR/00.png", 0.495)
    assert (dataset.to_record().split, dataset.to_record().credit[:6]) == ("tile", "Kather")
    assert load_dataset("kather2016", group=r"/(\d+)").to_record().split == "group"


@pytest.mark.parametrize("cause", ["answered 404", "checksum is wrong", "connection failed"])
def test_download_error_names_url_and_target_path(zenodo, cause):
    if "404" in cause:
        zenodo.status = 404
    else:
        zenodo.content = zenodo.content[::-1] if "checksum" in cause else zenodo.content[:100]
    with pytest.raises(InputError, match=cause) as raised:
        catalog.fetch_dataset("kather2016")
    assert catalog.CATALOG["kather2016"].url in str(raised.value)
    assert str(catalog.get_archive_path("kather2016")) in str(raised.value)
    assert (len(zenodo.requests) > 1) == ("connection" in cause) and not catalog.is_fetched("kather2016")


def test_download_resumes_after_disconnections_a_rate_limit_and_a_server_error(zenodo):
    zenodo.faults = ["disconnect", 429, 503, *["disconnect"] * 11]
    catalog.fetch_dataset("kather2016")
    assert catalog.get_archive_path("kather2016").read_bytes() == zenodo.content
    offsets = [100, 100, *range(100, 1300, 100)]
    assert [headers["Range"] for headers in zenodo.headers] == [None, *(f"bytes={offset}-" for offset in offsets)]
    assert all(headers["User-Agent"].startswith("histotune/") for headers in zenodo.headers)
    assert 7 in zenodo.delays


@pytest.mark.parametrize("has_ranges", [True, False])
def test_next_command_continues_a_failed_download(zenodo, has_ranges):
    zenodo.faults, zenodo.has_ranges = ["disconnect", *[503] * 9], has_ranges
    with pytest.raises(InputError, match=r"answered 503\. Run this again to resume"):
        catalog.fetch_dataset("kather2016")
    catalog.fetch_dataset("kather2016")
    assert zenodo.headers[-1]["Range"] == "bytes=100-"
    archive = catalog.get_archive_path("kather2016")
    assert archive.read_bytes() == zenodo.content and not list(archive.parent.glob("*.part"))


def test_corrupt_partial_download_is_discarded(zenodo):
    archive = catalog.get_archive_path("kather2016")
    archive.parent.mkdir()
    Path(f"{archive}.part").write_bytes(b"corrupt")
    with pytest.raises(InputError, match="checksum is wrong"):
        catalog.fetch_dataset("kather2016")
    assert catalog.fetch_dataset("kather2016").is_dir()


def test_manually_downloaded_archive_is_verified_and_used(zenodo, load_dataset):
    archive = catalog.get_archive_path("kather2016")
    archive.parent.mkdir()
    archive.write_bytes(zenodo.content[:-1])
    with pytest.raises(InputError, match="not the published archive"):
        load_dataset("kather2016")
    assert archive.exists()
    archive.write_bytes(zenodo.content)
    assert len(load_dataset("kather2016").tiles) == 12
    assert not zenodo.requests


def test_options_are_validated_before_download(zenodo, load_dataset, load_with_external, tmp_path):
    with pytest.raises(InputError, match="names MUC"):
        load_dataset("kather2016", classes=("MUC", "TUM"))
    with pytest.raises(InputError, match="no directory"):
        load_with_external("kather2016", tmp_path / "absent")
    with pytest.raises(InputError, match="Choose from kather2016"):
        catalog.fetch_dataset("kather")
    assert not zenodo.requests
