"""Pseudonyms for a run's patients, slides and tiles: HMACs under a random secret that stays in the run directory."""

import contextlib
import hmac
import re
import secrets
from functools import cached_property

from histotune.core.csv_io import encode_csv
from histotune.storage.files import Directory

SECRET_FILE = "pseudonyms.secret"
TABLE_FILE = "pseudonyms.csv"
_DIGEST_LENGTH = 10


class Pseudonymizer:
    """Gives an identifier the same pseudonym throughout one run, and an unrelated one in any other run."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._identifiers: dict[str, str] = {}

    @cached_property
    def _secret(self) -> bytes:
        if secret := self._directory.read_file(SECRET_FILE):
            return secret
        secret = secrets.token_hex(32).encode()
        with contextlib.suppress(OSError):  # A read-only run directory can still be synced, with a temporary secret.
            self._directory.create_file(SECRET_FILE, secret)
        return self._directory.read_file(SECRET_FILE) or secret  # Another process may have created it first.

    def has_stored_secret(self) -> bool:
        """Return whether the secret is in the directory, after trying to create it there."""
        return self._secret == self._directory.read_file(SECRET_FILE)

    def compute_keyed_digest(self, text: str) -> str:
        """Return the hexadecimal HMAC of `text`, against which a guess cannot be tested without the secret."""
        return hmac.digest(self._secret, text.encode(errors="surrogatepass"), "sha256").hex()

    def make_pseudonym(self, kind: str, identifier: str) -> str:
        """Return `KIND-DIGEST`. An `identifier` that already has this form is returned unchanged."""
        if re.fullmatch(rf"{kind}-[0-9a-f]{{{_DIGEST_LENGTH}}}", identifier):
            return identifier
        pseudonym = f"{kind}-{self.compute_keyed_digest(f'{kind}:{identifier}')[:_DIGEST_LENGTH]}"
        self._identifiers[pseudonym] = identifier
        return pseudonym

    def write_table(self) -> None:
        """Write `pseudonyms.csv`, with the identifier of each pseudonym that this object has made."""
        rows = sorted(self._identifiers.items())
        self._directory.write_file(TABLE_FILE, encode_csv(("pseudonym", "identifier"), rows))
