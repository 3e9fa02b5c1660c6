"""Locate: where a target is held, and what an edit of it would put at risk."""

from dataclasses import dataclass, replace

from torch import Tensor

from resect_server.debias.confound import Confound, name_confounds
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.knowledge import Target, Term
from resect_server.engine.cascade import case_for, examine
from resect_server.engine.inspection import CAV_OVERLAP, BiasLocation, locate_bias, name_warning, overlap_vectors
from resect_server.engine.overlap import target_vectors
from resect_server.engine.requests import LocateRequest
from resect_server.engine.resident import Resident
from resect_server.engine.targets import (
    attach_interpretation,
    check_spelling,
    describe_target,
    describe_unknown,
    interpret_request,
    require_unambiguous,
)
from resect_server.engine.worker import Job
from resect_server.ledger.records import Overlap
from resect_server.model.classifier import Classifier
from resect_server.surgery.auto import auto_layers
from resect_server.surgery.locate import top_layers


@dataclass(frozen=True)
class LayerScore:
    layer: int
    score: float


@dataclass(frozen=True)
class Location:
    revision: int
    kind: str
    layer_scores: tuple[LayerScore, ...]
    layers: tuple[int, ...]
    auto_layers: tuple[int, ...]
    related_terms: tuple[Term, ...]
    neighbours: tuple[Term, ...]
    overlaps: tuple[Overlap, ...]
    confounds: tuple[Confound, ...]
    warning: str
    interpretation: Interpretation


def locate(resident: Resident, request: LocateRequest, job: Job) -> Location | BiasLocation:
    candidates = interpret_request(resident, request, job)
    with attach_interpretation(request, candidates[0]):
        target = require_unambiguous(candidates)
        _, overlaps = find_overlaps(resident, request, target, job)
        if request.concept:
            return replace(
                locate_bias(resident, request, overlaps, job), interpretation=describe_target(request, target)
            )
        [findings] = examine(resident, [target], request.seed, job)
        knowledge, is_known = findings.knowledge, findings.held_out.is_known
        corrections = check_spelling(resident, request, target, is_known, job)
    case = case_for(resident.view(resident.current, job), request, findings, job)
    confounds = name_confounds(target.text, knowledge.neighbours if target.kind == "concept" else ())
    warning = describe_unknown(corrections) + "".join(f": {one.subject}" for one in corrections)
    return Location(
        resident.revision.number,
        target.kind,
        tuple(LayerScore(*entry) for entry in enumerate(case.scores())),
        top_layers(case.scores(), request.top_k_layers) if is_known and knowledge.traces else (),
        auto_layers(case),
        knowledge.terms,
        knowledge.neighbours,
        overlaps,
        confounds,
        name_warning(confounds) if is_known else f"{warning[0].upper()}{warning[1:]}.",
        target.interpretation,
    )


def find_overlaps(
    resident: Resident, request: LocateRequest, target: Target, job: Job
) -> tuple[Tensor, tuple[Overlap, ...]]:
    """The target's raw forget vectors, and the edits that it overlaps."""
    if isinstance(resident.model, Classifier):
        vectors = overlap_vectors(resident, request, job)
        return vectors, resident.index.near(vectors, CAV_OVERLAP)
    base = resident.pristine(job)
    vectors = target_vectors(base, target)
    return vectors, resident.index.overlaps(base, resident.get_interpreter(job), target, vectors)
