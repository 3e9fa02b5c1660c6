"""The audit log: a chain of signed entries, each of which holds the hash of the one before."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib.signer import CryptoSigner

from resect.audit import envelopes
from resect.audit.chain import FIRST_LINK, check_links, link
from resect.errors import VerificationError
from resect_server.errors import DamagedFile
from resect_server.ledger.database import Database
from resect_server.ledger.files import write_durably


@dataclass(frozen=True)
class Deed:
    """What an entry records. It holds nothing of a request but `request_hash`, which is salted."""

    action: str
    caller: str
    revision: int
    digest_before: str
    digest_after: str
    ablation_ids: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    reason: str = ""
    request_hash: str = ""


class AuditLog:
    def __init__(self, database: Database, key_file: Path) -> None:
        self._database = database
        if not key_file.exists() and not self._last():
            pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
            write_durably(
                key_file, Ed25519PrivateKey.generate().private_bytes(pem, pkcs8, serialization.NoEncryption())
            )
        try:
            key = serialization.load_pem_private_key(key_file.read_bytes(), None)
        except (OSError, ValueError) as error:
            raise DamagedFile(f"{key_file} is missing or damaged: restore it from a backup") from error
        self._signer = CryptoSigner(key)
        self.key_id = self._signer.public_key.keyid
        self.public_pem = (
            key.public_key()
            .public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
            .decode()
        )

    def sign(self, kind: str, content: Mapping[str, Any]) -> envelopes.Json:
        return envelopes.seal(kind, content, self._signer)

    def append(self, deed: Deed) -> None:
        with self._database.transaction():
            sequence, previous = self._end()
            content = {"sequence": sequence + 1, "previous": previous, "time": now()} | asdict(deed)
            # Reports contain the hashes of other callers' entries, whose other fields can be guessed.
            content["nonce"] = secrets.token_hex(16)
            envelope = json.dumps(self.sign(envelopes.ENTRY, content))
            self._database.run("INSERT INTO audit VALUES (?, ?)", sequence + 1, envelope)

    def page(self, after: int, limit: int) -> tuple[list[envelopes.Json], envelopes.Json | None]:
        """Entries, and if they are the last, a seal on the log's end."""
        with self._database.transaction():
            rows = self._database.run("SELECT * FROM audit WHERE sequence > ? ORDER BY 1 LIMIT ?", after, limit)
            sequence, last = self._end()
        ended = not rows or rows[-1][0] == sequence
        seal = self.sign(envelopes.LOG, {"time": now(), "entries": sequence, "last": last}) if ended else None
        return [json.loads(envelope) for _, envelope in rows], seal

    def entries(self, revision: int) -> list[envelopes.Json]:
        """The whole log, once it is seen to have no gap and to reach `revision`."""
        found = [
            json.loads(envelope) for (envelope,) in self._database.run("SELECT envelope FROM audit ORDER BY sequence")
        ]
        try:
            check_links(found, first=1)
            if found and max(envelopes.content(entry)["revision"] for entry in found) < revision:
                raise VerificationError(f"no audit entry records revision {revision}")
        except VerificationError as error:
            raise DamagedFile(f"the audit log is damaged, so restore the state folder: {error}") from error
        return found

    def get_last_time(self) -> str | None:
        """The time of the last entry, in RFC 3339."""
        return next((envelopes.content(json.loads(envelope))["time"] for _, envelope in self._last()), None)

    def _last(self) -> list[Any]:
        return self._database.run("SELECT * FROM audit ORDER BY sequence DESC LIMIT 1")

    def _end(self) -> tuple[int, str]:
        for sequence, envelope in self._last():
            return sequence, link(json.loads(envelope))
        return 0, FIRST_LINK


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
