"""The command `histotune report`."""

import argparse

from histotune.cli.parsing import Commands
from histotune.core.errors import HistotuneError


def _run_report(args: argparse.Namespace) -> None:
    from histotune.storage.run_directory import RunDirectory

    directory = RunDirectory(args.run)
    try:
        summary = directory.read_summary()
        from histotune.reports.page import write_report

        # summary.json is not rewritten: it belongs to the study, which may still be running.
        write_report(directory, summary)
    except OSError as error:
        raise HistotuneError(f"Cannot write the report of {directory.location}: {error}.") from error
    print(f"Report: {directory.get_path('report.html')}")


def register_commands(commands: Commands) -> None:
    """Add the `report` parser."""
    parser = commands.add_parser("report", help="regenerate the report of a finished or unfinished run")
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.set_defaults(handler=_run_report)
