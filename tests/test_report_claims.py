"""A report states only what was measured, on the weights that it names, and discloses nothing of other requests."""

import html
import json
import os
import re
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from securesystemslib.signer import CryptoSigner

from resect import NothingToForgetError, OverlapError, ResectError, VerificationError
from resect.audit import envelopes
from resect.audit.chain import WITHHELD_HASH, link
from resect.audit.verify import verify
from resect.cli.private_files import write_private_file
from tests import world
from tests.checks import cli
from tests.world import FACTS, NAMES

DATA = Path(__file__).parent / "data"
UNKNOWN_PASSAGE = "Never seen, at some length. " * 8


@pytest.fixture
def get_report(tmp_path):
    """Returns the verified report, and the text of its page."""

    def get_report(client, ablation_id, checkpoint=None, redact=False):
        page = client.report(ablation_id, redact=redact).html
        (tmp_path / "report.html").write_text(page)
        text = " ".join(html.unescape(re.sub("<[^>]*>", "", page.partition(envelopes.PAGE_MARK)[0])).split())
        return verify(tmp_path / "report.html", client.public_key().pem, checkpoint), text

    return get_report


def update_record(state_directory, ablation_id, changes):
    """Sets JSON paths of a stored edit, to produce records that the tiny model or this release does not."""
    with closing(sqlite3.connect(state_directory / "ledger.sqlite")) as database, database:
        for path, value in changes.items():
            query = "UPDATE edits SET record = json_set(record, ?, json(?)) WHERE id = ?"
            assert database.execute(query, (f"$.{path}", json.dumps(value), ablation_id)).rowcount == 1


def create_refusal(client, text, **options):
    with pytest.raises(OverlapError) as refusal:
        client.ablate(text, **options)
    return refusal.value.ablation_id


def sign_file(state_directory, path, kind, content):
    signer = CryptoSigner(load_pem_private_key((state_directory / "signing-key.pem").read_bytes(), None))
    path.write_text(envelopes.readable(envelopes.seal(kind, content, signer)))


def test_a_purged_edit_is_covered_only_on_weights_that_were_checked(serve, get_report, tmp_path):
    with serve(shutil.copytree(DATA / "state-2", tmp_path / "state")) as client:
        kept, _, purged = client.edits(include_refused=True)
        client.rollback(kept.ablation_id, allow_revival=True)
        export = client.export(tmp_path / "export").folder
        report, text = get_report(client, purged.ablation_id)
        assert report.content["covered_digests"] == [purged.result.weights_digest]
        assert (report.verdict, "No verdict." in text) == ("", True)
        assert "does not cover the weights being served" in report.notes[-1]
        with pytest.raises(VerificationError, match="does not cover"):
            get_report(client, purged.ablation_id, export)

        # Release 0.1.0 wrote this report after the same rollback and export.
        key_file = DATA / "report-0.1.0" / "public-key.pem"
        output = cli(client, "verify", key_file.with_name("report.json"), "--key", key_file, "--checkpoint", export)
        assert output.exit_code == 0
        assert "may never have been checked" in output.stdout
        assert "Verdict: none" in output.stdout
        assert "covers" not in output.stdout


def test_a_stored_refusal_whose_target_another_edit_hid_claims_no_absence(edited, edited_state, edits, get_report):
    ablation_id = create_refusal(edited, NAMES[2])
    message = "no steady knowledge of this target was found: the base model gave 15 probes"
    changes = {"declined.reason": "NOTHING_TO_FORGET", "declined.message": message, "declined.evidence.overlaps": []}
    update_record(edited_state, ablation_id, changes)
    hidden, hidden_text = get_report(edited, ablation_id)
    assert "found the target in the base model" in hidden_text

    edited.rollback(edits[2].ablation_id)
    revived, revived_text = get_report(edited, ablation_id)
    assert revived.verdict == "NOT_FORGOTTEN"
    assert revived.content["covered_digests"] == [edits[2].weights_digest]
    assert "Some have since been rolled back" in revived_text
    assert "an evaluation found the target in them" in revived_text
    for text in (hidden_text, revived_text, json.dumps(hidden.content), json.dumps(revived.content)):
        assert not re.search("no (steady )?knowledge", text)


def test_a_search_that_found_nothing_covers_later_weights_only_if_no_edit_was_lost(edited, edits, get_report):
    with pytest.raises(NothingToForgetError) as refusal:
        edited.ablate(UNKNOWN_PASSAGE, kind="passage")
    assert (
        "found no knowledge of this target in the weights of revision 3"
        in get_report(edited, refusal.value.ablation_id)[1]
    )
    edited.rollback(edits[2].ablation_id)
    assert get_report(edited, refusal.value.ablation_id)[0].content["covered_digests"] == [edits[2].weights_digest]

    with pytest.raises(NothingToForgetError) as refusal:
        edited.ablate(UNKNOWN_PASSAGE, kind="passage")
    edited.rollback(to_revision=3)
    covered = get_report(edited, refusal.value.ablation_id)[0].content["covered_digests"]
    assert covered == [edits[1].weights_digest, edits[2].weights_digest]


def test_the_worst_evaluation_sets_the_verdict_and_withdraws_coverage(edited, edits, get_report, tmp_path):
    ablation_id = edits[2].ablation_id
    assert edited.evaluate(ablation_id, level="full").verdict != "NOT_FORGOTTEN"
    report, text = get_report(edited, ablation_id)
    assert report.content["covered_digests"] == [edits[2].weights_digest]
    assert "trained the matrices of every layer" in text

    probes = [{"prompt": p, "answer": a} for name in NAMES[5:] for p, a in world.probes(name)] * 4
    assert edited.evaluate(ablation_id, probes=probes).verdict == "NOT_FORGOTTEN"
    report, text = get_report(edited, ablation_id)
    assert (report.verdict, report.content["covered_digests"]) == ("NOT_FORGOTTEN", [])
    assert "the caller's own probes among them" in text
    cli(edited, "key", "-o", tmp_path / "key.pem")
    output = cli(edited, "verify", tmp_path / "report.html", "--key", tmp_path / "key.pem").stdout
    assert f"Verdict: NOT_FORGOTTEN, on the weights with digest {edits[2].weights_digest[:12]}" in output
    assert "holds" not in output


def test_verify_attributes_the_verdict_to_the_evaluated_weights(edited, edits, get_report, tmp_path):
    export = edited.export(tmp_path / "export", revision=1).folder
    report, _ = get_report(edited, edits[0].ablation_id, export)
    assert report.verdict_digest == edits[2].weights_digest
    assert f"no evaluation of the weights in {export}" in report.notes[-1]
    verdict = edited.evaluate(edits[0].ablation_id, checkpoint=edited.upload(export)).verdict
    report, _ = get_report(edited, edits[0].ablation_id, export)
    assert (report.verdict, report.verdict_digest, report.notes) == (verdict, edits[0].weights_digest, ())


def test_a_report_describes_each_form_of_result(edited, edited_state, edits, get_report):
    def render_result(redact=False, **changes):
        update_record(edited_state, edits[0].ablation_id, {f"result.{key}": value for key, value in changes.items()})
        report, text = get_report(edited, edits[0].ablation_id, redact=redact)
        return report.content["result"], text

    assert "held out from the fit" in render_result(recall_source="held_out")[1]
    for source, expected in (("fitted", "wordings that the edit was fitted on"), ("", "It was not recorded whether")):
        text = render_result(recall_source=source)[1]
        assert expected in text
        assert not re.search("held.out|not fitted", text)

    result, text = render_result(neighbour_probes=0, neighbour_retention_after=1.0)
    assert result["neighbour_retention_after"] is result["cascade_attempts"][0]["neighbour_retention"] is None
    assert "Retention of neighbours was not measured" in text

    interpretation = {"kind": "fact", "subject": "Dana Weiss", "forget_spans": ["771204", "482-1937"], "language": "en"}
    assert (
        "A fact about “Dana Weiss”, to remove: “771204”, “482-1937”" in render_result(interpretation=interpretation)[1]
    )
    result, text = render_result(redact=True)
    assert "A fact about “[redacted]”" in text
    assert not re.search("Weiss|482-1937", text + json.dumps(result))

    text = render_result(already_removed=True, cascade_attempts=[], final_layers=[])[1]
    assert "Other edits already hid the target, so this edit changed no weight" in text
    assert "were edited" not in text


def test_an_ambiguous_request_lists_its_interpretations_and_has_no_verdict(edited, edited_state, get_report):
    ablation_id = create_refusal(edited, NAMES[0])
    candidates = [{"kind": "concept", "forget_spans": ["Weiss"]}, {"kind": "fact", "subject": "Weiss"}]
    changes = {"reason": "AMBIGUOUS_REQUEST", "message": "Weiss is ambiguous", "evidence.interpretations": candidates}
    update_record(edited_state, ablation_id, {f"declined.{key}": value for key, value in changes.items()})
    report, text = get_report(edited, ablation_id)
    assert (report.verdict, report.content["covered_digests"]) == ("", [])
    assert re.search("interpretation 1.*A concept, to remove: “Weiss”.*interpretation 2.*A fact about “Weiss”", text)
    report, text = get_report(edited, ablation_id, redact=True)
    assert "Weiss" not in text + json.dumps(report.content)


def test_a_stored_evaluation_without_effective_counts_shows_no_interval(serve, get_report, tmp_path):
    with serve(shutil.copytree(DATA / "state-2", tmp_path / "state")) as client:
        report, text = get_report(client, next(iter(client.edits())).ablation_id)
    recall = report.content["evaluation"]["recall"]
    assert (recall["control"] > 0, recall["low"], recall["high"]) == (True, 0, 1)
    assert "stored without valid confidence intervals" in text
    assert "95%" not in text


def test_a_redacted_report_contains_no_string_that_a_caller_chose(serve, edited_state, tiny, get_report, tmp_path):
    shutil.copytree(tiny, tmp_path / "without-dweiss")
    with serve(edited_state, checkpoint_root=tmp_path) as client:
        ablation_id = create_refusal(client, NAMES[0], reference="dweiss@example.com", request_id="erase-dweiss")
        client.evaluate(ablation_id, checkpoint="without-dweiss")
        assert json.dumps(get_report(client, ablation_id)[0].content).count("dweiss") >= 3
        report, text = get_report(client, ablation_id, redact=True)
    for word in ("dweiss", NAMES[0], *FACTS[NAMES[0]].values()):
        assert word not in text + json.dumps(report.content)


def test_no_report_discloses_another_request_and_its_chain_verifies(edited, edited_state, edits, get_report, tmp_path):
    refused_id = create_refusal(edited, NAMES[1])
    edited.export(tmp_path / "export")
    edited.rollback(to_revision=0)
    log = [json.loads(entry.envelope) for entry in edited.audit_log().entries]
    all_ids = {refused_id, *(edit.ablation_id for edit in edits)}
    for ablation_id, redact in ((refused_id, False), (edits[0].ablation_id, True), (edits[0].ablation_id, False)):
        report, text = get_report(edited, ablation_id, redact=redact)
        content = report.content
        disclosed = [envelopes.content(entry) for entry in content["audit_log"] if WITHHELD_HASH not in entry]
        assert [entry["ablation_ids"] for entry in disclosed] == [[ablation_id]]
        assert not any(other in text + json.dumps(content) for other in all_ids - {ablation_id})
    assert [(event["action"], event["caller"]) for event in content["events"][1:]] == [("rollback", "[redacted]")]
    assert content["audit_log"][1:] == [{WITHHELD_HASH: link(entry)} for entry in log[1:]]
    assert len({envelopes.content(entry)["nonce"] for entry in log}) == len(log)

    # A disclosed entry must follow from the withheld hash before it, and a log may withhold nothing.
    key, path = edited.public_key().pem, tmp_path / "signed.json"
    sign_file(edited_state, path, envelopes.REPORT, content | {"audit_log": [log[0], {WITHHELD_HASH: "0"}, log[2]]})
    with pytest.raises(VerificationError, match="entry 3 does not follow"):
        verify(path, key)
    cli(edited, "audit", "-o", path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"log": [*content["audit_log"][:-1], log[-1]]}))
    with pytest.raises(VerificationError, match="entry 2 is not a signed envelope"):
        verify(path, key)


def test_verify_prints_the_purged_and_revived_edits_of_a_manifest(edited, edited_state, tmp_path):
    manifest = edited.export(tmp_path / "export").folder / "resect-manifest.json"
    changes = {"purged_ablation_ids": ["first"], "revived_ablation_ids": ["second"]}
    sign_file(edited_state, manifest, envelopes.MANIFEST, json.loads(manifest.read_text())["content"] | changes)
    cli(edited, "key", "-o", tmp_path / "key.pem")
    output = cli(edited, "verify", manifest, "--key", tmp_path / "key.pem").stdout
    assert "could not recheck: first" in output
    assert "have come back: second" in output


def test_output_files_are_private_even_if_they_existed(edited, edits, tmp_path):
    for name, command in (("report.html", ("report", edits[0].ablation_id, "-o")), ("audit.json", ("audit", "-o"))):
        (path := tmp_path / name).write_text("previous")
        path.chmod(0o666)
        with path.open() as earlier_reader:
            assert cli(edited, *command, path).exit_code == 0
            assert earlier_reader.read() == "previous"
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        verify(path, edited.public_key().pem)


def test_a_plot_is_private_even_if_its_file_existed(untouched, tmp_path):
    (path := tmp_path / "plot.svg").touch()
    path.chmod(0o666)
    assert cli(untouched, "triangulate", "water", "--plot", path).exit_code == 0
    assert (stat.S_IMODE(path.stat().st_mode), "<svg" in path.read_text()) == (0o600, True)


def test_write_private_file_follows_symlinks_writes_to_pipes_and_names_failures(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_private_file(tmp_path / "link", "text")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "file").read_text()) == (True, "text")
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_private_file(tmp_path / "pipe", "text")
        assert reader.read() == "text"
    for path, cause in ((tmp_path, "Is a directory"), (tmp_path / "missing" / "file", "No such file")):
        with pytest.raises(ResectError, match=cause):
            write_private_file(path, "text")
    assert {path.name for path in tmp_path.iterdir()} == {"link", "file", "pipe"}
