"""From a request, new or stored, to its target."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.knowledge import Target
from resect_server.engine.history import request_of
from resect_server.engine.refusals import Refusal
from resect_server.engine.requests import AblateRequest, LocateRequest
from resect_server.engine.resident import Resident
from resect_server.engine.worker import Job
from resect_server.ledger.records import Edit, Evidence


def interpret_request(
    resident: Resident, request: LocateRequest, job: Job, given: Interpretation | None = None
) -> list[Target]:
    """The candidate targets, most likely first. `given` replaces the request's own constraints."""
    if request.concept:
        # A bias stands in the overlap memory as its name does.
        name = " ".join(request.forget_text.split())
        return [Target(name, "concept", subject=name)]
    targets = resident.get_interpreter(job).interpret(
        request.forget_text, given or request.constraints, request.aliases
    )
    # A caller who specified exactly what to remove asked for nothing else in the text.
    is_exact = request.forget_spans or (request.subject and targets[0].kind == "concept")
    targets = [replace(target, request_text="" if is_exact else request.forget_text) for target in targets]
    if isinstance(request, AblateRequest):
        forget, retain = request.forget_examples, request.retain_examples
        return [replace(target, forget_examples=forget, retain_examples=retain) for target in targets]
    return targets


def restore_target(resident: Resident, edit: Edit, job: Job) -> Target:
    """A stored request's target, under the interpretation that was stored with it."""
    return interpret_request(resident, request_of(edit), job, edit.interpretation)[0]


def describe_target(request: LocateRequest, target: Target) -> Interpretation:
    return Interpretation("bias", target.text) if request.concept else target.interpretation


@contextmanager
def attach_interpretation(request: LocateRequest, target: Target) -> Iterator[None]:
    """Adds the interpretation to any refusal that is raised inside."""
    try:
        yield
    except Refusal as refusal:
        refusal.evidence = replace(refusal.evidence, interpretation=describe_target(request, target))
        raise


def describe_unknown(corrections: Sequence[Interpretation]) -> str:
    advice = (
        "the name is one letter away from one that it knows" if corrections else "aliases or forget_examples may help"
    )
    return f"no steady knowledge of this target was found. That does not prove that the model has none: {advice}"


def require_unambiguous(candidates: list[Target]) -> Target:
    if len(candidates) > 1:
        kinds = " or a ".join(candidate.kind for candidate in candidates)
        raise Refusal(
            "AMBIGUOUS_REQUEST",
            f"forget_text could be a {kinds}, and these interpretations would remove different things. "
            "Set kind, subject or forget_spans to choose one",
            Evidence(interpretations=tuple(candidate.interpretation for candidate in candidates)),
        )
    return candidates[0]


def check_spelling(
    resident: Resident, request: LocateRequest, target: Target, is_known: bool, job: Job
) -> tuple[Interpretation, ...]:
    """The interpretation with a corrected name, if there is one. Refuses if the model also answers to the typo."""
    near = None if request.subject else resident.get_interpreter(job).find_near_target(target)
    if near and is_known:
        raise Refusal(
            "AMBIGUOUS_REQUEST",
            "the name is one letter away from one that the model knows far better, which this edit would leave. "
            "Correct forget_text, or set subject to confirm its spelling",
            Evidence(interpretations=(target.interpretation, near)),
        )
    return (near,) if near else ()
