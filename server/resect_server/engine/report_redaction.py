"""Removes other requests' data from every report, and the request's own text from a redacted one."""

import re
from typing import Any

from resect.audit import envelopes
from resect.audit.chain import withhold_entry
from resect.audit.envelopes import Json

REDACTED = "[redacted]"
ABLATION_ID = re.compile(r"\b[0-9a-f]{12}\b(?:@[\w.-]+)?")
RECORD_FIELDS = ("result", "refusal", "evaluation", "other_evaluations")
EMPTIED_FIELDS = frozenset(["samples", "related_terms", "prompts_tried"])
TEXT_FREE_FIELDS = frozenset(
    [
        *("ablation_id", "weights_digest", "create_time", "kind", "language", "method", "reason", "recall_source"),
        *("layer", "teacher", "level", "name", "verdict", "findings", "fine_tuning_scope"),
    ]
)
"""The string fields that cannot contain a caller's or the model's text. Redaction replaces every other string."""


def select_audit_entries(entries: list[Json], ablation_id: str) -> tuple[list[Json], list[Json]]:
    """The request's events, and `entries` with a hash in place of each one that is not about this request alone."""
    events, disclosed = [], []
    for entry in entries:
        content = envelopes.content(entry)
        is_exclusive = set(content["ablation_ids"]) == {ablation_id}
        disclosed.append(entry if is_exclusive else withhold_entry(entry))
        if is_exclusive:
            events.append(content)
        elif ablation_id in content["ablation_ids"]:
            events.append(content | {"ablation_ids": [ablation_id], "caller": REDACTED})
    return events, disclosed


def redact_other_requests(statement: Json) -> Json:
    """A report goes to one requester, so it contains neither the id nor the target of another request."""
    own_id = statement["ablation_id"]

    def redact_value(value: Any, field: str) -> Any:
        if isinstance(value, dict):
            return {key: redact_value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [redact_value(item, field) for item in value]
        if field == "past_concept" or (field.endswith(("ablation_id", "ablation_ids")) and value != own_id):
            return REDACTED
        return ABLATION_ID.sub(REDACTED, value) if field == "message" else value

    return statement | {field: redact_value(statement[field], field) for field in RECORD_FIELDS}


def redact_request_text(statement: Json) -> Json:
    """Uses an allowlist: a reference, a request id or a checkpoint path can identify the target in any spelling."""
    group_numbers: dict[str, int] = {}

    def redact_value(value: Any, field: str) -> Any:
        if field in EMPTIED_FIELDS:
            return []
        if isinstance(value, dict):
            return {key: redact_value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [redact_value(item, field) for item in value]
        if field == "group":
            # The page pairs a group's figures before and after the edit by its name.
            return str(group_numbers.setdefault(value, len(group_numbers) + 1))
        return REDACTED if value and isinstance(value, str) and field not in TEXT_FREE_FIELDS else value

    request = {
        field: value if not value or field in TEXT_FREE_FIELDS or isinstance(value, int | float) else REDACTED
        for field, value in statement["request"].items()
    }
    records = {field: redact_value(statement[field], field) for field in RECORD_FIELDS}
    return statement | records | {"request": request, "request_json": "", "salt": ""}
