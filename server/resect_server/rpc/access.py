"""Who may call what. docs/access.md gives the rules."""

import hashlib
import ipaddress
import pwd
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message

from resect.errors import InputFileError
from resect.peers import UserId, find_peer_user, get_default_users
from resect.policy import FORWARDED_HEADER
from resect.tables import Columns, read_table
from resect_server.errors import Cancelled, Forbidden, StartError, Unauthenticated
from resect_server.rpc.tls import load_tls_config, read_required_file

TOKENS = Columns(("name", "role", "token"))
ROLES = ("reader", "editor")
MIN_TOKEN_CHARACTERS = 24
READERS_MAY_SET = {
    "GetStatusRequest": set(),
    "ProbeRequest": {
        "prompt",
        "messages",
        "images",
        "max_new_tokens",
        "temperature",
        "expected_answer",
        "top_tokens",
        "seed",
    },
}
"""A field that is not named here is closed to readers, so a new one cannot lead behind the current weights unseen."""


@dataclass(frozen=True)
class Security:
    cert: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    tokens: Path | None = None
    allowed_users: tuple[str, ...] = ()


class Access:
    """`host` is None for a Unix socket, whose file mode admits only its owner."""

    def __init__(self, security: Security, host: str | None) -> None:
        if bool(security.cert) != bool(security.key):
            raise StartError("--tls-cert and --tls-key go together")
        has_credentials = bool(security.client_ca or security.tokens)
        if has_credentials and not security.cert:
            raise StartError("--tls-client-ca and --tokens need --tls-cert and --tls-key")
        if security.allowed_users and (has_credentials or host is None):
            raise StartError("--allow-user cannot be combined with --tokens, --tls-client-ca or a Unix socket")
        self._listen_ips = set() if has_credentials or host is None else _resolve_host(host)
        if not all(ipaddress.ip_address(ip).is_loopback for ip in self._listen_ips):
            raise StartError(
                f"{host} is beyond loopback: that takes --tls-cert, --tls-key, and --tokens or --tls-client-ca"
            )
        self._security, self._has_credentials, self._is_unix_socket = security, has_credentials, host is None
        self._allowed_users = get_default_users() | set(map(_resolve_user, security.allowed_users))
        self._holders = _read_tokens(security.tokens) if security.tokens else None
        self.tls = None
        if security.cert and security.key:
            self.tls = load_tls_config(security.cert, security.key, security.client_ca)
        self.port = 0
        """The bound TCP port. No local user is admitted until it is set."""

    def credentials(self) -> grpc.ServerCredentials | None:
        if not (tls := self.tls):
            return None
        requires_certificate = self._security.client_ca is not None
        return grpc.ssl_server_credentials([(tls.private_key, tls.cert_chain)], tls.client_ca, requires_certificate)

    def admit(self, request: Message, context: grpc.ServicerContext) -> str:
        """The caller's identity, if it may make this request."""
        identity, role = self.authenticate(context)
        allowed = READERS_MAY_SET.get(request.DESCRIPTOR.name)
        if role == "reader" and (allowed is None or any(f.name not in allowed for f, _ in request.ListFields())):
            raise Forbidden("a reader may only call GetStatus, and Probe on the current weights")
        return identity

    def authenticate(self, context: grpc.ServicerContext) -> tuple[str, str]:
        """The caller's identity and role."""
        metadata = dict(context.invocation_metadata())
        if self._has_credentials:
            name, role = self.holder(str(metadata.get("authorization", "")))
            names = [name, *(identity.decode(errors="replace") for identity in context.peer_identities() or ())]
        elif FORWARDED_HEADER in metadata:
            raise Unauthenticated("this daemon has no --tokens, so a console cannot call it for another user")
        else:
            names, role = ["socket owner" if self._is_unix_socket else f"uid {self._get_peer_user(context)}"], "editor"
        source = unquote(context.peer()).rpartition(":")[0]
        return f"{', '.join(filter(None, names)) or 'unnamed certificate'}, from {source}", role

    def _get_peer_user(self, context: grpc.ServicerContext) -> UserId:
        host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
        # gRPC does not say which of the listening addresses the peer connected to, so every match must be allowed.
        matches = (find_peer_user((host.strip("[]"), int(port)), (ip, self.port)) for ip in self._listen_ips if port)
        users = {user for user in matches if user is not None}
        # Checked after the lookup: once a connection is closed, another user's can have its address.
        if not context.is_active():
            raise Cancelled("the call was cancelled or passed its deadline, and changed nothing")
        if not users or not users <= self._allowed_users:
            raise Unauthenticated(
                "this daemon is private to the user that runs it: call it as that user, "
                "or start it with --allow-user or --tokens"
            )
        return users.pop()

    def holder(self, authorization: str) -> tuple[str, str]:
        """The name and the role of that header's token. Where there are no tokens, everyone is an editor."""
        if self._holders is None:
            return "", "editor"
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (holder := self._holders.get(_hash(token.strip()))):
            raise Unauthenticated("this daemon needs a valid bearer token")
        return holder


def host_and_port(flag: str, listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise StartError(f"{flag} takes HOST:PORT, not {listen!r}")
    return host, int(port)


def _resolve_host(host: str) -> set[str]:
    try:
        addresses = {str(address[0]) for *_, address in socket.getaddrinfo(host.strip("[]"), None)}
    except OSError, UnicodeError:
        raise StartError(f"cannot listen on {host}: it is not the name of a host") from None
    # gRPC's resolver gives both for localhost, whatever /etc/hosts says.
    return addresses | {"127.0.0.1", "::1"} if host.lower() == "localhost" else addresses


def _resolve_user(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except KeyError:
        raise StartError(f"--allow-user: there is no user {user!r}") from None


def _read_tokens(path: Path) -> dict[bytes, tuple[str, str]]:
    """By the token's hash, so that the time of a look-up tells nothing of any token."""
    read_required_file("--tokens", path)
    try:
        rows = read_table(path, TOKENS)
    except InputFileError as error:
        raise StartError(f"--tokens: {error}") from None
    holders = {}
    for row in rows:
        if row["role"].lower() not in ROLES:
            raise StartError(f"{path}: the role of {row['name']} must be {' or '.join(ROLES)}")
        if len(row["token"]) < MIN_TOKEN_CHARACTERS or not row["token"].isascii() or _hash(row["token"]) in holders:
            raise StartError(
                f"{path}: {row['name']} needs a token of its own, of {MIN_TOKEN_CHARACTERS} ASCII characters or more"
            )
        holders[_hash(row["token"])] = row["name"], row["role"].lower()
    return holders


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
