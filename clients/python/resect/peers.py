"""Asks the operating system which local user owns the client end of a loopback TCP connection."""

import errno
import ipaddress
import socket
import struct
import sys
from contextlib import suppress
from functools import cache

import psutil

type Endpoint = tuple[str, int]
type UserId = int | str
"""A uid, or on Windows an account name."""

ROOT_UID = 0

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, NLMSG_ERROR = 4, 20, 1, 2
TCP_ESTABLISHED, ALL_STATES, NO_COOKIE = 1, 0xFFFFFFFF, b"\xff" * 8
NETLINK_HEADER = struct.Struct("=IHHII")
DIAG_RESPONSE = struct.Struct("=xB62xII")
"""The state, uid and inode of an inet_diag_msg."""


def get_default_users() -> frozenset[UserId]:
    """This process's user, and root, who can assume any user anyway."""
    return frozenset([_get_process_user(psutil.Process()), ROOT_UID])


def find_peer_user(client: Endpoint, server: Endpoint) -> UserId | None:
    """The owner of the socket that is connected from `client` to `server`. None if it is closed or not visible."""
    return _query_sock_diag(client, server) if _supports_sock_diag() else _scan_processes(client, server)


@cache
def _supports_sock_diag() -> bool:
    """A Linux kernel without tcp_diag reports every socket as absent, so this looks up one that is known to exist."""
    with (
        suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        return _query_sock_diag(client.getsockname(), listener.getsockname()) is not None
    return False


def _query_sock_diag(client: Endpoint, server: Endpoint) -> int | None:
    if sys.platform != "linux":
        return None
    source, destination = _parse_ip(client[0]), _parse_ip(server[0])
    if source.version != destination.version:
        return None
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, ALL_STATES)
    request += struct.pack("!HH16s16s4x8s", client[1], server[1], source.packed, destination.packed, NO_COOKIE)
    header = NETLINK_HEADER.pack(NETLINK_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as netlink:
        # Once connected to the kernel, the socket accepts no datagram from a process.
        netlink.connect((0, 0))
        netlink.send(header + request)
        response = netlink.recv(8192)
    if NETLINK_HEADER.unpack_from(response)[1] == NLMSG_ERROR:
        if (code := -struct.unpack_from("=i", response, NETLINK_HEADER.size)[0]) == errno.ENOENT:
            return None
        raise OSError(code, "the sock_diag query failed")
    state, uid, inode = DIAG_RESPONSE.unpack_from(response, NETLINK_HEADER.size)
    # The kernel reports uid 0 for a closed socket, and a listening socket if no connection matches.
    return int(uid) if state == TCP_ESTABLISHED and inode else None


def _scan_processes(client: Endpoint, server: Endpoint) -> UserId | None:
    """Without privileges, only the sockets of this user's processes are visible. A client is usually a new process."""
    expected = [(_parse_ip(host), port) for host, port in (client, server)]
    for pid in reversed(psutil.pids()):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            for connection in process.net_connections("tcp"):
                endpoints = filter(None, (connection.laddr, connection.raddr))
                is_match = [(_parse_ip(host), port) for host, port in endpoints] == expected
                if is_match and connection.status == psutil.CONN_ESTABLISHED:
                    return _get_process_user(process)
    return None


def _get_process_user(process: psutil.Process) -> UserId:
    """The real uid, since a setuid program can inherit a socket from any user."""
    return process.username() if sys.platform == "win32" else process.uids().real


def _parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address
