"""TLS, client certificates and tokens, on real sockets."""

import asyncio
import json
import shutil
import ssl
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import trustme
from google.protobuf.message_factory import GetMessageClass
from typer.testing import CliRunner

from resect import (
    AccessError,
    AsyncClient,
    Client,
    Credentials,
    InputFileError,
    NothingToForgetError,
    ResectError,
    UnavailableError,
)
from resect.errors import translated
from resect.v1 import surgery_pb2 as pb
from resect_server import main
from resect_server.daemon import serving
from resect_server.engine.engine import Engine
from resect_server.engine.resident import Settings
from resect_server.errors import StartError, Unavailable
from resect_server.rpc.access import Access, Security
from resect_server.rpc.metrics import exposing
from resect_server.rpc.server import Server
from tests.checks import cli

READER, EDITOR = "r" * 24, "e" * 24
UNKNOWN = "Never seen, at some length. " * 8


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("keys"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name, issuer, host in (
        ("server", authority, "127.0.0.1"),
        ("legal", authority, "legal.test"),
        ("other", trustme.CA(), "a.test"),
    ):
        issuer.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(folder / name)
    (folder / "tokens.csv").write_text(f"name,role,token\nshop,reader,{READER}\nprivacy desk,Editor,{EDITOR}\n")
    return folder


@pytest.fixture
def secured(tiny, cache_dir, keys, tmp_path):
    @contextmanager
    def secured(**options):
        security = Security(keys / "server", keys / "server", **options)
        with serving(Settings(str(tiny), tmp_path, cache_dir), "127.0.0.1:0", security) as address:
            yield address

    return secured


def who_asks(client):
    with pytest.raises(NothingToForgetError):
        client.ablate(UNKNOWN)
    return client.audit_log().entries[-1].caller


def test_a_token_gives_its_role_and_its_name(secured, keys, monkeypatch):
    with secured(tokens=keys / "tokens.csv") as address:
        for token in (None, "x" * 24):
            with (
                Client(address, credentials=Credentials(token, keys / "ca")) as client,
                pytest.raises(AccessError, match="bearer"),
            ):
                client.status()
        with Client(address) as plain, pytest.raises(UnavailableError):
            plain.status()
        with Client(address, credentials=Credentials(READER, keys / "ca")) as reader:
            assert reader.probe("The city of").revision == reader.status().revision
            # Any field but these could lead behind the current weights, those that come later too.
            plain = {"prompt", "messages", "images", "max_new_tokens", "temperature", "expected_answer", "top_tokens"}
            closed = [f for f in pb.ProbeRequest.DESCRIPTOR.fields if f.name not in {*plain, "seed"}]
            assert {"base", "examples", "steering"} <= {field.name for field in closed}
            for field in closed:
                value = {} if field.message_type else "x" if field.type == field.TYPE_STRING else 1
                with pytest.raises(AccessError, match="a reader may only"):
                    reader.probe("The city of", **{field.name: [value] if field.is_repeated else value})
            for method in pb.DESCRIPTOR.services_by_name["SurgeryService"].methods:
                if method.name not in ("GetStatus", "Probe"):
                    request = iter(()) if method.client_streaming else GetMessageClass(method.input_type)()
                    with pytest.raises(AccessError, match="a reader may only"), translated():
                        list(getattr(reader._stub, method.name)(request))
        monkeypatch.setenv("RESECT_TOKEN", EDITOR)
        monkeypatch.setenv("RESECT_CA", str(keys / "ca"))
        with Client(address) as editor:
            assert who_asks(editor) == "privacy desk, from ipv4:127.0.0.1"
            editor.address = address
            assert "privacy desk" in cli(editor, "audit").stdout


def test_reader_waits_until_ready(tiny, cache_dir, keys, tmp_path, monkeypatch):
    credentials = Credentials(READER, keys / "ca")
    security = Security(keys / "server", keys / "server", tokens=keys / "tokens.csv")

    def wait_sync(timeout):
        with Client(server.address, credentials=credentials) as client:
            client.wait_until_ready(timeout)

    async def wait_async(timeout):
        async with AsyncClient(server.address, credentials=credentials) as client:
            await client.wait_until_ready(timeout)

    def get_resident():
        if pending_errors:
            raise pending_errors.pop()
        return resident

    wait_functions = (wait_sync, lambda timeout: asyncio.run(wait_async(timeout)))
    with closing(Engine(Settings(str(tiny), tmp_path, cache_dir))) as engine:
        server = Server(engine, "127.0.0.1:0", security)
        try:
            for wait_until_ready in wait_functions:
                with pytest.raises(ResectError) as error:
                    wait_until_ready(0.6)
                assert error.value.reason == "DEADLINE_EXCEEDED"
            engine.load(lambda *_: None)
            resident = engine.resident
            monkeypatch.setattr(Engine, "resident", property(lambda _: get_resident()))
            for wait_until_ready in wait_functions:
                pending_errors = [Unavailable("loading"), Unavailable("loading")]
                wait_until_ready(120)
                assert pending_errors == []
            credentials = Credentials("x" * 24, keys / "ca")
            for wait_until_ready in wait_functions:
                with pytest.raises(AccessError, match="bearer"):
                    wait_until_ready(120)
        finally:
            server.stop()


@pytest.fixture
def valid_security(keys):
    return Security(keys / "server", keys / "server", keys / "ca", keys / "tokens.csv")


@pytest.mark.parametrize("field", ["cert", "key", "client_ca", "tokens"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (None, "is unreadable"),
        (b"${SECRET}", "PEM format|header"),
        (b"name,role,token\n", "PEM format|no rows"),
        (b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n", "PEM format|header"),
    ],
)
def test_invalid_security_file_is_refused_by_name(valid_security, tmp_path, field, content, cause):
    path = tmp_path / "secret.csv"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartError, match=cause) as error:
        Access(replace(valid_security, **{field: path}), "127.0.0.1")
    assert str(path) in str(error.value)


@pytest.mark.parametrize(("year", "cause"), [(2001, "expired at 2002-01-01"), (2200, "not valid before 2200-01-01")])
def test_certificate_outside_validity_period_is_refused(valid_security, keys, tmp_path, year, cause):
    period = {"not_before": datetime(year, 1, 1, tzinfo=UTC), "not_after": datetime(year + 1, 1, 1, tzinfo=UTC)}
    path, bundle_path = tmp_path / "invalid.pem", tmp_path / "bundle.pem"
    trustme.CA().issue_cert("127.0.0.1", **period).private_key_and_cert_chain_pem.write_to_path(path)
    for files in ({"cert": path, "key": path}, {"client_ca": path}):
        with pytest.raises(StartError, match=rf"invalid\.pem: .*{cause}"):
            Access(replace(valid_security, **files), "127.0.0.1")
    bundle_path.write_bytes(path.read_bytes() + (keys / "ca").read_bytes())
    assert (keys / "ca").read_bytes() in Access(replace(valid_security, client_ca=bundle_path), "::1").tls.client_ca


def test_key_of_another_certificate_is_refused(valid_security, keys):
    with pytest.raises(StartError, match=r"--tls-key .*other: the key does not match"):
        Access(replace(valid_security, key=keys / "other"), "127.0.0.1")


@pytest.mark.parametrize("variable", ["RESECT_TLS_CERT", "RESECT_TLS_KEY", "RESECT_TLS_CLIENT_CA", "RESECT_TOKENS"])
def test_empty_security_variable_is_refused(variable):
    # The invalid budget keeps a daemon from starting in this process if the variable is accepted.
    result = CliRunner().invoke(main.app, ["--damage-budget", "-1"], env={variable: ""})
    assert (result.exit_code, f"{variable} is empty" in result.output) == (1, True)


def test_client_refuses_empty_ca_file(tmp_path):
    (tmp_path / "ca.pem").touch()
    with pytest.raises(InputFileError, match=r"ca\.pem is empty"):
        Credentials(ca=tmp_path / "ca.pem").for_channel()


def test_a_client_certificate_must_be_the_authoritys(secured, keys):
    trusting = Credentials(ca=keys / "ca")
    with secured(client_ca=keys / "ca") as address:
        for shown in (None, keys / "other"):
            with (
                Client(address, credentials=replace(trusting, cert=shown, key=shown)) as client,
                pytest.raises(UnavailableError),
            ):
                client.status()
        with Client(address, credentials=replace(trusting, cert=keys / "legal", key=keys / "legal")) as client:
            assert who_asks(client).startswith("legal.test, from ")


def test_the_metrics_port_has_the_same_locks(tiny, cache_dir, keys, tmp_path):
    def scrape(token, shown=None):
        tls = ssl.create_default_context(cafile=keys / "ca")
        if shown:
            tls.load_cert_chain(keys / shown)
        with urlopen(Request(f"https://{address}", headers={"Authorization": f"Bearer {token}"}), context=tls) as page:
            return page.read()

    engine = Engine(Settings(str(tiny), tmp_path, cache_dir))
    security = Security(keys / "server", keys / "server", keys / "ca", keys / "tokens.csv")
    with closing(engine), exposing(engine, "127.0.0.1:0", security) as address:
        assert b"resect_ready 0.0" in scrape(READER, "legal")
        with pytest.raises(HTTPError, match="401"):
            scrape("x" * 24, "legal")
        for shown in (None, "other"):
            with pytest.raises(OSError, match=r"(?i)ssl|reset|closed|pipe"):
                scrape(READER, shown)


def test_a_checkpoints_own_code_and_pickles_are_never_run(serve, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    for file, change in (
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.A"}}),
        ("tokenizer_config.json", {"tokenizer_class": "A", "auto_map": {"AutoTokenizer": ["own.A", "own.A"]}}),
    ):
        model = shutil.copytree(tiny, tmp_path / file)
        (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        (model / file).write_text(json.dumps(json.loads((model / file).read_text()) | change))
        with suppress(StartError), serve(tmp_path / "state", model):
            pass
        assert not (tmp_path / "ran").exists()
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(StartError, match="safetensors only"), serve(tmp_path / "state", model):
        pass


@pytest.mark.parametrize(
    ("host", "files", "tokens", "cause"),
    [
        ("0.0.0.0", (), None, "beyond loopback"),
        ("[::]", ("cert", "key"), None, "beyond loopback"),
        ("127.0.0.1", ("cert",), None, "go together"),
        ("127.0.0.1", (), f"a,reader,{READER}", "need --tls-cert"),
        ("127.0.0.1", ("cert", "key"), "a,reader,short", "a token of its own"),
        ("127.0.0.1", ("cert", "key"), f"a,reader,{READER}\nb,editor,{READER}", "b needs a token of its own"),
        ("127.0.0.1", ("cert", "key"), f"a,root,{READER}", "must be reader or editor"),
    ],
)
def test_an_unsafe_setting_is_refused_before_anything_listens(keys, tmp_path, host, files, tokens, cause):
    (tmp_path / "tokens.csv").write_text(f"name,role,token\n{tokens}")
    with pytest.raises(StartError, match=cause):
        Access(Security(**dict.fromkeys(files, keys / "server"), tokens=tokens and tmp_path / "tokens.csv"), host)
