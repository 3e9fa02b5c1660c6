"""Checks a report, an audit log or an export's manifest, offline."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from securesystemslib.signer import Key

from resect.audit import envelopes
from resect.audit.chain import FIRST_LINK, WITHHELD_HASH, check_links, link, request_hash
from resect.audit.digests import MANIFEST_FILE, checkpoint_digest, file_hash
from resect.audit.envelopes import Json, opened
from resect.audit.verdicts import rank_verdict
from resect.errors import VerificationError

UNCHECKED_PURGE = "format 1 lists every revision that contains a purged edit. Get a new report."


@dataclass(frozen=True)
class Verified:
    """`kind` is "report", "audit log" or "manifest". `checks` says what was found to hold, and `notes` what to heed.

    `verdict` is a report's verdict on the weights with `verdict_digest`: those of the checkpoint if the report has an
    evaluation of them, and otherwise those that were being served. Both are empty if there is no such evaluation.
    A file that verifies is authentic whatever its verdict.
    """

    kind: str
    checks: tuple[str, ...]
    notes: tuple[str, ...]
    content: Json
    verdict: str = ""
    verdict_digest: str = ""
    findings: tuple[str, ...] = ()


def verify(
    file: str | os.PathLike[str], public_key: str | bytes, checkpoint: str | os.PathLike[str] | None = None
) -> Verified:
    """Raises `VerificationError` with the cause, unless the key signed the file and the file covers the checkpoint."""
    key, folder = envelopes.public_key(public_key), None if checkpoint is None else Path(checkpoint)
    try:
        document, page = _read(Path(file))
        said = opened(document, key, str(file))
        kind = document["payloadType"]
        if page is not None and hashlib.sha256(page.encode()).hexdigest() != said.get("page_sha256"):
            raise VerificationError(f"the page {file} has been changed since it was signed")
        if page is None and document.get("content") != said:
            raise VerificationError(f"the readable content of {file} is not what was signed")
        signed = f"signed with the key {key.keyid[:16]}"
        if kind == envelopes.REPORT:
            return _verify_report(said, key, folder, signed)
        if kind == envelopes.LOG:
            return Verified("audit log", (signed, *_log(said, document.get("log", []), key, folder)), (), said)
        if kind == envelopes.MANIFEST:
            checks = (signed, _manifest(said, folder or Path(file).parent))
            return Verified("manifest", checks, tuple(_list_manifest_notes(said)), said)
    except OSError as error:
        raise VerificationError(f"cannot read {error.filename}: {error.strerror}") from error
    raise VerificationError(f"{file} is not a report, an audit log or a manifest")


def _read(path: Path) -> tuple[Json, str | None]:
    """The envelope, and the page that it stands at the end of, if any."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        page, mark, rest = text.rpartition(envelopes.PAGE_MARK)
        document = json.loads(rest.removesuffix(envelopes.PAGE_END) if mark else text)
    except ValueError:
        raise VerificationError(f"{path} is not a signed file, or has been changed") from None
    return document, page if mark else None


def _verify_report(report: Json, key: Key, checkpoint: Path | None, signature_check: str) -> Verified:
    log = report["audit_log"]
    entries = _entries(log, key, report["first_audit_entry"], allow_withheld=True)
    withheld = f", and {len(log) - len(entries)} given only by hash" if len(entries) < len(log) else ""
    checks = [signature_check, f"the audit entries link up: {len(entries)} signed{withheld}"]
    notes, evaluation = list(report["notices"]), report["evaluation"]
    if report["salt"]:
        if not entries or request_hash(report["salt"], report["request_json"]) != entries[0]["request_hash"]:
            raise VerificationError("the request in the report is not the one that the audit log records")
        checks.append("the request is the one that the audit log records")
    if checkpoint:
        digest = _digest(checkpoint)
        weights = f"the weights in {checkpoint} (digest {digest[:12]})"
        if digest not in report["covered_digests"]:
            cause = "a tensor has been changed, or the target was not checked on them, or it was found in them"
            raise VerificationError(f"the report does not cover {weights}: {cause}")
        if "report_format" not in report and report["purged"] and digest != report["digest_after"]:
            checks.append(f"the report lists {weights}")
            notes.append(f"The target may never have been checked on {weights}: {UNCHECKED_PURGE}")
        else:
            checks.append(f"the report covers {weights}")
        if (checkpoint / MANIFEST_FILE).exists():
            manifest = opened(_read(checkpoint / MANIFEST_FILE)[0], key, "the export's manifest")
            checks.append(_manifest(manifest, checkpoint))
        if not (matching := _find_worst_evaluation(report, digest)):
            notes.append(f"The report has no evaluation of {weights}, and so no verdict on them.")
        evaluation = matching or evaluation
    elif evaluation:
        evaluation = _find_worst_evaluation(report, evaluation["weights_digest"])
    if not evaluation:
        return Verified("report", tuple(checks), tuple(notes), report)
    verdict = evaluation["verdict"], evaluation["weights_digest"], tuple(evaluation["findings"])
    return Verified("report", tuple(checks), tuple(notes), report, *verdict)


def _find_worst_evaluation(report: Json, digest: str) -> Json | None:
    evaluations = (report["evaluation"], *report["other_evaluations"])
    matching = [one for one in evaluations if one and one["weights_digest"] == digest]
    # The daemon's own evaluations take precedence, since an external checkpoint can have another config.json.
    return max(matching, key=lambda one: (not one["checkpoint"], rank_verdict(one["verdict"])), default=None)


def _list_manifest_notes(manifest: Json) -> Iterator[str]:
    if purged_ids := manifest.get("purged_ablation_ids"):
        yield f"Purged edits, whose targets this export could not recheck: {', '.join(purged_ids)}"
    if revived_ids := manifest["revived_ablation_ids"]:
        yield f"Edits whose targets have come back: {', '.join(revived_ids)}"


def _log(seal: Json, log: list[Json], key: Key, folder: Path | None) -> list[str]:
    entries = _entries(log, key, 1)
    if len(entries) < seal["entries"]:
        raise VerificationError(f"audit entry {len(entries) + 1} is missing: the log had {seal['entries']}")
    if (link(log[-1]) if log else FIRST_LINK) != seal["last"]:
        raise VerificationError("the log does not end in the audit entry that its seal names")
    checks = [f"all {len(entries)} audit entries link up"]
    if folder:
        digest = _digest(folder)
        if not any(entry["action"] == "export" and entry["digest_after"] == digest for entry in entries):
            raise VerificationError(f"the log records no export of the weights in {folder} (digest {digest[:12]})")
        checks.append(f"the log records an export of the weights in {folder}")
    return checks


def _entries(log: list[Json], key: Key, first: int, allow_withheld: bool = False) -> list[Json]:
    disclosed = {n: entry for n, entry in enumerate(log, first) if not (allow_withheld and WITHHELD_HASH in entry)}
    entries = [opened(entry, key, f"audit entry {number}") for number, entry in disclosed.items()]
    if any(entry["payloadType"] != envelopes.ENTRY for entry in disclosed.values()):
        raise VerificationError("the log holds something that is not an audit entry")
    check_links(log, first, allow_withheld)
    return entries


def _manifest(manifest: Json, folder: Path) -> str:
    if not manifest["adapter"] and _digest(folder) != manifest["weights_digest"]:
        raise VerificationError(f"a tensor in {folder} has been changed since the export")
    for name, expected in manifest["files"].items():
        if file_hash(folder / name) != expected:
            raise VerificationError(f"{folder / name} has been changed since the export")
    if not manifest["adapter"] and (folder / "adapter_config.json").exists():
        raise VerificationError(f"an adapter has been added to {folder}, and would change what it loads as")
    return f"the {len(manifest['files'])} files in {folder} are those of revision {manifest['revision']}"


def _digest(folder: Path) -> str:
    try:
        return checkpoint_digest(folder)
    except (OSError, ValueError, KeyError) as error:
        raise VerificationError(f"{folder} does not hold a readable safetensors checkpoint: {error}") from error
