"""Reads and validates the TLS files. gRPC reports no cause for a bad one, and takes an empty CA file for no CA."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from resect_server.errors import StartError


@dataclass(frozen=True)
class TlsConfig:
    """All in PEM."""

    cert_chain: bytes
    private_key: bytes = field(repr=False)
    client_ca: bytes | None


def load_tls_config(cert_path: Path, key_path: Path, client_ca_path: Path | None) -> TlsConfig:
    chain = _load_certificates("--tls-cert", cert_path)
    for problem in filter(None, map(_describe_invalid_period, chain)):
        raise StartError(f"--tls-cert {cert_path}: {problem}")
    key_pem = read_required_file("--tls-key", key_path)
    try:
        private_key = load_pem_private_key(key_pem, password=None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise StartError(f"--tls-key {key_path}: the file has no unencrypted private key in PEM format") from None
    if private_key.public_key() != chain[0].public_key():
        raise StartError(f"--tls-key {key_path}: the key does not match the first certificate in {cert_path}")
    return TlsConfig(_encode_pem(chain), key_pem, _load_client_ca(client_ca_path) if client_ca_path else None)


def read_required_file(flag: str, path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartError(f"{flag} {path}: the file is unreadable: {error.strerror}") from None
    if not data.strip():
        raise StartError(f"{flag} {path}: the file is empty")
    return data


def _load_client_ca(path: Path) -> bytes:
    """During a rotation, a bundle has expired certificates beside the valid one."""
    certificates = _load_certificates("--tls-client-ca", path)
    if all(problems := [_describe_invalid_period(certificate) for certificate in certificates]):
        raise StartError(f"--tls-client-ca {path}: {problems[0]}")
    return _encode_pem(certificates)


def _load_certificates(flag: str, path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(read_required_file(flag, path))
    except ValueError, x509.InvalidVersion:
        raise StartError(f"{flag} {path}: the file has no certificate in PEM format, or a malformed one") from None


def _describe_invalid_period(certificate: x509.Certificate) -> str:
    """Empty if `certificate` is valid now."""
    now, name = datetime.now(UTC), f"the certificate {certificate.subject.rfc4514_string()!r}"
    if now > certificate.not_valid_after_utc:
        return f"{name} expired at {certificate.not_valid_after_utc.isoformat()}"
    if now < certificate.not_valid_before_utc:
        return f"{name} is not valid before {certificate.not_valid_before_utc.isoformat()}"
    return ""


def _encode_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)
