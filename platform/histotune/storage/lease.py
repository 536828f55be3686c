"""Exclusive access of one driver to a run directory, through a lease that expires unless it is renewed.

A lease is acquired only by creating a file exclusively: `lease.json`, or `.lease.N.json` for the Nth takeover of an
expired one. The highest generation N is the holder, and each driver writes only its own file, so a delayed write cannot
displace a successor. A driver that takes over first creates its file and then checks that its predecessor's is
unchanged, whereas a holder first renews and then checks for a successor, so at least one of them sees the other.
"""

import contextlib
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace

from histotune.core.errors import HistotuneError, InputError
from histotune.storage.run_directory import RunDirectory

LEASE_FILE = "lease.json"
LIFETIME_SECONDS = 15.0
RENEWAL_INTERVAL_SECONDS = 1.5


class LeaseLostError(HistotuneError):
    """Another driver acquired the lease, so this driver must not write to the run directory."""


@dataclass(frozen=True)
class Lease:
    """Content of a lease file: the holder's unique token, its description, and the expiry in Unix time."""

    token: str
    holder: str
    expires: float


def _get_file_name(generation: int) -> str:
    return f".lease.{generation}.json" if generation else LEASE_FILE


def _list_generations(directory: RunDirectory) -> list[int]:
    matches = (re.fullmatch(r"(?:lease|\.lease\.(\d+))\.json", name) for name in directory.list_names())
    return sorted(int(match[1] or 0) for match in matches if match)


def _read_generation(directory: RunDirectory, generation: int) -> Lease | None:
    try:
        return directory.read_json(_get_file_name(generation), Lease)
    except InputError:  # Treat a corrupt file as expired: a live holder rewrites it at its next renewal.
        return Lease("", "an earlier driver", 0)


def read_lease(directory: RunDirectory) -> Lease | None:
    """Return the latest lease of `directory`, which may have expired, or None."""
    return _read_generation(directory, max(_list_generations(directory), default=0))


def is_held(directory: RunDirectory) -> bool:
    """Return whether `directory` has an unexpired lease."""
    lease = read_lease(directory)
    return lease is not None and lease.expires > time.time()


def is_driver_alive(directory: RunDirectory, timeout_seconds: float = LIFETIME_SECONDS) -> bool:
    """Wait for a lease renewal: the lease of a driver that was just killed is unexpired, but is not renewed."""
    initial, deadline = read_lease(directory), time.monotonic() + timeout_seconds
    while is_held(directory) and time.monotonic() < deadline:
        if read_lease(directory) != initial:
            return True
        time.sleep(RENEWAL_INTERVAL_SECONDS / 5)
    return False


def _wait_for_expiry(directory: RunDirectory, log_message: Callable[[str], None]) -> tuple[int, Lease | None]:
    """Return the generation to create, and the expired lease that it succeeds. Raise `InputError` on a renewal."""
    generation = max(_list_generations(directory), default=0)
    initial = _read_generation(directory, generation)
    if initial is None:
        return 0, None
    # The holder's clock may be skewed, so even a lease that appears expired gets three renewal intervals.
    timeout_seconds = min(LIFETIME_SECONDS, max(initial.expires - time.time(), 3 * RENEWAL_INTERVAL_SECONDS))
    log_message(f"Waiting up to {timeout_seconds:.0f} s to see whether {initial.holder} still uses the run directory.")
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_INTERVAL_SECONDS / 5)
        if (current := _read_generation(directory, generation)) is None:
            return 0, None
        if current != initial:
            raise _make_in_use_error(directory, current.holder)
    return generation + 1, initial


def _acquire_lease(directory: RunDirectory, log_message: Callable[[str], None]) -> tuple[int, Lease]:
    """Create the next lease file, and return its generation and content. Raise `InputError` if another driver wins."""
    generation, predecessor = _wait_for_expiry(directory, log_message)
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    lease = Lease(uuid.uuid4().hex, holder, time.time() + LIFETIME_SECONDS)
    directory.create_file(_get_file_name(generation), json.dumps(asdict(lease)).encode())
    # The content decides, because an S3 client that retries a successful request is told that the file exists.
    if _read_generation(directory, generation) == lease:
        is_predecessor_unchanged = predecessor is None or _read_generation(directory, generation - 1) == predecessor
        if is_predecessor_unchanged and _list_generations(directory)[-1:] == [generation]:
            return generation, lease
        directory.remove_file(_get_file_name(generation))
    raise _make_in_use_error(directory, "another driver")


def _make_in_use_error(directory: RunDirectory, holder: str) -> InputError:
    return InputError(f"{directory.location} is in use by {holder}. Wait for it, or choose another --out.")


@contextlib.contextmanager
def hold_lease(directory: RunDirectory, log_message: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Acquire the lease of `directory`, and renew it in a thread until the block exits.

    Yields:
        A function that raises `LeaseLostError` if another driver has taken over the lease.

    Raises:
        InputError: Another running driver holds the lease.
    """
    generation, lease = _acquire_lease(directory, log_message)
    released, lost = threading.Event(), threading.Event()

    def renew_lease() -> None:
        nonlocal lease
        renewed = replace(lease, expires=time.time() + LIFETIME_SECONDS)
        directory.write_json(_get_file_name(generation), renewed, Lease)
        if verify_ownership():
            lease = renewed

    def verify_ownership() -> bool:
        has_successor = directory.read_file(_get_file_name(generation + 1)) is not None
        stored = _read_generation(directory, generation)  # A successor removes the file when it exits.
        if has_successor or stored is None or stored.token not in (lease.token, ""):
            lost.set()
        return not lost.is_set()

    def renew_until_released() -> None:
        while not released.wait(RENEWAL_INTERVAL_SECONDS):
            with contextlib.suppress(OSError):  # Retry at the next interval.
                if verify_ownership():
                    renew_lease()

    def check_lease() -> None:
        # Renewals are overdue if this process, including the renewal thread, was suspended.
        if lease.expires - time.time() < LIFETIME_SECONDS - 2 * RENEWAL_INTERVAL_SECONDS:
            with contextlib.suppress(OSError):
                verify_ownership()
        if lost.is_set():
            raise LeaseLostError(f"Another driver has taken over {directory.location}.")

    renewal_thread = threading.Thread(target=renew_until_released, daemon=True)
    renewal_thread.start()
    try:
        yield check_lease
    finally:
        released.set()
        renewal_thread.join()
        with contextlib.suppress(OSError):
            if verify_ownership():
                for expired_generation in range(generation + 1):  # Oldest first, so no predecessor becomes the latest.
                    directory.remove_file(_get_file_name(expired_generation))
