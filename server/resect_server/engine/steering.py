"""Probes beyond plain text: a classifier's, and those steered by a concept's vector (ActAdd). No weight changes."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from resect_server.debias.examples import Concept, Examples
from resect_server.debias.figures import BiasFigures
from resect_server.debias.guard import accuracy_of, shown
from resect_server.debias.images import ImageLearner
from resect_server.debias.learner import READ_ROWS, Learner, pooled
from resect_server.debias.texts import TextLearner
from resect_server.debias.vectors import VECTORS, ClassScore, random_like
from resect_server.engine.examples import pixels_of, stored, tokens_of
from resect_server.engine.probe import Ask, Probed, answers, probed_weights
from resect_server.engine.requests import ProbeRequest
from resect_server.engine.resident import Resident
from resect_server.engine.study import classed, concept_of, layer_of
from resect_server.engine.worker import Job
from resect_server.errors import InvalidRequest, Purged
from resect_server.model.images import check_image
from resect_server.model.network import Network

MAX_SCORES = 200_000


@dataclass(frozen=True)
class Steered(Probed):
    steering_norm: float


@dataclass(frozen=True)
class Classification:
    name: str
    classes: tuple[ClassScore, ...]


@dataclass(frozen=True)
class Classified:
    revision: int
    classifications: tuple[Classification, ...]
    figures: BiasFigures | None
    steering_norm: float | None


@dataclass(frozen=True)
class Steer:
    """A request's steering, checked."""

    layer: str
    positive: Tensor
    negative: Tensor
    request: ProbeRequest

    @classmethod
    def of(cls, resident: Resident, request: ProbeRequest) -> Steer | None:
        if not (given := request.steering):
            return None
        if given.positive:
            concept = concept_of(resident, given.value or "positive", given.positive, given.negative, "steering")
        else:
            sides = (("positive_texts", given.positive_texts), ("negative_texts", given.negative_texts))
            texts = ([tokens_of(resident.network, text, f"steering.{field}") for text in side] for field, side in sides)
            concept = Concept.of(given.value or "positive", *map(Examples.of_texts, texts))
        value = given.value or next(iter(concept.values))
        if value not in concept.values or (not given.value and len(concept.values) > 1):
            raise InvalidRequest(f"steering.value: name one of the labels {', '.join(concept.values)}")
        most, inputs = 1 if given.vector == "pair" else None, concept.examples.inputs
        positive, negative = inputs[concept.values[value][:most]], inputs[concept.against(value)[:most]]
        # At a language model's last layer, a vector could only favour some next tokens.
        middle = str(len(resident.model.layers) // 2) if isinstance(resident.model, Network) else ""
        return cls(layer_of(resident.model, given.layer or middle, "steering.layer"), positive, negative, request)

    def vector(self, learner: Learner) -> Tensor:
        """[channels], what is added."""
        given = self.request.steering
        assert given
        found = VECTORS[given.vector](pooled(learner, self.positive)[0], pooled(learner, self.negative)[0])
        if given.random:
            found = random_like(found, torch.Generator().manual_seed(self.request.seed))
        return given.strength * found


def steered(resident: Resident, ask: Ask, steer: Steer, job: Job) -> Steered:
    view, revision = probed_weights(resident, ask.request, job)
    vector, layer = steer.vector(TextLearner(view, int(steer.layer))), view.network.layers[int(steer.layer)]
    [answer] = answers(replace(view, taps=[(layer.module, partial(_add, vector))]), revision, [ask])
    return Steered(**vars(answer), steering_norm=float(vector.norm()))


def _add(vector: Tensor, given: Tensor, output: Tensor) -> Tensor:
    return output + vector.to(output.device, output.dtype)


def images_of(resident: Resident, request: ProbeRequest) -> Examples:
    classifier = resident.classifier
    if request.examples:
        examples = stored(resident, request.examples, "examples")
    else:
        names = [image.name or f"images.{index}" for index, image in enumerate(request.images)]
        for name, image in zip(names, request.images, strict=True):
            check_image(name, image.data)
        pixels = [pixels_of(classifier, name, image.data) for name, image in zip(names, request.images, strict=True)]
        examples = Examples(torch.stack(pixels), *[("",) * len(pixels)] * 3)
    if len(examples) * min(request.top_tokens, len(classifier.classes)) > MAX_SCORES:
        raise InvalidRequest(f"top_tokens: an answer may list {MAX_SCORES:,} classes in all")
    return examples


@torch.no_grad()
def classify(resident: Resident, request: ProbeRequest, images: Examples, steer: Steer | None, job: Job) -> Classified:
    if request.base and not resident.purged.isdisjoint(resident.revision.active):
        raise Purged("base: an edit has been purged, so the weights behind it can no longer be probed")
    view = resident.classifier_view(resident.draft(()) if request.base else resident.current, job)
    learner = ImageLearner(view, steer.layer if steer else view.classifier.bottleneck)
    vector = steer.vector(learner) if steer else None
    shift = None if vector is None else vector[None, None]
    scores = torch.cat([learner.read(some, shift).scores.cpu() for some in images.inputs.split(READ_ROWS)])
    top = scores.softmax(1).topk(min(request.top_tokens, scores.shape[1]))
    names = [image.name for image in request.images] or [""] * len(images)
    found = tuple(
        Classification(
            name, tuple(map(ClassScore, (learner.classes[index] for index in indices), chances, strict=True))
        )
        for name, indices, chances in zip(names, top.indices.tolist(), top.values.tolist(), strict=True)
    )
    try:
        figures = shown(accuracy_of(scores, classed(view.classifier, images, "examples"), learner.classes))
    except InvalidRequest:
        figures = None
    norm = None if vector is None else float(vector.norm())
    return Classified(0 if request.base else resident.revision.number, found, figures, norm)
