import shutil

from histotune.cli import main
from histotune.data import cache
from histotune.data.dataset import load_datasets
from histotune.data.options import Reading
from histotune.data.pixel_cache import load_pixels
from histotune.data.readers import demo
from histotune.storage import chunk_cache


def list_cached_suffixes(home):
    return {path.suffix for path in home.rglob("*") if path.is_file() and path.stat().st_size} - {".lock"}


def test_clean_removes_every_copy_of_the_tiles_unless_it_is_in_use(private_home, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(chunk_cache, "MIN_FREE_BYTES", 0)
    demo_root = load_datasets([demo.NAME], [], Reading(), 42)[0][0].tiles.root
    archive = shutil.make_archive(tmp_path / "tiles", "zip", demo_root)
    shutil.rmtree(demo_root)
    pixels = load_pixels(load_datasets([archive], [], Reading(), 42)[0][0].val, 8)
    chunks = chunk_cache.ChunkCache("key", 1, 10)
    chunks.write_chunk(0, b"features")
    (private_home / "data" / "extracted" / "notes.txt").write_text("A user's file.")

    assert main(["cache", "clean"]) == 0
    assert "a running study may need" in capsys.readouterr().out
    assert {".u8", ".chunk", ".png"} <= list_cached_suffixes(private_home)

    del pixels
    cache.release_source_copies()
    chunks.close()
    assert main(["cache", "clean"]) == 0
    assert "running study" not in capsys.readouterr().out
    assert list_cached_suffixes(private_home) == {".txt"}
    assert len(load_pixels(load_datasets([archive], [], Reading(), 42)[0][0].val, 8))


def test_clean_succeeds_without_a_cache(capsys):
    assert main(["cache", "clean"]) == 0
    assert capsys.readouterr().out.startswith("Removed 0.0 MB")
