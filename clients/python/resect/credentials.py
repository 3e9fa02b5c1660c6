"""What a client shows a daemon, and how it checks the daemon."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from resect.errors import InputFileError

type File = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Credentials:
    """With any of these the connection uses TLS. `ca` signed the daemon's certificate: public roots by default."""

    token: str | None = field(default=None, repr=False)
    ca: File = None
    cert: File = None
    key: File = None

    @classmethod
    def from_environment(cls, prefix: str = "RESECT") -> Credentials:
        return cls(
            *(os.environ.get(f"{prefix}_{name}") or None for name in ("TOKEN", "CA", "CLIENT_CERT", "CLIENT_KEY"))
        )

    def for_channel(self) -> grpc.ChannelCredentials | None:
        if self == Credentials():
            return None
        if bool(self.cert) != bool(self.key):
            raise InputFileError("a client's certificate and its key go together")
        ca, key, cert = (_read_pem(file) if file else None for file in (self.ca, self.key, self.cert))
        tls = grpc.ssl_channel_credentials(ca, key, cert)
        if not self.token:
            return tls
        return grpc.composite_channel_credentials(tls, grpc.access_token_call_credentials(self.token.strip()))


def _read_pem(file: str | os.PathLike[str]) -> bytes:
    """gRPC would replace an empty CA file with the public roots."""
    try:
        data = Path(file).read_bytes()
    except OSError as error:
        raise InputFileError(f"cannot read {error.filename}: {error.strerror}") from error
    if b"-----BEGIN " not in data:
        raise InputFileError(f"{os.fspath(file)} is {'not in PEM format' if data.strip() else 'empty'}")
    return data
