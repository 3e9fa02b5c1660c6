"""What Locate says of a bias, and where a classifier's concept lies for the overlap memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from resect_server.debias.confound import Confound, class_confounds, telling
from resect_server.debias.examples import Concept, Examples, rows_by
from resect_server.debias.images import ImageLearner
from resect_server.debias.learner import Learner, pooled
from resect_server.debias.vectors import ConceptVector, accuracies, span, tcav, vectors_of
from resect_server.elicit.interpretation import Interpretation
from resect_server.engine.requests import LocateRequest
from resect_server.engine.resident import Resident
from resect_server.engine.study import Study
from resect_server.engine.worker import Job
from resect_server.ledger.records import Overlap

CAV_OVERLAP = 0.7
CLASS_EXAMPLES, ALL_EXAMPLES = 32, 1024
NAMED = 5


@dataclass(frozen=True)
class BiasLocation:
    revision: int
    kind: str
    overlaps: tuple[Overlap, ...]
    layer: str
    auto_method: str
    vectors: tuple[ConceptVector, ...]
    confounds: tuple[Confound, ...]
    warning: str
    interpretation: Interpretation | None = None


def locate_bias(resident: Resident, request: LocateRequest, overlaps: tuple[Overlap, ...], job: Job) -> BiasLocation:
    assert request.concept
    study = Study.of(resident, request)
    learner, concept, held = study.learner(resident.any_view(resident.current, job)), study.concept, study.held_concept
    job.report("fitting concept vectors", 0.0)
    states = pooled(learner, concept.examples.inputs)[0]
    held_states = pooled(learner, held.examples.inputs)[0] if len(held.examples) else states[:0]
    vectors = vectors_of(concept, states, request.concept.vector or "cav")
    job.report("checking for confounds", 0.0)
    classes = _by_class(
        learner, study.training or (study.held_out.validation if study.held_out else None), request.seed
    )
    units = normalize(vectors, dim=1).tolist()
    scores = accuracies(vectors, (concept, states), (held, held_states)), tcav(learner, vectors, classes)
    confounds = []
    if len(classes) > 1:
        pure = vectors_of(*((held, held_states) if _is_whole(held, concept) else (concept, states)), "mean")
        checked = (
            class_confounds(learner, dict(zip(concept.values, some, strict=True)), pure, classes)
            for some in (vectors, vectors_of(concept, states, "mean"))
        )
        confounds = list(map(telling, *checked, strict=True))
    found = tuple(map(ConceptVector, concept.values, map(tuple, units), *scores, strict=True))
    warning, revision = _class_warning(confounds, bool(resident.settings.teacher)), resident.revision.number
    return BiasLocation(revision, "bias", overlaps, study.layer, study.auto_method, found, tuple(confounds), warning)


def _class_warning(confounds: Sequence[Confound], has_teacher: bool) -> str:
    if not (mixed := [f"{one.value} with {one.mixed_with}" for one in confounds if one.confounded]):
        return ""
    return (
        f"The model mixes {_listed(mixed)}. Steering along such a vector, or projecting it out, will do little. "
        f"Use the method distill with a teacher{'' if has_teacher else ' (resectd --teacher)'}, or bring pairs."
    )


def name_warning(confounds: Sequence[Confound]) -> str:
    if not confounds:
        return ""
    return (
        f"The forget vector is entangled with {_listed([one.mixed_with for one in confounds])}. "
        "Projecting it out would harm them too. Use the method auto, with retain_examples on those that must stay."
    )


def overlap_vectors(resident: Resident, request: LocateRequest, job: Job) -> Tensor:
    """[n, channels] CAVs of the base classifier, at its default bottleneck so that all edits share one space.

    The first, which is the one stored, is their main direction. A direction has no sign, so each comes with both.
    """
    view, concept = resident.classifier_view(resident.draft(()), job), Study.of(resident, request).concept
    states = pooled(ImageLearner(view, view.classifier.bottleneck), concept.examples.inputs)[0]
    cavs = normalize(vectors_of(concept, states, "cav"), dim=1)
    directions = torch.cat([span(cavs)[:1], cavs])
    return torch.cat([directions, -directions])


def _by_class(learner: Learner, examples: Examples | None, seed: int) -> dict[int, Examples]:
    """A few of each class. A prompt's class is the answer that it favours more than the other prompts do."""
    if not examples or len(learner.classes) < 2:
        return {}
    examples = examples.sample(ALL_EXAMPLES, seed)
    labels: Sequence[str] = examples.labels
    if not isinstance(learner, ImageLearner):
        scores = pooled(learner, examples.inputs)[1]
        labels = [learner.classes[index] for index in (scores - scores.mean(0)).argmax(1).tolist()]
    return {learner.classes.index(c): examples.take(rows[:CLASS_EXAMPLES]) for c, rows in rows_by(labels).items()}


def _is_whole(held: Concept, concept: Concept) -> bool:
    return set(held.examples.labels) == set(concept.examples.labels)


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:NAMED]) + (f" and {len(items) - NAMED} more" if len(items) > NAMED else "")
