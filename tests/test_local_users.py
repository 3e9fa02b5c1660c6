"""Without tokens, the daemon and the console are private to their own user."""

import json
import os
import socket
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest
import trustme

from resect import AccessError, Client, Credentials, peers
from resect_server.daemon import serving
from resect_server.engine.resident import Settings
from resect_server.errors import StartError
from resect_server.rpc import access
from resect_server.rpc.access import Access, Security
from tests.consoles import EDITOR, console, post, secured

OTHER_UID = 54321
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")

# It drops privileges after its imports, since the other user may be unable to read the environment.
CLIENT_SCRIPT = """
import encodings.idna, json, os, sys
import grpc
from http.client import HTTPConnection
from resect.policy import SERVICE

def call_rpc(address, method):
    path = f"/{SERVICE.full_name}/{method.name}"
    with grpc.insecure_channel(address) as channel:
        try:
            next(channel.stream_stream(path)(iter([b""]), timeout=60))
            return "OK"
        except grpc.RpcError as error:
            return error.code().name

def call_gateway(address, headers):
    connection = HTTPConnection(address, timeout=60)
    connection.request("POST", "/list-edits", headers=headers)
    return connection.getresponse().status

os.setuid(int(sys.argv[1]))
print(json.dumps(eval(sys.argv[2])))
"""


def evaluate_as_other_user(expression):
    return json.loads(subprocess.check_output([sys.executable, "-c", CLIENT_SCRIPT, str(OTHER_UID), expression]))


def post_as_other_user(link, *header_sets):
    address = link.split("/")[2]
    return evaluate_as_other_user(f"[call_gateway({address!r}, headers) for headers in {header_sets!r}]")


@pytest.fixture
def start_daemon(tiny, cache_dir, tmp_path):
    def start_daemon(listen="127.0.0.1:0", security=None, state_name="state"):
        return serving(Settings(str(tiny), tmp_path / state_name, cache_dir, monitor_only=True), listen, security)

    return start_daemon


@contextmanager
def connect_sockets(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as listener,
        socket.create_connection(listener.getsockname()[:2]) as client,
        listener.accept()[0],
    ):
        yield client, listener.getsockname()[:2]


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("find_user", [peers.find_peer_user, peers._scan_processes])
def test_peer_lookup_matches_only_an_open_connection(find_user, host):
    with connect_sockets(host) as (client, server_address):
        client_address = client.getsockname()[:2]
        assert find_user(client_address, server_address) == os.getuid()
        assert find_user(client_address, (host, server_address[1] ^ 1)) is None
        assert find_user(server_address, (host, client_address[1] ^ 1)) is None
        client.close()
        assert find_user(client_address, server_address) is None


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "127.0.0.2:0", "[::1]:0", "localhost:0"])
def test_owner_needs_no_credentials(start_daemon, listen):
    with start_daemon(listen) as address, Client(address) as client:
        assert list(client.edits()) == []


def test_user_outside_allowed_set_is_refused(start_daemon, monkeypatch):
    monkeypatch.setattr(access, "get_default_users", frozenset)
    with start_daemon() as address, Client(address) as client, pytest.raises(AccessError, match="--allow-user"):
        client.wait_until_ready(60)


@requires_root
def test_other_user_can_call_no_rpc(untouched):
    codes = evaluate_as_other_user(f"[call_rpc({untouched.address!r}, method) for method in SERVICE.methods]")
    assert set(codes) == {"UNAUTHENTICATED"}


@requires_root
def test_allow_user_admits_other_user(start_daemon):
    with start_daemon(security=Security(allowed_users=("root", str(OTHER_UID)))) as address:
        assert evaluate_as_other_user(f"call_rpc({address!r}, SERVICE.methods_by_name['ListEdits'])") == "OK"


@pytest.mark.parametrize(
    ("user", "host", "cause"), [("no such user", "127.0.0.1", "there is no user"), ("root", None, "a Unix socket")]
)
def test_invalid_allow_user_is_refused(user, host, cause):
    with pytest.raises(StartError, match=cause):
        Access(Security(allowed_users=(user,)), host)


def test_audit_log_records_uid(edited):
    assert edited.audit_log().entries[-1].caller == f"uid {os.getuid()}, from ipv4:127.0.0.1"


def test_unix_socket_is_private_and_has_one_daemon(start_daemon, tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "socket"
    previous_umask = os.umask(0)
    try:
        with start_daemon(f"unix:{path}") as address, Client(address) as client:
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
            with pytest.raises(StartError, match="another process"), start_daemon(address, state_name="second"):
                pass
            assert list(client.edits()) == []
    finally:
        os.umask(previous_umask)
    path.write_text("a user's file")
    with pytest.raises(StartError, match="the path is taken"), start_daemon(f"unix:{path}"):
        pass
    assert path.read_text() == "a user's file"


@requires_root
def test_console_refuses_other_user(untouched):
    with console(untouched.address) as (_, link):
        host, port = link.split("/")[2].split(":")
        with socket.create_connection((host, port)) as own_connection:
            proxy_headers = {"X-Forwarded-For": f"{host}:{own_connection.getsockname()[1]}"}
            assert post_as_other_user(link, {}, {"Authorization": "Bearer any"}, proxy_headers) == [401] * 3
        assert post(link, "/list-edits")[0] == 200


@requires_root
def test_console_refuses_other_user_of_tls_daemon_without_tokens(start_daemon, tmp_path):
    authority, pem_path, ca_path = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_path)
    with (
        start_daemon(security=Security(pem_path, pem_path)) as address,
        Client(address, credentials=Credentials(ca=ca_path)) as client,
        console(address, RESECT_CA=ca_path) as (_, link),
    ):
        assert post_as_other_user(link, {}, {"Authorization": "Bearer any"}) == [401, 401]
        assert (post(link, "/list-edits")[0], list(client.edits())) == (200, [])


@requires_root
def test_console_forwards_token_of_other_user(tiny, cache_dir, tmp_path):
    with secured(tiny, cache_dir, tmp_path) as (address, ca_path, _), console(address, RESECT_CA=ca_path) as (_, link):
        assert post_as_other_user(link, {}, {"Authorization": f"Bearer {EDITOR}"}) == [401, 200]
