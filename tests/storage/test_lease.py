import contextlib
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from histotune.core.errors import InputError
from histotune.storage import lease
from histotune.storage.run_directory import RunDirectory

DRIVER_SOURCE = """
import sys
from histotune.storage import lease
from histotune.storage.run_directory import RunDirectory
lease.LIFETIME_SECONDS, lease.RENEWAL_INTERVAL_SECONDS = 1.5, 0.15
with lease.hold_lease(RunDirectory(sys.argv[1]), print) as check_lease:
    print("held", flush=True)
    input()
    check_lease()
"""


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LIFETIME_SECONDS", 1.5)
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_SECONDS", 0.15)
    return RunDirectory(tmp_path)


@contextlib.contextmanager
def start_driver(directory):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER_SOURCE, directory.location], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "held\n"
            yield process
        finally:
            process.kill()


def test_second_driver_is_rejected_only_while_the_lease_is_renewed(directory):
    messages = []
    with start_driver(directory) as first_driver:
        with (
            pytest.raises(InputError, match=f"in use by process {first_driver.pid}"),
            lease.hold_lease(directory, messages.append),
        ):
            pass
        first_driver.kill()
        first_driver.wait()
        with lease.hold_lease(directory, messages.append) as check_lease:
            check_lease()
            assert lease.is_held(directory)
    assert [line.startswith("Waiting up to") for line in messages] == [True, True]
    assert directory.list_names() == []


def test_suspended_driver_detects_a_takeover_before_it_writes(directory):
    with start_driver(directory) as first_driver:
        first_driver.send_signal(signal.SIGSTOP)
        first_driver.stdin.write("\n")
        first_driver.stdin.flush()
        with lease.hold_lease(directory, print):
            pass
        first_driver.send_signal(signal.SIGCONT)
        assert "Another driver has taken over" in first_driver.stderr.read()
    assert directory.list_names() == []


def test_truncated_lease_file_counts_as_expired(directory):
    directory.write_file(lease.LEASE_FILE, b'{"token": "a')
    assert not lease.is_held(directory)
    with lease.hold_lease(directory, print):
        assert lease.is_held(directory)


@pytest.mark.parametrize("is_local", [True, False], ids=["local", "object store"])
@pytest.mark.parametrize("has_expired_lease", [False, True], ids=["new", "takeover"])
def test_only_one_of_two_drivers_acquires_the_lease_despite_a_slow_write(
    directory, bucket, is_local, has_expired_lease
):
    location = directory.location if is_local else bucket.location
    if has_expired_lease:
        RunDirectory(location).write_json(lease.LEASE_FILE, lease.Lease("token", "a killed driver", 0), lease.Lease)
    is_writing, may_write = threading.Event(), threading.Event()

    class SlowDirectory(RunDirectory):
        def create_file(self, name, content):
            is_writing.set()
            may_write.wait(30)
            return super().create_file(name, content)

    def run_slow_driver():
        with lease.hold_lease(SlowDirectory(location), print):
            pass

    with ThreadPoolExecutor(1) as pool:
        slow_driver = pool.submit(run_slow_driver)
        assert is_writing.wait(30)
        with lease.hold_lease(RunDirectory(location), print) as check_lease:
            may_write.set()
            with pytest.raises(InputError, match="in use by another driver"):
                slow_driver.result()
            time.sleep(2 * lease.RENEWAL_INTERVAL_SECONDS)
            check_lease()
    assert RunDirectory(location).list_names() == []


def test_delayed_renewal_does_not_displace_the_successor(directory):
    may_write = threading.Event()

    class SlowDirectory(RunDirectory):
        def write_file(self, name, content):
            may_write.wait(30)
            super().write_file(name, content)

    with (
        lease.hold_lease(SlowDirectory(directory.location), print) as check_first_lease,
        lease.hold_lease(directory, print) as check_second_lease,
    ):
        may_write.set()
        time.sleep(3 * lease.RENEWAL_INTERVAL_SECONDS)
        with pytest.raises(lease.LeaseLostError):
            check_first_lease()
        check_second_lease()
    assert directory.list_names() == []
