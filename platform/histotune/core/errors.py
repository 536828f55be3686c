"""Errors that a user can act on. The command line prints their message without a traceback."""

import textwrap


class HistotuneError(Exception):
    """Base class of histotune's errors, and itself the error of a run that failed, for example on a full disk.

    The command line prints the message and exits. `histotune.launch` raises the error to its caller.

    Attributes:
        exit_status: Exit status of the command line, 1.
    """

    exit_status = 1


class InputError(HistotuneError):
    """The data, a flag or an argument is invalid. The message names the cause and how to correct it.

    Attributes:
        exit_status: Exit status of the command line, 2.
    """

    exit_status = 2


def summarize_exception(error: BaseException, max_length: int = 160) -> str:
    """Return another library's error message on one line, without a final period, to embed in another message."""
    return textwrap.shorten(str(error).strip() or type(error).__name__, max_length, placeholder="…").rstrip(".")
