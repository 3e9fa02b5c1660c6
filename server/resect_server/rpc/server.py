"""The gRPC server, with health and reflection."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from resect.requests import MAX_MESSAGE_BYTES
from resect.v1 import surgery_pb2, surgery_pb2_grpc
from resect_server.engine.engine import Engine
from resect_server.errors import StartError
from resect_server.rpc.access import Access, Security, host_and_port
from resect_server.rpc.admission import AdmissionInterceptor
from resect_server.rpc.limits import THREADS
from resect_server.rpc.servicer import Servicer

SERVICE = surgery_pb2.DESCRIPTOR.services_by_name["SurgeryService"].full_name
GRACE_SECONDS = 5
UNIX_SCHEME = "unix:"
OPTIONS = (
    # By default two servers would share one port, and each take a part of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A caller that vanishes without a word would keep its place for two hours.
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.keepalive_timeout_ms", 60_000),
)


class Server:
    """Listens from construction, and reports NOT_SERVING until told otherwise."""

    def __init__(self, engine: Engine, listen: str, security: Security) -> None:
        host = None if listen.startswith(UNIX_SCHEME) else host_and_port("--listen", listen)[0]
        access = Access(security, host)
        interceptors: list[grpc.ServerInterceptor] = [AdmissionInterceptor(access)]
        self._server = grpc.server(ThreadPoolExecutor(THREADS, "rpc"), interceptors=interceptors, options=OPTIONS)
        self._health = health.HealthServicer()
        self.set_serving(False)
        surgery_pb2_grpc.add_SurgeryServiceServicer_to_server(Servicer(engine, access), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        if host is None:
            self._bind_unix_socket(listen, access)
            self.address = listen
        else:
            access.port = self._bind(listen, access, "the port is taken, or the host is not this machine")
            self.address = f"{host}:{access.port}"
        self._server.start()

    def _bind(self, listen: str, access: Access, failure_cause: str) -> int:
        try:
            if credentials := access.credentials():
                return self._server.add_secure_port(listen, credentials)
            return self._server.add_insecure_port(listen)
        except RuntimeError as error:
            tls_cause = ", or gRPC does not support the key of --tls-key" if access.tls else ""
            raise StartError(f"cannot listen on {listen}: {failure_cause}{tls_cause}") from error

    def _bind_unix_socket(self, listen: str, access: Access) -> None:
        path = listen.removeprefix(UNIX_SCHEME).removeprefix("//")
        # An abstract socket has no file mode. A client would read `%`, `?` and `#` as parts of a URI.
        if not path or any(character in path for character in "\0%?#"):
            raise StartError(f"--listen takes unix:PATH, with no %, ? or # in PATH, not {listen!r}")
        # gRPC would replace the socket of a running server.
        with socket.socket(socket.AF_UNIX) as client, suppress(OSError):
            client.connect(path)
            raise StartError(f"cannot listen on {listen}: another process is listening on it")
        previous_umask = os.umask(0o077)
        try:
            self._bind(listen, access, "the path is taken or too long, or its directory is missing or not writable")
        finally:
            os.umask(previous_umask)

    def set_serving(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            self._health.set(service, states.SERVING if serving else states.NOT_SERVING)

    def stop(self) -> None:
        self._server.stop(GRACE_SECONDS).wait()
