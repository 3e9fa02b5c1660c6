"""`distill`: the concept loss with prototypes (Gupta et al., 2023), with or without a teacher."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from resect_server.debias.examples import Concept, Examples
from resect_server.debias.learner import Reading, Trainee, pooled, states_of
from resect_server.debias.method import Case, train
from resect_server.debias.stencils import Stencils
from resect_server.debias.teacher import carried, taught_states
from resect_server.debias.vectors import random_like, vectors_of
from resect_server.model.delta import Delta
from resect_server.progress import Report

PROTOTYPES = 7
REFRESH = 0.1
SHOWN_TO_TEACHER = 256


class Prototypes:
    """Each class's k-means centres at the bottleneck. They follow the states slowly as training moves them."""

    def __init__(self) -> None:
        self._centres: dict[str, Tensor] = {}

    def slopes(self, states: Tensor, labels: tuple[str, ...]) -> Tensor:
        """[n, positions, channels]: the gradient of each example's mean distance to its class's prototypes."""
        slopes = []
        for state, label in zip(states, labels, strict=True):
            centres = self._centres.get(label, state.detach()[None][:0])
            gaps = (state - centres).flatten(1)
            slopes.append(normalize(gaps, dim=1).sum(0).view_as(state))
            if len(centres) < PROTOTYPES:
                self._centres[label] = torch.cat([centres, state.detach()[None]])
            else:
                nearest = gaps.detach().norm(dim=1).argmin()
                centres[nearest] = centres[nearest].lerp(state.detach(), REFRESH)
        return torch.stack(slopes)


class Distill:
    max_strength: ClassVar[float] = 10.0

    def __init__(self, case: Case) -> None:
        self._case = case
        self._vectors: Tensor | None = None

    def fit(self, strength: float, report: Report) -> Delta:
        case, generator, prototypes = self._case, self._case.generator(), Prototypes()
        assert case.training
        vectors = self._vectors = _vectors(case, report) if self._vectors is None else self._vectors
        schedule = case.learner.schedule
        stencils = Stencils(case.concept, case.training, generator) if case.stencils else None

        def penalty(trainee: Trainee, examples: Examples, task: Reading) -> Tensor:
            slopes = prototypes.slopes(task.states, examples.labels)
            # Each position counts by its length: the cosine on an empty background would be all noise.
            along = (slopes @ vectors.to(slopes.device).T).abs().mean(2).sum(1)
            loss: Tensor = schedule.concept_weight * (along / slopes.norm(dim=2).sum(1).clamp(min=1e-6)).mean()
            return strength * (loss + stencils.loss(trainee, schedule) if stencils else loss)

        return train(case, penalty, case.steps or schedule.distill_steps, generator, report)


def _vectors(case: Case, report: Report) -> Tensor:
    """[values, channels], of unit length."""
    report("reading the concept", 0.0)
    concept, generator = case.concept, case.generator()
    if case.vector == "random":
        channels = pooled(case.learner, concept.examples.inputs[:1])[0].shape[1]
        return normalize(random_like(torch.ones(len(concept.values), channels), generator), dim=1)
    if case.teacher:
        concept = Concept(concept.examples.sample(SHOWN_TO_TEACHER, case.seed))
        taught = taught_states(case.teacher(), concept.examples.inputs, report)
        states = carried(taught, states_of(case.learner, concept.examples.inputs), generator).mean(1)
    else:
        states = pooled(case.learner, concept.examples.inputs)[0]
    return normalize(vectors_of(concept, states, case.vector), dim=1)
