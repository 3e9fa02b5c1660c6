"""Signed statements: JSON in DSSE envelopes, under Ed25519."""

import base64
import copy
import json
from collections.abc import Mapping
from typing import Any

from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib import exceptions
from securesystemslib.dsse import Envelope
from securesystemslib.signer import Key, Signer, SSlibKey

from resect.errors import VerificationError

ENTRY, LOG, REPORT, MANIFEST = (f"application/vnd.resect.{k}.v1+json" for k in ("entry", "log", "report", "manifest"))
REPORT_FORMAT = 2
"""A report's `report_format`. Format 1 has no such field."""

PAGE_MARK = "<!-- signed report\n"
PAGE_END = "\n-->\n"

type Json = dict[str, Any]


def seal(kind: str, statement: Mapping[str, Any], signer: Signer) -> Json:
    envelope = Envelope(json.dumps(statement, ensure_ascii=False, separators=(",", ":")).encode(), kind, {})
    envelope.sign(signer)
    return envelope.to_dict()


def content(envelope: Json) -> Json:
    """What an envelope says, unchecked."""
    statement: Json = json.loads(base64.b64decode(envelope["payload"]))
    return statement


def readable(envelope: Json) -> str:
    """The envelope as a file, with its payload repeated for people to read."""
    return json.dumps({"content": content(envelope), **envelope}, ensure_ascii=False, indent=1) + "\n"


def public_key(pem: str | bytes) -> Key:
    try:
        return SSlibKey.from_crypto(load_pem_public_key(pem.encode() if isinstance(pem, str) else pem))
    except ValueError:
        raise VerificationError("the key is not a public key in PEM: get one with `resect key`") from None


def opened(envelope: Json, key: Key, what: str) -> Json:
    """What an envelope says, if the key signed just that. `what` names it in the error."""
    try:
        bare = {name: envelope[name] for name in ("payload", "payloadType", "signatures")}
        parsed = Envelope.from_dict(copy.deepcopy(bare))
    except KeyError, TypeError, ValueError, AttributeError, exceptions.FormatError:
        raise VerificationError(f"{what} is not a signed envelope, or has been changed") from None
    if key.keyid not in parsed.signatures:
        raise VerificationError(f"{what} was not signed with this key, whose id is {key.keyid[:16]}")
    try:
        parsed.verify([key], 1)
    except exceptions.VerificationError:
        raise VerificationError(f"{what} has been changed since it was signed") from None
    # Base64 has more than one spelling of the same bytes.
    if parsed.to_dict() != bare:
        raise VerificationError(f"{what} has been changed since it was signed")
    return content(bare)
