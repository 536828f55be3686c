"""`histotune cache clean`."""

import argparse

from histotune.cli.parsing import Commands
from histotune.core.formatting import format_bytes


def _clean_caches(_: argparse.Namespace) -> None:
    from histotune.storage.cache_cleanup import clean_caches

    removed_bytes, remaining_bytes = clean_caches()
    print(f"Removed {format_bytes(removed_bytes)} of caches. Runs, models and downloaded public datasets are kept.")
    if remaining_bytes:
        print(f"Kept {format_bytes(remaining_bytes)} that a running study may need. Run this again when it has ended.")


def register_commands(commands: Commands) -> None:
    """Add the `cache` command."""
    cache = commands.add_parser("cache", help="manage this machine's caches")
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    clean = actions.add_parser("clean", help="remove the cached pixels, features and copies of your tiles")
    clean.set_defaults(handler=_clean_caches)
