"""The console's connection to the daemon, and whose credentials a call goes with."""

import secrets
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from resect.console.failures import Failure
from resect.credentials import Credentials
from resect.peers import UserId, get_default_users
from resect.policy import FORWARDED_HEADER
from resect.requests import CHANNEL_OPTIONS
from resect.v1.surgery_pb2_grpc import SurgeryServiceStub

type Metadata = list[tuple[str, str]]


class Upstream:
    """Any local user can reach the console, so it lends its own credentials only to a caller that has its `key`.

    A daemon without tokens admits the console by its uid, so that is lent only to the console's own user and to root.
    """

    def __init__(self, address: str, timeout: float | None, credentials: Credentials) -> None:
        self._timeout, self._own = timeout, credentials
        self.key = secrets.token_urlsafe(24) if credentials.token or credentials.cert else ""
        tls = replace(credentials, token=None).for_channel() or (credentials.token and grpc.ssl_channel_credentials())
        self._secure = bool(tls)
        self._allowed_users = get_default_users()
        self.channel = (
            grpc.aio.secure_channel(address, tls, CHANNEL_OPTIONS)
            if tls
            else grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        )
        self._stub = SurgeryServiceStub(self.channel)

    def authorize_caller(self, authorization: str, user: UserId | None) -> Metadata:
        """The metadata for the daemon, for a local `user` who sent this header. No token goes out in plaintext."""
        if self.key and secrets.compare_digest(authorization.encode(), f"Bearer {self.key}".encode()):
            return [("authorization", f"Bearer {self._own.token.strip()}")] if self._own.token else []
        if self._own.cert or not (authorization.isascii() and authorization.isprintable()):
            raise Failure(grpc.StatusCode.UNAUTHENTICATED, "this console needs the key that it printed at its start")
        metadata = [("authorization", authorization)] if authorization and self._secure else []
        if user in self._allowed_users:
            return metadata
        if not metadata:
            alternative = ", or send a bearer token for the daemon" if self._secure else ""
            message = f"this console is private to the user that runs it: call it as that user{alternative}"
            raise Failure(grpc.StatusCode.UNAUTHENTICATED, message)
        return [*metadata, (FORWARDED_HEADER, "1")]

    def call(self, method: MethodDescriptor, request: Message, metadata: Metadata) -> Any:
        timeout = None if method.server_streaming else self._timeout
        return getattr(self._stub, method.name)(request, timeout=timeout, metadata=metadata)
