"""What a Ray worker process does around any job, in a Tune actor or in a task."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Self

import ray

from histotune.execution.failures import JobError, classify_exception
from histotune.execution.worker_environment import WorkerEnvironment


class SharedObjectRef[T]:
    """A value that many jobs need, stored once in Ray's object store."""

    def __init__(self, value: T) -> None:
        self._reference = ray.put(value)
        self.key: str = self._reference.hex()
        """Identifies the value on every node."""

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Tune copies each config, and a copied reference would not keep the value alive.

    def get_value(self) -> T:
        """Fetch the value."""
        value: T = ray.get(self._reference)
        return value


@functools.cache
def _exit_with_node() -> None:
    """Ray lets a worker outlive its node by a minute, in which it would write to a trial that has moved elsewhere."""
    parent_pid = os.getppid()

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


@contextlib.contextmanager
def prepare_worker(environment: SharedObjectRef[WorkerEnvironment] | None, threads: int) -> Iterator[None]:
    """Set this process up for a job, classify its exception, and afterwards free the cached GPU memory."""
    _exit_with_node()
    if not ray.get_gpu_ids():  # Ray leaves all GPUs visible to a worker that was assigned none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch = sys.modules.get("torch")  # Unpickling a job that needs torch has imported it.
    try:
        if environment:
            settings = environment.get_value()
            settings.apply_variables()
            settings.check_storage_access()
        if torch:
            torch.set_num_threads(threads)
        yield
    except Exception as error:
        raise JobError(classify_exception(error)) from None
    finally:
        if torch:
            with contextlib.suppress(RuntimeError):  # After a CUDA error, which has been classified above.
                torch.cuda.empty_cache()
