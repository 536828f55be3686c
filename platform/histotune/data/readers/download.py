"""Resumable download of a large file over HTTP."""

from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from histotune.core.version import __version__

TIMEOUT_SECONDS = (8, 60)
"""The connect and read timeouts."""
RETRY = Retry(total=8, status_forcelist=(408, 429, 500, 502, 503, 504), backoff_factor=1, raise_on_status=False)
"""Waits for about four minutes in total, or for as long as a `Retry-After` header asks."""
INITIAL_CONNECT_RETRIES = 1
"""Until the server has responded once, so that an offline machine fails fast."""
CHUNK_BYTES = 1 << 16


def download_file(url: str, path: Path, size_bytes: int, on_progress: Callable[[int], None]) -> None:
    """Append the missing part of `url` to `path`, until it has `size_bytes` or the server's file ends.

    Args:
        url: The address of the file.
        path: The output file, which may hold the start of an earlier download. It is kept after an error.
        size_bytes: The expected size.
        on_progress: Called with the number of bytes in `path`.

    Raises:
        OSError: The disk failed, or the server did so until `RETRY` was exhausted.
    """
    adapter = HTTPAdapter(max_retries=RETRY.new(connect=INITIAL_CONNECT_RETRIES))
    with requests.Session() as session, path.open("ab") as file:
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        # Zenodo has refused the default User-Agent. A range of compressed content could not be appended.
        session.headers.update({"User-Agent": f"histotune/{__version__}", "Accept-Encoding": "identity"})
        stream_retry, max_offset = RETRY, file.tell()
        while (offset := file.tell()) < size_bytes:
            headers = {"Range": f"bytes={offset}-"} if offset else {}
            with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
                adapter.max_retries = RETRY
                response.raise_for_status()
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # The response starts at byte 0.
                    file.truncate(file.seek(0))
                try:
                    for chunk in response.iter_content(CHUNK_BYTES):
                        file.write(chunk)
                        on_progress(file.tell())
                    return
                except requests.RequestException:  # The adapter retries only until the headers have arrived.
                    if file.tell() > max_offset:
                        stream_retry, max_offset = RETRY, file.tell()
                    if not stream_retry.total:
                        raise
            stream_retry = stream_retry.increment()
            stream_retry.sleep()
