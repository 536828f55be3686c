"""Removal of everything that histotune has cached of a user's tiles on this machine."""

from histotune.core.paths import get_home_directory, get_node_cache_directory
from histotune.data import cache, pixel_store
from histotune.storage import chunk_cache
from histotune.storage.files import translate_storage_errors


def clean_caches() -> tuple[int, int]:
    """Remove the caches that are not in use, and return the number of bytes removed and the number remaining."""
    node_directory = get_node_cache_directory()
    roots = node_directory, get_home_directory() / "data"

    def measure_caches() -> int:
        directories = [node_directory / "pixels", node_directory / "scans"]
        directories += [root / kind for root in roots for kind in cache.SOURCE_COPY_KINDS]
        entries = [entry for directory in directories for entry in cache.list_entries(directory)]
        return cache.sum_file_sizes([*entries, *node_directory.glob("trunks/*/*.chunk")])

    with translate_storage_errors("clean", str(node_directory)):
        initial_bytes = measure_caches()
        chunk_cache.remove_caches([path.parent.name for path in node_directory.glob("trunks/*/users")])
        pixel_store.remove_unused_stores()
        for root in roots:
            cache.evict_source_copies(root, limit_bytes=0)
        for path in cache.list_entries(node_directory / "scans"):
            if path.suffix == ".npy":  # A running scan owns the other files.
                cache.remove_path(path)
        remaining_bytes = measure_caches()
    return max(0, initial_bytes - remaining_bytes), remaining_bytes
