"""Polling for conditions that another thread or process makes true."""

import time


def wait_until(condition, description, timeout_seconds=300):
    """Call `condition` until it returns a truthy value, and return that value.

    Raises:
        TimeoutError: After `timeout_seconds`. The message ends with `description`.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description}.")
        time.sleep(0.05)
    return result
