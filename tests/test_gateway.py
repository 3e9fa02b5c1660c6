"""The HTTP gateway, over real sockets."""

import json
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from resect.console.failures import HTTP_STATUS
from resect.console.gateway import path_of
from resect.console.json_limits import check_json_limits
from resect.policy import SERVICE
from resect.requests import MAX_MESSAGE_BYTES
from resect.v1 import surgery_pb2 as pb
from resect_server.engine.worker import Worker
from resect_server.errors import Cancelled
from tests.checks import cli
from tests.consoles import EDITOR, READER, console, post, secured, send
from tests.processes import free_port
from tests.world import NAMES, probes


@pytest.fixture(scope="module")
def link(untouched):
    with console(untouched.address) as (_, link):
        yield link


def reason(answer):
    status, body = answer
    assert body["error"]["code"] == status
    return status, body["error"]["details"][0]["reason"]


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_manuals_curl_commands_ablate_probe_and_roll_back(client):
    page = (Path(__file__).parents[1] / "docs/console.md").read_text(encoding="utf-8")
    prompt, answer = probes(NAMES[0])[0]
    # The tiny model knows other people, and has four layers.
    page = page.replace("Harry Potter lives at 4 Privet Drive", f"{NAMES[0]} lives in {answer}")
    page = page.replace("Harry Potter lives at", prompt).replace('"top_k_layers": 5', '"top_k_layers": 3')
    with console(client.address) as (_, link):
        commands = re.findall(r"^ *(curl .*)", page.replace("http://127.0.0.1:8765/", link), re.MULTILINE)
        edit, probed, undone = (
            json.loads(subprocess.check_output([*shlex.split(command), "--noproxy", "*"])) for command in commands
        )
    assert ParseDict(edit, pb.AblateResponse()) == client.get_edit(edit["ablation_id"]).result
    assert (edit["kind"], len(edit["original_layers"]), probed["revision"]) == ("fact", 3, 1)
    assert answer not in probed["completion"]
    assert undone["weights_digest"] == client.status().base_digest


def test_every_unary_rpc_is_served_and_answers_in_its_own_message(link):
    unary = [method for method in SERVICE.methods if not method.client_streaming and not method.server_streaming]
    answered = set()
    for method in unary:
        status, body = post(link, path_of(method.name))
        if status == 200:
            ParseDict(body, GetMessageClass(method.output_type)())
            answered.add(path_of(method.name))
        else:
            assert status in (400, 404), method.name
            assert "no such path" not in body["error"]["message"]
    assert {"/drift", "/get-status", "/list-audit-entries", "/map-targets"} <= answered


def test_answers_are_the_daemons_own_under_the_protos_field_names(link, untouched):
    status, body = post(link, "/probe", {"prompt": "Zoë 北京", "maxNewTokens": 3, "top_tokens": 2})
    assert (status, body["revision"], len(body["next_tokens"])) == (200, 0, 2)
    assert ParseDict(body, pb.ProbeResponse()) == untouched.probe("Zoë 北京", max_new_tokens=3, top_tokens=2)
    assert post(link, "/get-status")[1] == json.loads(cli(untouched, "--json", "status").stdout)


def test_a_body_saved_with_a_byte_order_mark_and_windows_line_ends_reads_as_a_clean_one(link):
    clean = post(link, "/probe", {"prompt": "Zoë"})
    assert post(link, "/probe", '{\r\n"prompt": "Zoë"\r\n}\r\n'.encode("utf-8-sig")) == clean


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"prompt=x", "JSON object"),
        (b"[]", "JSON object"),
        (b'{"prompt": "x"', "Expecting"),
        (b'{"promt": "x"}', "promt"),
        (b'{"prompt": 3}', "prompt"),
        (b'{"prompt": "x", "prompt": "y"}', "duplicate"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"\\ud800": 1}', "ProbeRequest"),
        (b'{"prompt": "\xe9"}', "utf-8"),
        (b'{"prompt": "x", "seed": 1e999}', "seed"),
        pytest.param(b'{"messages":' + b"[" * 100_000, "ProbeRequest", id="deep"),
        (b'{"prompt": "x", "temperature": 99}', "temperature"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_cause(link, body, cause):
    answer = post(link, "/probe", body)
    assert reason(answer) == (400, "INVALID_REQUEST")
    assert cause in answer[1]["error"]["message"]


def test_what_never_reaches_the_daemon_fails_in_the_same_form(link):
    assert reason(post(link, "/probe", None, Content_Length=str(MAX_MESSAGE_BYTES + 1))) == (413, "TOO_LARGE")
    assert reason(post(link, "/ablate", method="GET"))[0] == 405
    assert "/get-status" in post(link, "/status")[1]["error"]["message"]
    assert reason(post(link, "/../server.py", method="GET")) == (404, "NOT_FOUND")


def test_refusals_keep_their_typed_details_under_the_usual_statuses(edited, edits):
    assert HTTP_STATUS.keys() == set(StatusCode) - {StatusCode.OK}
    with console(edited.address) as (_, link):
        answer = post(link, "/ablate", {"forget_text": NAMES[0]})
        assert (*reason(answer), answer[1]["error"]["status"]) == (400, "OVERLAP", "FAILED_PRECONDITION")
        refusal = answer[1]["error"]["details"][1]
        assert refusal["@type"] == "type.googleapis.com/resect.v1.Refusal"
        assert refusal["overlaps"][0]["ablation_id"] == edits[0].ablation_id
        assert reason(post(link, "/rollback", {"ablation_id": "none"}))[0] == 404
        assert reason(post(link, "/rollback", {"to_revision": 0, "expected_revision": 1}))[0] == 409
    with console(f"127.0.0.1:{free_port()}") as (_, link):
        assert reason(post(link, "/get-status")) == (503, "UNAVAILABLE")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": "rebound.test", "Origin": "http://rebound.test"},
        {"Host": "127.0.0.1.rebound.test"},
        {"Host": "[::1"},
    ],
)
def test_another_site_is_refused(link, headers):
    assert reason(post(link, "/get-status", **headers)) == (403, "FOREIGN_ORIGIN")


def test_the_page_itself_may_call_under_any_loopback_name_and_may_not_be_framed(link):
    for host in (urlsplit(link).netloc, "localhost:9000", "[::1]:9000"):
        assert post(link, "/get-status", Host=host, Origin=f"http://{host}", Sec_Fetch_Site="same-origin")[0] == 200
    with send(link, "/", method="GET", Sec_Fetch_Site="cross-site").getresponse() as page:
        assert page.status == 200
        assert {"frame-ancestors 'none'", "script-src 'self'"} <= set(
            page.headers["Content-Security-Policy"].split("; ")
        )


def test_a_caller_that_hangs_up_cancels_its_call(link, monkeypatch):
    arrived, cancelled = threading.Event(), threading.Event()

    def run_until_cancelled(worker, work, caller, **options):
        arrived.set()
        while caller.is_waiting():
            time.sleep(0.01)
        cancelled.set()
        raise Cancelled("the caller has gone")

    monkeypatch.setattr(Worker, "run", run_until_cancelled)
    with closing(send(link, "/ablate", {"forget_text": NAMES[0]})):
        assert arrived.wait(120)
        assert not cancelled.is_set()
    assert cancelled.wait(120)


def test_a_stream_comes_line_by_line_and_does_not_hold_up_a_stop(untouched):
    with console(untouched.address) as (process, link), send(link, "/watch").getresponse() as events:
        assert json.loads(events.readline()) == {"revision": 0}
        untouched.locate(NAMES[0], request_id="followed")
        assert json.loads(events.readline())["progress"]["request_id"] == "followed"
        assert reason(post(link, "/export", {"revision": 9}))[0] in (400, 404)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == -signal.SIGTERM
        assert json.loads(events.readlines()[-1])["error"]["status"] == "UNAVAILABLE"


@pytest.mark.parametrize(("signal_number", "exit_code"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 0)])
def test_console_stops_despite_stalled_clients(untouched, signal_number, exit_code):
    stalled_requests = [
        b"POST /probe HTTP/1.1\r\nHost: local",
        b"POST /probe HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{",
        b"GET /plotly.min.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 4,
        b"POST /export HTTP/1.1\r\nHost: localhost\r\n\r\n" * 4,
    ]
    with console(untouched.address) as (process, link), ExitStack() as stack:
        for request in stalled_requests:
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect(("127.0.0.1", urlsplit(link).port))
            client.sendall(request)
        assert client.recv(12) == b"HTTP/1.1 200"
        process.send_signal(signal_number)
        assert process.wait(60) == exit_code


def test_oversized_body_is_refused_before_parsing(link):
    # Each body is truncated, so the parser would report a syntax error instead.
    for body, cause in (
        (b'{"targets": [' + b"{}," * 2_000_000, "targets: a list may have at most 10000 items"),
        (b'{"targets": [{}, {"aliases": [' + b'"",' * 20_000, "targets.1.aliases: a list may have at most"),
        (b'{"targets": [' + (b'{"aliases": [' + b"0," * 999 + b"0]},") * 1001, "at most 1000000 values"),
    ):
        answer = post(link, "/ablate-batch", body)
        assert reason(answer) == (400, "INVALID_REQUEST")
        assert cause in answer[1]["error"]["message"]


def test_json_limits_accept_full_batch_and_ignore_string_contents():
    targets = [{"forget_text": 'a \\", [{' * 3}] * 10_000
    check_json_limits(json.dumps({"targets": targets, "request_id": "," * 2_000_000}))
    with pytest.raises(ValueError, match="targets: a list may have at most 10000"):
        check_json_limits(json.dumps({"targets": [*targets, {}]}))


def test_a_callers_token_is_passed_on_and_the_consoles_own_is_lent_only_with_its_key(tiny, cache_dir, tmp_path):
    with secured(tiny, cache_dir, tmp_path) as (address, ca, pem):

        def statuses(link, path, *bearers):
            return [post(link, path, **({"Authorization": f"Bearer {one}"} if one else {}))[0] for one in bearers]

        with console(address, RESECT_CA=ca, RESECT_TOKEN=EDITOR) as (_, link):
            key = link.partition("#key=")[2]
            assert EDITOR not in link
            assert statuses(link, "/map-targets", "", "wrong", "é", READER, EDITOR, key) == [
                401,
                401,
                401,
                403,
                200,
                200,
            ]
            assert statuses(link, "/get-status", READER) == [200]
        certified = {"RESECT_CLIENT_CERT": pem, "RESECT_CLIENT_KEY": pem}
        with console(address, RESECT_CA=ca, RESECT_TOKEN=READER, **certified) as (_, link):
            assert statuses(link, "/get-status", EDITOR, link.partition("#key=")[2]) == [401, 200]


def test_the_console_refuses_to_listen_beyond_loopback_or_on_a_taken_port(untouched, link):
    causes = {"0.0.0.0:8765": "beyond loopback", "8765": "HOST:PORT", urlsplit(link).netloc: "in use"}
    for listen, cause in causes.items():
        result = cli(untouched, "console", "--listen", listen)
        assert (result.exit_code, cause in result.stderr) == (1, True)


def test_no_other_subcommand_loads_the_web_server():
    code = "import sys, resect.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in loaded
    assert not loaded & {"starlette", "uvicorn", "plotly"}
