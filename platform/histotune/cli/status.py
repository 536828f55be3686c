"""The commands `histotune status` and `histotune list`."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from histotune.cli.parsing import Commands
from histotune.core.errors import HistotuneError, InputError
from histotune.core.formatting import METRIC_LABELS, format_duration

if TYPE_CHECKING:
    from histotune.storage.run_directory import RunDirectory
    from histotune.storage.run_status import RunOverview, TrialProgress

MAX_READER_THREADS = 16
"""Runs are read concurrently, since each running one takes a lease renewal."""


def _format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _format_progress(run: "RunOverview") -> str:
    count = sum(count for status, count in run.trial_counts.items() if status not in ("running", "interrupted"))
    return f"{count} of {max(count, run.planned_trial_count)}" if run.planned_trial_count else str(count)


def _describe_trial(run: "RunOverview", trial: "TrialProgress") -> str:
    text = f"{trial.stage}: {trial.name}" + f" on {trial.dataset}" * (run.datasets != [trial.dataset])
    if trial.status != "finished":
        text += f", {trial.epochs_run:g} of {trial.epochs} epochs"
    if trial.validation:
        text += f", validation {METRIC_LABELS[run.metric]} {trial.validation[run.metric]:.4f}"
    return text


def _iterate_status_lines(run: "RunOverview") -> Iterator[tuple[str, str]]:
    yield "Run", run.location + f", revision {run.revision}" * (run.revision > 1)
    yield "Study", f"{run.study} on {', '.join(run.datasets)}"
    if run.driver_alive:
        yield "Status", f"running, in {run.driver}"
    else:
        yield "Status", run.status + "; no driver is running, and the same command resumes" * (run.status != "finished")
    if run.error:
        yield "Error", run.error
    elapsed = f", {format_duration(time.time() - run.started)} ago" * run.driver_alive
    yield "Started", _format_time(run.started) + elapsed
    if run.ended:
        yield "Ended", _format_time(run.ended)
    if run.completed_stages:
        yield "Stages done", ", ".join(run.completed_stages)
    counts = ", ".join(f"{count} {status}" for status, count in run.trial_counts.items())
    yield "Trials done", _format_progress(run) + f" ({counts})" * bool(counts)
    for trial in run.running_trials:
        yield "Running", _describe_trial(run, trial)
    for trial in run.best_trials:
        yield "Best trial", _describe_trial(run, trial)
        values = trial.hyperparameters.items()
        yield "", " ".join(f"{k}={value:.4g}" if isinstance(value, float) else f"{k}={value}" for k, value in values)
    for model in run.best_models:
        metric = run.metric if run.metric in model.test else "accuracy"  # Formats 1 and 2 have no test loss.
        yield "Best model", f"{model.name}, test {METRIC_LABELS[metric]} {model.test[metric]:.4f}"
    if run.verdict:
        yield "Verdict", run.verdict


def _show_status(args: argparse.Namespace) -> None:
    from histotune.storage.run_directory import RunDirectory
    from histotune.storage.run_status import read_run_overview

    run = read_run_overview(RunDirectory(args.run))
    if args.json:
        print(json.dumps(asdict(run), indent=2))
        return
    for title, text in _iterate_status_lines(run):
        print(f"{title:<13}{text}")


def _read_overview_or_error(directory: "RunDirectory") -> "RunOverview | str":
    from histotune.storage.run_status import read_run_overview

    try:
        return read_run_overview(directory)
    except HistotuneError as error:
        return str(error)


def _make_list_row(run: "RunOverview") -> tuple[str, ...]:
    scores = [trial.validation[run.metric] for trial in run.best_trials]
    # Scores on several datasets or folds are not comparable, so their mean is shown.
    best = f"{METRIC_LABELS[run.metric]} {sum(scores) / len(scores):.4f}" if scores else ""
    best += " (mean)" * (len(scores) > 1)
    started, datasets = _format_time(run.started), ", ".join(run.datasets)
    return started, run.status, run.study, datasets, _format_progress(run), best, run.location


def _list_runs(args: argparse.Namespace) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from histotune.storage import run_index

    run_directories = [] if args.directories else run_index.find_indexed_runs()
    for location in args.directories:
        if not (directories := run_index.find_runs(location)):
            raise InputError(f"{location} is not a run directory, and has none among its direct subdirectories.")
        run_directories += directories
    by_location = {directory.location: directory for directory in run_directories}
    with ThreadPoolExecutor(MAX_READER_THREADS) as executor:
        results = dict(zip(by_location, executor.map(_read_overview_or_error, by_location.values()), strict=True))
    runs = sorted((run for run in results.values() if not isinstance(run, str)), key=lambda run: -run.started)
    errors = {location: error for location, error in results.items() if isinstance(error, str)}
    if args.json:
        damaged = [{"location": location, "status": "unreadable", "error": text} for location, text in errors.items()]
        print(json.dumps([*map(asdict, runs), *damaged], indent=2))
        return
    if not results:
        print("There is no run yet. To list the runs in another directory, pass it: histotune list DIR")
        return
    rows = [("Started", "Status", "Study", "Data", "Trials", "Best validation", "Run"), *map(_make_list_row, runs)]
    rows += [("", "unreadable", "", "", "", "", location) for location in errors]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for error in errors.values():
        print(f"warning: {error}", file=sys.stderr)


def register_commands(commands: Commands) -> None:
    """Add the `status` and `list` parsers."""
    status = commands.add_parser("status", help="show the progress and the best trial of a run, also while it runs")
    status.add_argument("run", metavar="RUN", help="a run directory")
    status.set_defaults(handler=_show_status)
    listing = commands.add_parser("list", help="list your runs, newest first")
    listing.add_argument(
        "directories",
        nargs="*",
        metavar="DIR",
        help="list the runs in these directories, not all that you have started",
    )
    listing.set_defaults(handler=_list_runs)
    for parser in (status, listing):
        parser.add_argument("--json", action="store_true", help="print JSON")
