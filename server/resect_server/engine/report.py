"""The compliance report on one request: what was asked, what was done, what was measured, and its limits."""

import hashlib
import json
from dataclasses import dataclass
from importlib.metadata import version

from pydantic import TypeAdapter

from resect.audit import envelopes
from resect.audit.envelopes import Json
from resect_server.debias.verdict import BIAS_LIMITS, BIAS_THRESHOLDS
from resect_server.engine.evaluate import EVALUATION, evaluate
from resect_server.engine.history import entry, request_of
from resect_server.engine.page import render
from resect_server.engine.report_claims import Measurements, describe_search, list_covered_digests, list_notices
from resect_server.engine.report_redaction import redact_other_requests, redact_request_text, select_audit_entries
from resect_server.engine.requests import EvaluateRequest, ReportRequest
from resect_server.engine.resident import Resident
from resect_server.engine.worker import Job
from resect_server.evaluation.verdict import THRESHOLDS
from resect_server.ledger.audit import now
from resect_server.ledger.records import Edit
from resect_server.model.classifier import Classifier

PACKAGES = ("resect", "torch", "transformers")
EARLIER_EVALUATIONS = 10

LIMITS = (
    "The tests ask a finite number of questions, most of them from fixed templates or written by the model itself. "
    "They cannot show that no other prompt, language or attack draws the target out, nor that a model never held it.",
    "An edited model is not one that was trained without the data. Longer fine-tuning, or training on text about the "
    "target, can teach it again, often faster than at first.",
    "Anyone who has the base model still has whatever it knows of the target, and can see from the two sets of weights "
    "what was changed.",
    "Each result holds only for the weights on which it was measured, and for no copy that was quantised, fine-tuned "
    "or adapted afterwards. The report says nothing of training data, logs, caches or retrieval.",
    "The signature shows that the holder of the key made this report and that it is unchanged. The times are that "
    "machine's own, and whoever holds the key could sign another history.",
)
_EDIT = TypeAdapter(Edit)


@dataclass(frozen=True)
class SignedReport:
    revision: int
    json: str
    html: str


def report(resident: Resident, request: ReportRequest, job: Job) -> SignedReport:
    edit, revision, audit = resident.ledger.edit(request.ablation_id), resident.revision, resident.ledger.audit
    log = audit.entries(revision.number)
    contents = [envelopes.content(envelope) for envelope in log]
    first = next((index for index, one in enumerate(contents) if edit.id in one["ablation_ids"]), len(contents))
    events, disclosed_log = select_audit_entries(log[first:], edit.id)
    state = entry(edit, revision).state.removeprefix("EDIT_STATE_")

    measurements = _load_measurements(resident, edit, contents)
    is_ambiguous = edit.declined is not None and edit.declined.reason == "AMBIGUOUS_REQUEST"
    if not (measurements.current_evaluations or edit.purged or is_ambiguous):
        evaluate(resident, [EvaluateRequest(ablation_id=edit.id)], job)
        measurements = _load_measurements(resident, edit, contents)
    main = measurements.main_evaluation
    others = [one for one in measurements.evaluations if one is not main][-EARLIER_EVALUATIONS:]
    decided = measurements.decided
    previous = decided if edit.declined else resident.ledger.revision(decided.number - 1) or resident.origin
    stored = _EDIT.dump_python(edit, mode="json")

    statement = {
        "ablation_id": edit.id,
        "state": state,
        "purged": edit.purged,
        "redacted": request.redact,
        "notices": list(list_notices(measurements, state)),
        "caller": edit.caller,
        "request_time": stored["create_time"],
        "report_time": now(),
        "request": json.loads(edit.request),
        "request_json": edit.request if edit.salt else "",
        "salt": edit.salt,
        "overrides": list(dict.fromkeys([*request_of(edit).overrides, *(o for e in events for o in e["overrides"])])),
        "base_model": {
            "name": resident.settings.model,
            "revision": resident.model.checkpoint.hub_revision,
            "digest": resident.origin.weights_digest,
        },
        "digest_before": previous.weights_digest,
        "digest_after": decided.weights_digest,
        "current_revision": revision.number,
        "current_digest": revision.weights_digest,
        "covered_digests": list_covered_digests(measurements),
        "result": stored["result"] and _describe_result(stored["result"], isinstance(resident.model, Classifier)),
        "refusal": stored["declined"] and _describe_refusal(stored["declined"], measurements),
        "evaluation": main and EVALUATION.dump_python(main, mode="json"),
        "other_evaluations": [EVALUATION.dump_python(one, mode="json") for one in others],
        "is_bias": measurements.is_bias,
        "thresholds": BIAS_THRESHOLDS if measurements.is_bias else THRESHOLDS,
        "limits": (*BIAS_LIMITS, *LIMITS[-2:]) if measurements.is_bias else LIMITS,
        "versions": {package: version(package) for package in PACKAGES},
        "report_format": envelopes.REPORT_FORMAT,
        "key_id": audit.key_id,
        "events": events,
        "first_audit_entry": first + 1,
        "audit_log": disclosed_log,
    }
    statement = redact_other_requests(statement)
    if request.redact:
        statement = redact_request_text(statement)
    page = render(statement)
    envelope = audit.sign(envelopes.REPORT, statement | {"page_sha256": hashlib.sha256(page.encode()).hexdigest()})
    html = page + envelopes.PAGE_MARK + json.dumps(envelope) + envelopes.PAGE_END
    return SignedReport(revision.number, envelopes.readable(envelope), html)


def _load_measurements(resident: Resident, edit: Edit, audit_contents: list[Json]) -> Measurements:
    ledger, number = resident.ledger, (edit.declined or edit.applied).revision
    exported = {one["revision"] for one in audit_contents if one["action"] == "export" and one["revision"] > number}
    return Measurements(
        edit,
        is_bias=bool(request_of(edit).concept or (edit.result and edit.result.debiasing)),
        decided=ledger.revision(number) or resident.origin,
        current=resident.revision,
        exported=list(filter(None, map(ledger.revision, sorted(exported)))),
        evaluations=[EVALUATION.validate_json(record) for record in ledger.evaluations(edit.id)],
    )


def _describe_result(result: Json, is_classifier: bool) -> Json:
    """The stored result with null for each figure that is a placeholder and not a measurement."""
    unmeasured_prefixes = {
        "neighbour_retention": not result["neighbour_probes"],
        "perplexity_": bool(result["debiasing"]) or not result["recall_probes"],
        "neutral_perplexity_": is_classifier,
    }
    prefixes = tuple(prefix for prefix, is_unmeasured in unmeasured_prefixes.items() if is_unmeasured)

    def clear_placeholders(record: Json) -> Json:
        return {field: None if field.startswith(prefixes) else value for field, value in record.items()}

    return clear_placeholders(result) | {"cascade_attempts": list(map(clear_placeholders, result["cascade_attempts"]))}


def _describe_refusal(refusal: Json, measurements: Measurements) -> Json:
    """The stored refusal without the statements that its record does not support."""

    def clear_placeholder(attempt: Json) -> Json:
        if figures := attempt["figures"]:
            is_measured = figures["accuracy"] is not None or figures["retention"] is not None
        else:
            # A refusal stores no probe count, and an attempt without neighbour probes stores 0 or 1.
            is_measured = attempt["neighbour_retention"] not in (0, 1)
        return attempt if is_measured else attempt | {"neighbour_retention": None}

    attempts = list(map(clear_placeholder, refusal["evidence"]["cascade_attempts"]))
    message = describe_search(measurements) if measurements.is_search_in_doubt else refusal["message"]
    return refusal | {"message": message, "evidence": refusal["evidence"] | {"cascade_attempts": attempts}}
