"""The audit log's links."""

import base64
import hashlib
import hmac
from collections.abc import Sequence

from resect.audit.envelopes import Json, content
from resect.errors import VerificationError

FIRST_LINK = "0" * 64
WITHHELD_HASH = "withheld_sha256"


def link(entry: Json) -> str:
    """What the next entry holds as `previous`."""
    return hashlib.sha256(base64.b64decode(entry["payload"])).hexdigest()


def withhold_entry(entry: Json) -> Json:
    """What a report contains in place of an entry that concerns another request."""
    return {WITHHELD_HASH: link(entry)}


def request_hash(salt: str, request: str) -> str:
    """Stands for a request in the log. Without the salt, no guess at the request can be checked."""
    return hmac.new(bytes.fromhex(salt), request.encode(), "sha256").hexdigest()


def check_links(entries: Sequence[Json], first: int, allow_withheld: bool = False) -> None:
    """That the entries run on from number `first`, each holding the hash of the one before."""
    previous = FIRST_LINK if first == 1 else None
    for number, entry in enumerate(entries, first):
        if allow_withheld and WITHHELD_HASH in entry:
            previous = entry[WITHHELD_HASH]
            continue
        said = content(entry)
        if said["sequence"] != number:
            raise VerificationError(f"audit entry {number} is missing or out of place")
        if previous not in (None, said["previous"]):
            raise VerificationError(f"audit entry {number} does not follow from the one before it")
        previous = link(entry)
