"""Reports, the audit log and manifests, and each way in which they must fail to verify."""

import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from resect import NothingToForgetError, OverlapError, ResectError, VerificationError
from resect.audit.envelopes import content
from resect.audit.verify import verify
from tests.checks import altered, cli
from tests.world import FACTS, NAMES

HOSTILE = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">{{ 7*7 }}-->\r"


@pytest.fixture(scope="module")
def proof(serve, _three_edits, tmp_path_factory):
    """A folder with a key, an export, the audit log, and a report on the first edit in both forms."""
    folder = tmp_path_factory.mktemp("proof")
    with serve(shutil.copytree(_three_edits[0], folder / "state")) as client:
        commands = [
            ("export", folder / "model"),
            ("key", "-o", folder / "key.pem"),
            ("audit", "-o", folder / "log.json"),
        ]
        commands += [("report", _three_edits[1][0].ablation_id, "-o", folder / f"report.{s}") for s in ("json", "html")]
        assert [cli(client, *command).exit_code for command in commands] == [0] * 5
    return folder


def check(proof, file, checkpoint=None):
    return verify(proof / file, (proof / "key.pem").read_bytes(), checkpoint and proof / checkpoint)


def test_a_report_states_the_request_the_weights_and_the_results(proof, edits):
    report = check(proof, "report.json", "model").content
    assert (report["request"]["forget_text"], report["request"]["reference"]) == (NAMES[0], "ticket-0")
    assert "127.0.0.1" in report["caller"]
    assert (report["digest_before"], report["digest_after"]) == (
        report["base_model"]["digest"],
        edits[0].weights_digest,
    )
    assert report["covered_digests"] == [edits[0].weights_digest, edits[2].weights_digest]
    assert report["evaluation"]["weights_digest"] == edits[2].weights_digest
    assert report["result"]["cascade_attempts"][-1]["success"]
    assert check(proof, "report.html", "model").content["evaluation"] == report["evaluation"]
    assert [check(proof, file, "model").kind for file in ("log.json", "model/resect-manifest.json")] == [
        "audit log",
        "manifest",
    ]


@pytest.mark.parametrize("file", ["report.json", "report.html", "log.json", "model/resect-manifest.json"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(place=st.integers(0, 10**6), byte=st.integers(33, 126))
def test_any_changed_byte_fails(proof, tmp_path, file, place, byte):
    data = bytearray((proof / file).read_bytes())
    place = place * 7919 % len(data)
    data[place] = byte + (data[place] == byte)
    (tmp_path / "changed").write_bytes(data)
    with pytest.raises(VerificationError):
        check(proof, tmp_path / "changed", "model")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("report.json", "does not cover"),
        ("log.json", "records no export"),
        ("model/resect-manifest.json", "a tensor in"),
    ],
)
def test_a_changed_tensor_fails(proof, tmp_path, file, cause):
    with pytest.raises(VerificationError, match=cause):
        check(proof, file, altered(proof / "model", tmp_path / "model", lambda w: w["model.norm.weight"][:1].add_(1)))


def test_a_changed_config_fails(proof, tmp_path):
    (shutil.copytree(proof / "model", tmp_path / "model") / "config.json").write_text("{}")
    with pytest.raises(VerificationError, match=r"config\.json has been changed"):
        check(proof, "report.json", tmp_path / "model")


@pytest.mark.parametrize("entry", [1, 2, 4])
def test_a_dropped_audit_entry_fails(proof, tmp_path, entry):
    log = json.loads((proof / "log.json").read_text())
    del log["log"][entry - 1]
    (tmp_path / "log.json").write_text(json.dumps(log))
    with pytest.raises(VerificationError, match=f"audit entry {entry} is missing"):
        check(proof, tmp_path / "log.json")


@pytest.mark.parametrize("entry", [2, 3])
def test_no_report_is_signed_over_a_log_that_has_lost_an_entry(serve, edited_state, edits, entry):
    with closing(sqlite3.connect(edited_state / "ledger.sqlite")) as database, database:
        database.execute("DELETE FROM audit WHERE sequence = ?", (entry,))
    with serve(edited_state) as client, pytest.raises(ResectError, match="audit log is damaged"):
        client.report(edits[0].ablation_id)


def test_another_key_fails_at_the_command_line(proof, untouched, tmp_path):
    cli(untouched, "key", "-o", tmp_path / "other.pem")
    good, bad = (
        cli(untouched, "verify", proof / "report.html", "--key", key)
        for key in (proof / "key.pem", tmp_path / "other.pem")
    )
    assert (good.exit_code, bad.exit_code) == (0, 1)
    assert "was not signed with this key" in bad.stderr


def test_the_log_holds_every_action_and_none_of_the_text(edited, edits, tmp_path):
    with pytest.raises(OverlapError) as refusal:
        edited.ablate(NAMES[0])
    with pytest.raises(NothingToForgetError):
        edited.ablate("Never seen, at some length. " * 8, kind="passage", force_ablate=True)
    edited.rollback(edits[2].ablation_id, allow_revival=True)
    edited.export(tmp_path / "out", revision=1)
    entries = edited.audit_log().entries
    assert [(e.action, e.revision, e.reason, list(e.overrides)) for e in entries[2:]] == [
        ("ablation", 3, "", []),
        ("refusal", 3, "OVERLAP", []),
        ("refusal", 3, "NOTHING_TO_FORGET", ["force_ablate"]),
        ("rollback", 4, "", ["allow_revival"]),
        ("export", 1, "", []),
    ]
    assert entries[3].ablation_ids == [refusal.value.ablation_id]
    said = json.dumps([content(json.loads(entry.envelope)) for entry in entries])
    assert not re.search(f"{NAMES[0]}|ticket", said)


def test_a_report_says_that_its_edit_was_rolled_back_and_does_not_cover_later_weights(edited, edits, tmp_path):
    edited.rollback(edits[0].ablation_id)
    (tmp_path / "report").write_text(edited.report(edits[0].ablation_id).json)
    found = verify(tmp_path / "report", key := edited.public_key().pem)
    assert "rolled back" in found.notes[0]
    assert found.content["evaluation"]["verdict"] == "NOT_FORGOTTEN"
    with pytest.raises(VerificationError, match="does not cover"):
        verify(tmp_path / "report", key, edited.export(tmp_path / "out").folder)


def test_a_redacted_report_holds_none_of_the_text_and_none_holds_anothers(edited, edits, tmp_path):
    with pytest.raises(OverlapError) as refusal:
        edited.ablate("Nobody Atall", aliases=[NAMES[1]], reference="Nobody Atall's request")
    for key, words in (
        (edits[0].ablation_id, [NAMES[0], *FACTS[NAMES[0]].values()]),
        (refusal.value.ablation_id, ["Atall", NAMES[1]]),
    ):
        signed = edited.report(key, redact=True)
        (tmp_path / "report").write_text(signed.html)
        said = json.dumps(verify(tmp_path / "report", edited.public_key().pem).content)
        assert not any(word in text for word in words for text in (said, signed.html.partition("<!--")[0]))
    whole = json.loads(edited.report(refusal.value.ablation_id).json)["content"]
    assert whole["refusal"]["evidence"]["overlaps"][0]["past_concept"] == "[redacted]"


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_users_text_stays_text_in_the_report_on_a_request_that_found_nothing(client, tmp_path):
    with pytest.raises(NothingToForgetError):
        client.ablate(HOSTILE, kind="passage", reference=HOSTILE)
    assert cli(client, "report", "--reference", HOSTILE, "-o", tmp_path / "page.html").exit_code == 0
    assert "found no knowledge" in verify(tmp_path / "page.html", client.public_key().pem).notes[0]
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
    ]
    page = subprocess.run(
        ["chromium", *flags, (tmp_path / "page.html").as_uri()], capture_output=True, text=True
    ).stdout
    assert "<title>Removal report" in page
    assert page.count("&lt;script&gt;document.title='run'&lt;/script&gt;&lt;img") == 2
    assert not re.search("<script|<img", page)
    assert "{{ 7*7 }}" in page
