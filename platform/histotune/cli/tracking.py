"""`histotune ui` and `histotune sync`."""

import argparse

from histotune.cli.parsing import Commands


def _serve_ui(args: argparse.Namespace) -> None:
    from histotune.tracking.ui import serve_ui

    serve_ui(args.port, lambda line: print(line, flush=True))


def _sync_run(args: argparse.Namespace) -> None:
    from histotune.storage.run_directory import RunDirectory
    from histotune.tracking import mirror, server

    directory = RunDirectory(args.run)
    mirror.sync_run(directory)
    print(f"MLflow at {server.get_redacted_uri()} is up to date with {directory.location}.")


def register_commands(commands: Commands) -> None:
    """Add the `ui` and `sync` commands."""
    ui = commands.add_parser("ui", help="serve the MLflow UI on this machine")
    ui.add_argument("--port", type=int, help="default: 5000, or any free port if 5000 is in use")
    ui.set_defaults(handler=_serve_ui)
    sync = commands.add_parser("sync", help="bring MLflow up to date with a run")
    sync.add_argument("run", metavar="RUN", help="a run directory")
    sync.set_defaults(handler=_sync_run)
