"""`resect console` as a process of its own, and plain HTTP calls to it."""

import json
import os
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import trustme

from resect_server.daemon import serving
from resect_server.engine.resident import Settings
from resect_server.rpc.access import Security
from tests.processes import BIN, running

READER, EDITOR = "r" * 24, "e" * 24


@contextmanager
def secured(model, cache_dir, folder):
    """A daemon that wants a token. Gives its address, its authority's file, and a key with its certificate."""
    authority, pem, ca, tokens = trustme.CA(), folder / "pem", folder / "ca", folder / "tokens.csv"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tokens.write_text(f"name,role,token\nshop,reader,{READER}\ndesk,editor,{EDITOR}\n")
    settings = Settings(str(model), folder / "state", cache_dir)
    with serving(settings, "127.0.0.1:0", Security(pem, pem, tokens=tokens)) as address:
        yield address, ca, pem


@contextmanager
def console(address, program=BIN / "resect", listen="127.0.0.1:0", **variables):
    """Gives the process and the link that it prints."""
    command = [program, "--address", address, "console", "--listen", listen]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with running(command, stdout=subprocess.PIPE, env=environment) as process:
        yield process, process.stdout.readline().split()[-1]


def send(link, path, body=b"", method="POST", **headers):
    """The open connection. A header's name takes underscores for its hyphens."""
    connection = HTTPConnection(urlsplit(link).netloc, timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, data, {name.replace("_", "-"): value for name, value in headers.items()})
    return connection


def post(link, path, body=b"", **options):
    """The status and the JSON of the answer."""
    with send(link, path, body, **options).getresponse() as response:
        return response.status, json.load(response)
