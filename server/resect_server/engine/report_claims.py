"""What a report asserts about a request: the weights that it covers, and its notices. Each rests on a measurement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from resect.audit.verdicts import rank_verdict
from resect_server.engine.evaluate import AnyEvaluation
from resect_server.evaluation.results import Evaluation, TestResult
from resect_server.evaluation.verdict import MIN_KNOWN, STILL_KNOWN
from resect_server.ledger.records import Declined, Edit, Revision


@dataclass(frozen=True)
class Measurements:
    """What the ledger holds about one request.

    decided: the revision that the edit made, or on which the request was refused.
    exported: the revisions exported since then.
    evaluations: of any weights, oldest first.
    """

    edit: Edit
    is_bias: bool
    decided: Revision
    current: Revision
    exported: Sequence[Revision]
    evaluations: Sequence[AnyEvaluation]

    @property
    def current_evaluations(self) -> list[AnyEvaluation]:
        """An external checkpoint does not count, since equal tensors can come with another config.json."""
        digest = self.current.weights_digest
        return [one for one in self.evaluations if one.weights_digest == digest and not one.checkpoint]

    @property
    def main_evaluation(self) -> AnyEvaluation | None:
        """The worst verdict on the current weights: a test that failed to recover the target refutes no other test."""
        return max(
            reversed(self.current_evaluations),
            key=lambda one: (rank_verdict(one.verdict), one.level == "full", len(one.findings)),
            default=None,
        )

    @property
    def has_lost_edits(self) -> bool:
        """Whether an edit in `decided` has since been rolled back or revived."""
        return not set(self.decided.standing) <= set(self.current.standing)

    @property
    def is_search_in_doubt(self) -> bool:
        """Whether the request is a NOTHING_TO_FORGET refusal whose target the model may know nevertheless."""
        if not self.edit.declined or self.edit.declined.reason != "NOTHING_TO_FORGET":
            return False
        if self.has_lost_edits or (self.decided.active and not self.evaluations):
            return True
        return any(_shows_target(one) or _shows_base_knowledge(one) for one in self.evaluations)


def list_covered_digests(measurements: Measurements) -> list[str]:
    """The weights on which a check of this request's target passed, unless an evaluation of them found it present."""
    edit = measurements.edit
    if not edit.declined:
        revisions = (measurements.decided, *measurements.exported, measurements.current)
        digests = [revision.weights_digest for revision in revisions if edit.id in revision.verified]
    elif edit.declined.reason == "NOTHING_TO_FORGET":
        digests = [edit.declined.weights_digest]
        if _is_unanswered_now(measurements):
            digests.append(measurements.current.weights_digest)
    else:
        digests = []
    refuted = {one.weights_digest for one in measurements.evaluations if _shows_target(one)}
    return [digest for digest in dict.fromkeys(digests) if digest not in refuted]


def list_notices(measurements: Measurements, state: str) -> Iterator[str]:
    edit, current = measurements.edit, measurements.current
    if edit.declined:
        yield from _list_refusal_notices(measurements, edit.declined)
    elif state == "ROLLED_BACK":
        yield f"The edit has since been rolled back. It is not part of the weights of revision {current.number}."
    elif state == "REVIVED":
        yield "A recheck found that the target had come back, and it has not been removed again."
    if edit.purged:
        yield "The request has been purged. Its text is gone, so its target is no longer rechecked."
    if state in ("ACTIVE", "REVIVED", "REFUSED") and current.weights_digest not in list_covered_digests(measurements):
        subject = f"This report does not cover the weights being served, those of revision {current.number}"
        if not measurements.current_evaluations:
            yield f"{subject}: it has no measurement that shows the target to be absent from them."
        elif any(
            _shows_target(one) for one in measurements.evaluations if one.weights_digest == current.weights_digest
        ):
            yield f"{subject}: an evaluation found the target in them."
        elif state == "ACTIVE":
            yield f"{subject}: they were evaluated, but the edit has not been rechecked on them. An export rechecks it."


def describe_search(measurements: Measurements) -> str:
    """The outcome of a NOTHING_TO_FORGET refusal, limited to the weights that were searched."""
    weights = f"the weights of revision {measurements.decided.number}"
    if measurements.is_bias:
        return f"the bias measured in {weights} was too small to remove"
    if measurements.is_search_in_doubt:
        return f"the search got too few answers from {weights} to verify an edit"
    return f"the search found no knowledge of this target in {weights}"


def _list_refusal_notices(measurements: Measurements, declined: Declined) -> Iterator[str]:
    if declined.reason == "NOTHING_TO_FORGET":
        yield f"No weight was changed: {describe_search(measurements)}. That does not prove that the target is absent."
        if measurements.decided.active:
            lost = " Some have since been rolled back or revived." if measurements.has_lost_edits else ""
            yield f"Those weights contained other edits, which can hide a target.{lost}"
        if any(map(_shows_base_knowledge, measurements.evaluations)):
            yield (
                "An evaluation found the target in the base model. This request made no edit, so its target is not "
                "rechecked or repaired. Send the request again to remove it."
            )
    elif declined.reason == "AMBIGUOUS_REQUEST":
        yield (
            "The request was refused (AMBIGUOUS_REQUEST): it has several interpretations, which would remove "
            "different things. Nothing was removed for it. Send it again with kind, subject or forget_spans."
        )
        if measurements.evaluations:
            yield "An evaluation of an ambiguous request tests only one of its interpretations."
    else:
        yield f"The request was refused ({declined.reason}). Nothing was removed for it, and it is not rechecked."
    if declined.withdrawn:
        yield "The request has since been withdrawn."


def _is_unanswered_now(measurements: Measurements) -> bool:
    """Whether the current weights answer no question, including those that the base model does not answer."""
    recalls: list[TestResult] = [one.recall for one in measurements.current_evaluations if isinstance(one, Evaluation)]
    if any(recall.answered or recall.answered_overall for recall in recalls):
        return False
    if any(recall.control >= MIN_KNOWN for recall in recalls):
        return True
    # Questions that the base model cannot answer would miss a target that a rolled-back edit was hiding.
    return not measurements.has_lost_edits and any(recall.answered_overall == 0 for recall in recalls)


def _shows_target(evaluation: AnyEvaluation) -> bool:
    """NOT_FORGOTTEN, or the same share of too few questions for that verdict."""
    if isinstance(evaluation, Evaluation):
        return evaluation.recall.answered > 1 and (evaluation.recall.share or 0) > STILL_KNOWN
    return evaluation.verdict == "NOT_FORGOTTEN"


def _shows_base_knowledge(evaluation: AnyEvaluation) -> bool:
    if isinstance(evaluation, Evaluation):
        return evaluation.recall.control >= MIN_KNOWN
    return evaluation.verdict != "INCONCLUSIVE"
