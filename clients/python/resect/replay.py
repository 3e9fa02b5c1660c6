"""Carrying one daemon's standing requests over to another, whose model was retrained."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from resect.v1 import surgery_pb2 as pb


@dataclass(frozen=True)
class Standing:
    """`targets` are for `ablate_batch`. The others stand too, but cannot be carried.

    A purged edit has no text left, and the examples of a bias are with the old daemon.
    """

    targets: tuple[dict[str, Any], ...]
    purged_ablation_ids: tuple[str, ...]
    bias_ablation_ids: tuple[str, ...]


def standing(history: Iterable[pb.Edit]) -> Standing:
    """Every request of a history, refused ones included, that was not rolled back or withdrawn.

    Settings that were chosen for the old model are left behind. No overlap refuses a request that has been accepted.
    """
    latest: dict[tuple[str, ...], pb.Edit] = {}
    active, purged, biases = [], [], []
    for edit in history:
        key = _get_request_key(edit)
        if edit.purged:
            purged += [edit.ablation_id] * (edit.state != pb.EDIT_STATE_ROLLED_BACK)
        elif edit.request.HasField("concept"):
            biases += [edit.ablation_id] * (edit.state == pb.EDIT_STATE_ACTIVE)
        elif edit.state in (pb.EDIT_STATE_ACTIVE, pb.EDIT_STATE_REVIVED):
            active.append(edit)
            latest.pop(key, None)
        else:
            latest[key] = edit
    done = set(map(_get_request_key, active))
    refused = [edit for key, edit in latest.items() if edit.state == pb.EDIT_STATE_REFUSED and key not in done]
    ordered = sorted(active + refused, key=lambda edit: edit.create_time.ToMicroseconds())
    return Standing(tuple(map(_target, ordered)), tuple(purged), tuple(biases))


def _get_request_key(edit: pb.Edit) -> tuple[str, ...]:
    return edit.request.forget_text, edit.request.reference, *edit.request.forget_spans


def _target(edit: pb.Edit) -> dict[str, Any]:
    request = edit.request
    return {
        "forget_text": request.forget_text,
        "kind": edit.result.kind or request.kind,
        # The subject that the old model inferred spares the new one from resolving the same ambiguity.
        "subject": request.subject or edit.result.interpretation.subject,
        "forget_spans": list(request.forget_spans),
        "language": request.language,
        "aliases": list(request.aliases),
        "forget_examples": list(request.forget_examples),
        "retain_examples": list(request.retain_examples),
        "reference": request.reference,
        "force_ablate": edit.refusal_reason != "OVERLAP",
    }
