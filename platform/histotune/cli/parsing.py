"""Argument parsing and exit statuses, shared by all entry points."""

import argparse
import os
import select
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from histotune.core.errors import HistotuneError, InputError


class Parser(argparse.ArgumentParser):
    """An argument parser that rejects abbreviated flags, and raises `InputError` instead of exiting."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """Raise `InputError` with `message`."""
        raise InputError(f"{message}. See `{self.prog} --help`.")


type Commands = argparse._SubParsersAction[Parser]


def _is_stdout_closed() -> bool:
    """Return whether the reader of standard output has exited, as opposed to the peer of another pipe or socket."""
    poller = select.poll()
    poller.register(1, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


def run_with_exit_code(command: Callable[[], None]) -> int:
    """Call `command` and return the exit status. A `HistotuneError` or Ctrl-C is printed without a traceback.

    If standard output is closed, as by `| head`, nothing is printed and the status is that of SIGPIPE.
    """
    try:
        try:
            command()
        finally:
            print(end="", flush=True)  # Otherwise buffered output would fail at interpreter exit.
    except BrokenPipeError:
        if not _is_stdout_closed():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except HistotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as interruption:
        print(interruption, file=sys.stderr)
        return 130
    return 0
