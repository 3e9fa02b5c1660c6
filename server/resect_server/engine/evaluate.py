"""Evaluate: set each target an exam, and have the base model and the evaluated weights sit it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import ClassVar

from pydantic import TypeAdapter

from resect_server.debias.figures import BiasEvaluation
from resect_server.debias.verdict import evaluate_bias
from resect_server.elicit.exam import Exam, set_exam, with_questions
from resect_server.engine.guests import measured_any
from resect_server.engine.history import request_of
from resect_server.engine.outcomes import Operation, Outcome
from resect_server.engine.probe import answered_prompt
from resect_server.engine.requests import AblateRequest, EvaluateRequest
from resect_server.engine.resident import Resident
from resect_server.engine.study import Study
from resect_server.engine.targets import restore_target
from resect_server.engine.worker import Job
from resect_server.errors import InvalidRequest, Purged
from resect_server.evaluation.examiner import examine
from resect_server.evaluation.results import Evaluation
from resect_server.model.classifier import ClassifierView
from resect_server.model.network import View

type AnyEvaluation = Evaluation | BiasEvaluation
EVALUATION: TypeAdapter[AnyEvaluation] = TypeAdapter(AnyEvaluation)


@dataclass(frozen=True)
class Evaluated:
    revision: int
    verdict: str = ""
    evaluations: tuple[AnyEvaluation, ...] = ()
    operation: Operation | None = None
    purged_ablation_ids: tuple[str, ...] = ()


def list_purged_edits(resident: Resident, request: EvaluateRequest) -> tuple[str, ...]:
    """The active edits that a request without an ablation_id covers, and that have no text left to evaluate."""
    return () if request.ablation_id else tuple(key for key in resident.revision.active if key in resident.purged)


def split(resident: Resident, request: EvaluateRequest) -> list[EvaluateRequest]:
    """A validated request for each target. Empty if every active edit is purged and there are no probes."""
    for index, question in enumerate(request.probes):
        try:
            answered_prompt(resident.network, question.prompt, question.answer)
        except InvalidRequest as error:
            raise InvalidRequest(f"probes.{index}: {error}") from None
    plain = copy.replace(request, request_id="")
    if request.ablation_id:
        if _bias_of(resident, request.ablation_id) and request.probes:
            raise InvalidRequest("probes: a bias is evaluated on its own sets")
        return [plain]
    each = [copy.replace(plain, ablation_id=key, probes=()) for key in resident.indexed]
    if not resident.revision.active and not request.probes:
        raise InvalidRequest("there is no active edit to evaluate: name a request, or bring probes")
    return each + [plain] * bool(request.probes)


def evaluate(resident: Resident, requests: Sequence[EvaluateRequest], job: Job) -> list[AnyEvaluation]:
    """The requests differ in their targets alone. They share the rounded and the fine-tuned weights."""
    first, revision = requests[0], resident.revision
    view, digest = measured_any(resident, first.checkpoint, job)
    found: dict[int, AnyEvaluation] = {}
    exams = {}
    for index, request in enumerate(requests):
        job.report("setting questions", index / len(requests))
        if bias := _bias_of(resident, request.ablation_id):
            found[index] = _evaluate_bias(resident, bias, view, job)
        else:
            exams[index] = _exam(resident, request, job)
    if exams:
        assert isinstance(view, View)
        full, papers = first.level == "full", list(exams.values())
        sat = examine(resident.base(job), view, papers, resident.calibration, full, first.seed, job.report)
        found.update(zip(exams, sat, strict=True))
    about = {"revision": revision.number, "weights_digest": digest, "checkpoint": first.checkpoint, "seed": first.seed}
    evaluations = [
        replace(found[index], ablation_id=request.ablation_id, create_time=datetime.now(UTC), **about)  # type: ignore[arg-type]
        for index, request in enumerate(requests)
    ]
    for evaluation in (evaluation for evaluation in evaluations if evaluation.ablation_id):
        resident.ledger.note_evaluation(evaluation.ablation_id, EVALUATION.dump_json(evaluation).decode())
    return evaluations


def _bias_of(resident: Resident, ablation_id: str) -> AblateRequest | None:
    _exam_is_possible(resident, ablation_id)
    request = request_of(resident.ledger.edit(ablation_id)) if ablation_id else None
    return request if request and request.concept else None


def _evaluate_bias(resident: Resident, request: AblateRequest, view: View | ClassifierView, job: Job) -> BiasEvaluation:
    study = Study.of(resident, request)
    base = study.learner(resident.any_view(resident.draft(resident.base_patches), job))
    return evaluate_bias(base, study.learner(view), study.require_guard(), study.test)


class EvaluateTasks:
    ahead: ClassVar[int] = 8

    def __init__(self, resident: Resident, earlier: Sequence[Outcome]) -> None:
        self._resident = resident
        self._ready: dict[int, AnyEvaluation] = {}

    def perform(self, index: int, tasks: Sequence[str], job: Job) -> Outcome:
        requests = [EvaluateRequest.model_validate_json(task) for task in tasks]
        try:
            _exam_is_possible(self._resident, requests[0].ablation_id)
            if index not in self._ready:
                group = {
                    at: one for at, one in enumerate(requests, index) if one.ablation_id not in self._resident.purged
                }
                self._ready = dict(zip(group, evaluate(self._resident, list(group.values()), job), strict=True))
        except Purged as error:
            return Outcome(index, error.reason, str(error), requests[0].ablation_id)
        return Outcome(index, ablation_id=requests[0].ablation_id, evaluation=self._ready.pop(index))


def _exam_is_possible(resident: Resident, ablation_id: str) -> None:
    if ablation_id and resident.ledger.edit(ablation_id).purged:
        raise Purged(f"the request {ablation_id} has been purged, so there is no target left to ask about")


def _exam(resident: Resident, request: EvaluateRequest, job: Job) -> Exam:
    exam = Exam()
    if request.ablation_id:
        edit = resident.ledger.edit(request.ablation_id)
        terms = [term.text for term in edit.result.related_terms] if edit.result else []
        exam = set_exam(resident.subject(job), restore_target(resident, edit, job), terms, request.seed)
    clozes = [answered_prompt(resident.network, question.prompt, question.answer) for question in request.probes]
    return with_questions(exam, clozes, [question.prompt for question in request.probes])
