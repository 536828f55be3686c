"""The entry point of `searches/aggregate_stats.py`. It trains nothing, so it starts no cluster."""

import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from histotune.cli.parsing import Parser, run_with_exit_code
from histotune.core.errors import HistotuneError, InputError


def aggregate_runs(run_locations: Sequence[str], output_location: str, description: str) -> None:
    """Compare the models of finished runs, and write the result as a run directory at `output_location`."""
    from histotune.reports.aggregate import join_runs
    from histotune.reports.page import write_report
    from histotune.reports.results import AGGREGATE_STUDY, compute_verdict
    from histotune.storage.lease import hold_lease
    from histotune.storage.output_directory import resolve_output_directory
    from histotune.tracking.background_sync import sync_in_background

    directory = resolve_output_directory(output_location)
    previous = None if directory.read_file("summary.json") is None else directory.read_summary()
    if previous and previous.study != AGGREGATE_STUDY:
        raise InputError(
            f"{directory.location} holds a run of {previous.study}, which would be overwritten. Choose another --out."
        )
    summary, tile_digests = join_runs(run_locations, description)
    if previous and previous.settings == summary.settings:  # Repeating a job reuses its MLflow run.
        summary = replace(summary, id=previous.id, started=previous.started)
    with hold_lease(directory, print):
        directory.write_summary(summary)
        with sync_in_background(directory, print):
            try:
                for dataset, digests in tile_digests.items():
                    directory.write_tile_digests(dataset, sorted(digests))
                verdict = compute_verdict(directory, summary)
                finished = replace(summary, status="finished", ended=time.time(), verdict=verdict)
                write_report(directory, finished)
                directory.write_summary(finished)
            except BaseException as error:
                with contextlib.suppress(OSError):
                    directory.write_summary(replace(summary, status="failed", ended=time.time(), error=str(error)))
                raise
            print(*(verdict[key] for key in ("headline", "text") if verdict), sep="\n", end="\n\n")
            print(f"Report: {directory.get_path('report.html')}")
            for name in dict.fromkeys((f"{summary.metric}.csv", "mcc.csv")):
                if name in directory.list_names("tables"):
                    print(f"Table:  {directory.get_path(f'tables/{name}')}")


def main(description: str) -> NoReturn:
    """Parse the command line, aggregate the runs and exit."""

    def run_command() -> None:
        parser = Parser(prog="aggregate_stats", description=description)
        parser.add_argument("runs", nargs="+", metavar="RUN", help="directories of finished runs of one study")
        parser.add_argument("--out", required=True, metavar="DIR", help="a new directory, or an earlier aggregate's")
        args = parser.parse_intermixed_args()
        try:
            aggregate_runs(args.runs, args.out, description.partition("\n")[0])
        except BrokenPipeError:
            raise
        except OSError as error:
            raise HistotuneError(f"{error}. Fix the cause, then run the same command again.") from error

    sys.exit(run_with_exit_code(run_command))
