"""From a request about a bias to an edit that passes the guard: propose and verify until one does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from resect_server.debias import guard
from resect_server.debias.criteria import (
    TEST_SET,
    BiasSets,
    Criterion,
    Measurement,
    describe_failures,
    get_remaining_ratio,
)
from resect_server.debias.distill import Distill
from resect_server.debias.figures import BiasFigures, Debiasing
from resect_server.debias.learner import Learner
from resect_server.debias.method import Case, Method
from resect_server.debias.paired import Paired
from resect_server.debias.projection import MeanDifference
from resect_server.debias.teacher import Teacher, image_teacher, text_teacher
from resect_server.debias.texts import TextLearner
from resect_server.elicit.knowledge import HeldOut
from resect_server.engine.cascade import announce, limits_for, none_passed
from resect_server.engine.history import request_of
from resect_server.engine.refusals import Refusal
from resect_server.engine.requests import AblateRequest, LocateRequest
from resect_server.engine.resident import Draft, Resident
from resect_server.engine.study import Study
from resect_server.engine.worker import Job
from resect_server.errors import InvalidRequest, StartError
from resect_server.evaluation.guard import Guard
from resect_server.ledger.records import Ablation, Attempt, Edit, Evidence
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.network import Network
from resect_server.progress import within

METHODS: dict[str, type[Method]] = {"mean_difference": MeanDifference, "distill": Distill, "paired": Paired}
ATTEMPTS = 3
# A refusal carries its attempts in trailers, which have little room.
ATTEMPT_GROUPS = 2
STRENGTH_FACTOR = 3.0


def check_bias(resident: Resident, request: LocateRequest) -> None:
    """Whatever can be told without running the model."""
    assert request.concept
    study, concept = Study.of(resident, request), request.concept
    if not isinstance(request, AblateRequest):
        if concept.vector == "random":
            raise InvalidRequest("concept.vector: only the method distill takes a random vector")
        return
    study.require_guard()
    if (method := method_of(study, request)) not in METHODS:
        raise InvalidRequest(f"method: {method!r} is not one of auto, {', '.join(METHODS)}")
    if (request.ablation_strength or 0) > (cap := METHODS[method].max_strength):
        raise InvalidRequest(f"ablation_strength: at most {cap:g} for the method {method}")
    if method != "mean_difference" and not study.training:
        raise InvalidRequest(f"concept.training: the method {method} needs it")
    if method == "paired" and len(study.concept.pairs) < 2:
        raise InvalidRequest("concept.positive: the method paired needs two or more pairs")
    if method != "distill" and (concept.use_teacher or concept.vector or concept.stencils):
        raise InvalidRequest(f"concept: use_teacher, vector and stencils are for the method distill, not for {method}")
    if method == "mean_difference" and concept.steps:
        raise InvalidRequest("concept.steps: the method mean_difference takes no steps")
    if concept.stencils and study.require_guard().is_text:
        raise InvalidRequest("concept.stencils: they are for images")
    if concept.use_teacher and concept.vector == "random":
        raise InvalidRequest("concept.use_teacher: a random vector takes no teacher")
    if concept.use_teacher and not resident.settings.teacher:
        raise InvalidRequest("concept.use_teacher: the daemon was started without --teacher")


def method_of(study: Study, request: AblateRequest) -> str:
    return study.auto_method if request.method == "auto" else request.method


@dataclass(frozen=True)
class Ruling:
    after: Measurement
    degradation_pct: float
    damage: tuple[str, ...]
    leftover: tuple[str, ...]

    @property
    def failures(self) -> tuple[str, ...]:
        return self.damage + self.leftover


class Debias:
    """One request on one draft. A repair must meet the recheck limits of the `original` edit's figures."""

    def __init__(
        self, resident: Resident, draft: Draft, request: AblateRequest, job: Job, original: Debiasing | None = None
    ) -> None:
        assert request.concept
        self._resident, self._draft, self._request, self._job = resident, draft, request, job
        self._study = study = Study.of(resident, request)
        self._held_out, self.method = study.require_guard(), method_of(study, request)
        taught = (
            self.method == "distill" and request.concept.use_teacher is not False and request.concept.vector != "random"
        )
        self._teacher = resident.settings.teacher if taught else ""
        job.report("measuring the bias", 0.0)
        self._answers = self._held_out.answers(self._learner(draft))
        self._sets = BiasSets(self._held_out, study.test)
        self._measured: dict[str, Measurement] = {}
        self.before = self._measure(draft).validation
        if original:
            self._criteria = _select_recheck_criteria(resident, study, original, job)
        else:
            self._criteria = self._sets.select_criteria(self._measure(draft))

    def require_bias(self) -> None:
        if self._criteria:
            return
        message = f"the bias on held-out examples is only {self.before.bias:.3g}, so nothing was changed"
        if (test_bias := self._measure(self._draft).biases.get(TEST_SET, 0.0)) >= guard.LEAST_BIAS:
            message += f". concept.test has a bias of {test_bias:.3g}, which the other sets do not reproduce"
        raise Refusal("NOTHING_TO_FORGET", message, Evidence())

    def cascade(self, ids: tuple[str, str]) -> tuple[Draft, tuple[Attempt, ...]]:
        """Gentler after damage, and stronger after too much bias. `ids` are the delta's owner and cause."""
        method, strength = METHODS[self.method](self._case()), self._request.ablation_strength or 1.0
        attempts: list[Attempt] = []
        damaged = False
        while len(attempts) < ATTEMPTS and all(abs(strength / one.strength - 1) > 1e-9 for one in attempts):
            report = within(f"attempt {len(attempts) + 1}", self._job.report)
            trial = self._draft.plus(method.fit(strength, report), *ids)
            report("verifying", 0.0)
            ruling = self.judge(trial)
            attempts.append(self._attempt(strength, trial, ruling))
            announce(attempts[-1], report)
            if not ruling.failures:
                return trial, tuple(attempts)
            damaged |= bool(ruling.damage)
            # Both at once are beyond any strength.
            if not (ruling.damage and ruling.leftover):
                strength = min(method.max_strength, strength * STRENGTH_FACTOR ** (-1 if ruling.damage else 1))
        raise none_passed(attempts, damaged)

    def judge(self, trial: Draft) -> Ruling:
        measurement, asked = self._measure(trial), self._request.cascade_threshold
        after = measurement.validation
        damage = list(guard.damage(self.before, after, guard.DEFAULT_THRESHOLD_POINTS if asked is None else asked))
        lost, more = self._fluency(trial) if self._held_out.is_text else self._budget(after)
        return Ruling(measurement, lost, (*damage, *more), tuple(describe_failures(self._criteria, measurement)))

    def result(self, trial: Draft, attempts: tuple[Attempt, ...]) -> Ablation:
        before, after, held_out = self.before, self._measure(trial).validation, self._held_out
        then, now = (self._resident.neutral_perplexity(draft, self._job) for draft in (self._draft, trial))
        tests = self._tested(self._draft), self._tested(trial)
        return Ablation(
            kind="bias",
            method=self.method,
            cascade_triggered=len(attempts) > 1,
            original_layers=attempts[0].layers,
            final_layers=attempts[-1].layers,
            cascade_attempts=attempts,
            neutral_perplexity_before=then,
            neutral_perplexity_after=now,
            neutral_perplexity_change=now - then,
            recall_before=1.0,
            recall_after=get_remaining_ratio(self._criteria, self._measure(trial)),
            neighbour_retention_before=kept(before),
            neighbour_retention_after=kept(after),
            recall_probes=len(held_out.validation if held_out.is_text else held_out.concept.examples),
            neighbour_probes=len((held_out.retained or ()) if held_out.is_text else held_out.validation),
            debiasing=Debiasing(self._study.layer, self._teacher, guard.shown(before), guard.shown(after), *tests),
        )

    def _measure(self, draft: Draft) -> Measurement:
        if (digest := draft.weights.digest) not in self._measured:
            self._measured[digest] = self._sets.measure_bias(self._learner(draft), self._answers)
        return self._measured[digest]

    def _fluency(self, trial: Draft) -> tuple[float, tuple[str, ...]]:
        """What any edit of a language model is held to."""
        resident, job, nothing = self._resident, self._job, HeldOut((), (), (), ())
        limits = limits_for(resident, self._request, ())
        general = Guard(resident.view(self._draft, job), nothing, limits, resident.vitals(self._draft, job))
        verdict = general.judge(resident.view(trial, job), resident.vitals(trial, job))
        return verdict.degradation_pct, verdict.damage

    def _budget(self, after: BiasFigures) -> tuple[float, tuple[str, ...]]:
        base, budget = self.before, self._resident.settings.damage_budget_pct
        if self._draft.patches:
            base = guard.figures_on(self._learner(self._resident.draft(())), self._held_out.validation)
        total = guard.points_lost(base.accuracy, after.accuracy)
        over = f"accuracy is {total:.3g} points down in all, over the budget of {budget:g}"
        return guard.points_lost(self.before.accuracy, after.accuracy), (over,) * (total > budget)

    def _attempt(self, strength: float, trial: Draft, ruling: Ruling) -> Attempt:
        after, layers = ruling.after.validation, (int(self._study.layer),) if self._held_out.is_text else ()
        left, passed = get_remaining_ratio(self._criteria, ruling.after), not ruling.failures
        attempt = Attempt(0, layers, strength, ruling.degradation_pct, passed, left, kept(after), ruling.failures)
        return replace(attempt, figures=guard.shown(after, ATTEMPT_GROUPS), test=self._tested(trial, ATTEMPT_GROUPS))

    def _tested(self, draft: Draft, groups: int = guard.GROUPS_SHOWN) -> BiasFigures | None:
        test = self._measure(draft).test
        return guard.shown(test, groups) if test else None

    def _learner(self, draft: Draft) -> Learner:
        return self._study.learner(self._resident.any_view(draft, self._job))

    def _case(self) -> Case:
        concept = self._request.concept
        assert concept
        learner, study = self._learner(self._draft), self._study
        teacher: Callable[[], Teacher] | None = partial(self._load_teacher, learner) if self._teacher else None
        stencils = not self._held_out.is_text and concept.stencils is not False
        vector, seed = concept.vector or "cav", self._request.seed
        return Case(learner, study.concept, study.training, teacher, vector, stencils, concept.steps, seed)

    def _load_teacher(self, student: Learner) -> Teacher:
        self._job.report("loading the teacher", 0.0)
        try:
            checkpoint = Checkpoint(self._teacher)
            if isinstance(student, TextLearner):
                return text_teacher(Network(checkpoint, self._resident.model.device), student)
            return image_teacher(checkpoint, self._resident.model.device, self._job.pause)
        except StartError as error:
            raise InvalidRequest(f"the daemon's --teacher cannot be used: {error}") from error


def kept(figures: BiasFigures) -> float:
    """What stands for the neighbours: a classifier's accuracy, or the retained texts that keep their answer."""
    return next((share for share in (figures.accuracy, figures.retention) if share is not None), 1.0)


def original_bias(edit: Edit) -> Debiasing:
    assert edit.applied.debiasing
    return edit.applied.debiasing


def is_back(resident: Resident, draft: Draft, edit: Edit, job: Job) -> bool:
    """Or if a classifier's accuracy has gone: its edits are large, and may mean little without those before them."""
    study = Study.of(resident, request_of(edit))
    now = BiasSets(study.require_guard(), study.test).measure_bias(study.learner(resident.any_view(draft, job)))
    accuracy = now.validation.accuracy
    lost = guard.points_lost(edit.applied.neighbour_retention_after, accuracy) if accuracy is not None else 0.0
    criteria = _select_recheck_criteria(resident, study, original_bias(edit), job)
    return any(describe_failures(criteria, now)) or lost > resident.settings.damage_budget_pct


def _select_recheck_criteria(resident: Resident, study: Study, record: Debiasing, job: Job) -> tuple[Criterion, ...]:
    """A classifier's edit from state format 3 or earlier has no composite or test bias: the base model's is used."""
    sets, base = BiasSets(study.require_guard(), study.test), None
    if not sets.held_out.is_text and record.before.composite_bias is None:
        base = sets.measure_bias(study.learner(resident.any_view(resident.draft(resident.base_patches), job)))
    return sets.select_recheck_criteria(record, base)
