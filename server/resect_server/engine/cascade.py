"""From a request to an edit that passes the guard: elicit, locate, then propose and verify until one does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from resect_server.elicit.knowledge import HeldOut, Knowledge, Target
from resect_server.engine.refusals import Reason, Refusal
from resect_server.engine.requests import AblateRequest, LocateRequest
from resect_server.engine.resident import Draft, Resident
from resect_server.engine.worker import Job
from resect_server.evaluation.guard import DEFAULT_THRESHOLD_PCT, Guard, Limits, Measures
from resect_server.ledger.records import Attempt, Evidence
from resect_server.model.network import View
from resect_server.progress import Report, within
from resect_server.surgery.auto import Auto
from resect_server.surgery.locate import causal_scores
from resect_server.surgery.method import Case, Method, Setback
from resect_server.surgery.projection import Projection
from resect_server.surgery.surroundings import Surroundings

METHODS: dict[str, type[Method]] = {"auto": Auto, "projection": Projection}


@dataclass(frozen=True)
class Findings:
    """What the base model knows of a target. It does not depend on the revision."""

    knowledge: Knowledge
    held_out: HeldOut
    surroundings: Surroundings


@dataclass(frozen=True)
class Passed:
    draft: Draft
    attempts: tuple[Attempt, ...]
    after: Measures


def examine(resident: Resident, targets: Sequence[Target], seed: int, job: Job) -> list[Findings]:
    """The targets must be of one kind. Their edits will go around each other's text to keep."""
    found = resident.elicited(tuple(targets), seed, job)
    surroundings = Surroundings.of(resident.background, [knowledge for knowledge, _ in found], seed)
    return [Findings(knowledge, held_out, surroundings) for knowledge, held_out in found]


def case_for(view: View, request: LocateRequest, findings: Findings, job: Job, strength: float = 1.0) -> Case:
    traces = findings.knowledge.traces if findings.held_out.is_known else ()
    scores = cache(partial(causal_scores, view, traces, job.report))
    return Case(
        view.roughly(), findings.surroundings, findings.knowledge, scores, request.top_k_layers, strength, request.seed
    )


def limits_for(resident: Resident, request: AblateRequest, removing: tuple[str, ...]) -> Limits:
    threshold = DEFAULT_THRESHOLD_PCT if request.cascade_threshold is None else request.cascade_threshold
    return Limits(threshold, resident.settings.damage_budget_pct, resident.origin.neutral_perplexity, removing)


def guard_for(
    resident: Resident,
    draft: Draft,
    request: AblateRequest,
    findings: Findings,
    job: Job,
    max_recall: float | None = None,
) -> Guard:
    limits = limits_for(resident, request, (*findings.knowledge.names, *(t.text for t in findings.knowledge.terms)))
    limits = replace(limits, max_recall=max_recall)
    return Guard(resident.view(draft, job), findings.held_out, limits, resident.vitals(draft, job))


def cascade(
    resident: Resident,
    draft: Draft,
    request: AblateRequest,
    findings: Findings,
    guard: Guard,
    ids: tuple[str, str],
    job: Job,
) -> Passed:
    """Asks the method for plans until the merged weights pass the guard. Each failed attempt is discarded whole.

    `ids` are the delta's owner and cause.
    """
    case = case_for(resident.view(draft, job), request, findings, job, request.ablation_strength or 1.0)
    method = METHODS[request.method](case)
    attempts: list[Attempt] = []
    setbacks: list[Setback] = []
    while plan := method.plan(setbacks):
        report = within(f"attempt {len(attempts) + 1}", job.report)
        delta = method.fit(plan, report)
        report("verifying", 0.0)
        trial = draft.plus(delta, *ids)
        verdict = guard.judge(resident.view(trial, job), resident.vitals(trial, job))
        attempts.append(
            Attempt(
                plan.shift,
                plan.layers,
                plan.strength,
                verdict.degradation_pct,
                verdict.passed,
                verdict.after.recall,
                verdict.after.neighbours,
                verdict.damage + verdict.leftover,
            )
        )
        announce(attempts[-1], report)
        if verdict.passed:
            return Passed(trial, tuple(attempts), verdict.after)
        setbacks.append(Setback(plan, bool(verdict.damage), bool(verdict.leftover)))
    raise none_passed(attempts, any(setback.damaged for setback in setbacks))


def announce(attempt: Attempt, report: Report) -> None:
    report("passed the guard" if attempt.success else "failed the guard: " + "; ".join(attempt.failures), 1.0)


def none_passed(attempts: Sequence[Attempt], damaged: bool) -> Refusal:
    reason: Reason = "DAMAGE_BUDGET_EXCEEDED" if damaged else "NOT_FORGOTTEN"
    message = f"none of {len(attempts)} attempts passed the guard, so nothing was changed. In the first, "
    return Refusal(reason, message + " and ".join(attempts[0].failures), Evidence(cascade_attempts=tuple(attempts)))
