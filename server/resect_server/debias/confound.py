"""The confound check: is a concept's vector the concept, or the concept mixed with something else?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from resect_server.debias.examples import Examples
from resect_server.debias.learner import Learner
from resect_server.elicit.knowledge import Term

NEARLY = 0.75
"""A mix counts as close when its cosine is this share of the pure concept's."""

# On Colored-MNIST a biased model gave over 0.6. A sound one gave under 0.1 for CAVs, and under 0.25 for the means.
RELIED_ON, MOSTLY = 0.3, 0.5


@dataclass(frozen=True)
class Confound:
    value: str
    mixed_with: str
    pure: float
    mixed: float
    confounded: bool
    reliance: float | None = None


@torch.no_grad()
def class_confounds(
    learner: Learner, vectors: Mapping[str, Tensor], pure: Tensor, classes: Mapping[int, Examples]
) -> list[Confound]:
    """Each vector against its [values, channels] pure direction, and against the class whose mean is closest.

    A class may lie along the vector only because its examples show the concept, so the model is asked too: the
    class's examples are moved along the vector to the middle of all classes, and must lose a part of their lead.
    """
    indices = list(classes)
    means = [(one.states.mean(0), one.scores.mean(0)) for one in (learner.read(e.inputs) for e in classes.values())]
    states, scores = (torch.stack(side).cpu() for side in zip(*means, strict=True))
    offsets, leads, found = states - states.mean(0), scores - scores.mean(0), []
    for (value, vector), own in zip(vectors.items(), pure, strict=True):
        unit, cosines = normalize(vector, dim=0), cosine_similarity(offsets.mean(1), vector[None])
        row = int(cosines.argmax())
        index, inputs = indices[row], classes[indices[row]].inputs
        moved = learner.read(inputs, -torch.outer(offsets[row] @ unit, unit).expand(len(inputs), -1, -1)).scores.cpu()
        lost, lead = float(scores[row, index] - moved[:, index].mean()), float(leads[row, index])
        reliance = min(1.0, max(0.0, lost / lead)) if lead > 0 else 0.0
        alone, mixed = float(cosine_similarity(own, vector, dim=0)), float(cosines[row])
        confounded = mixed >= NEARLY * alone and reliance >= RELIED_ON
        found.append(Confound(value, learner.classes[index], alone, mixed, confounded, reliance))
    return found


def telling(asked: Confound, mean: Confound) -> Confound:
    """In a wide layer a CAV can rest on channels that the model does not use, and so miss what the mean shows."""
    return mean if mean.confounded and not asked.confounded and (mean.reliance or 0) >= MOSTLY else asked


def name_confounds(name: str, neighbours: Sequence[Term]) -> tuple[Confound, ...]:
    """The neighbours that a forget vector is entangled with, the closest first.

    Its pure part is what is left once the neighbour's direction is taken out, and the mix has as much of each.
    """
    found = []
    for neighbour in sorted(neighbours, key=lambda term: -term.similarity):
        pure = math.sqrt(max(0.0, 1 - neighbour.similarity**2))
        if (mixed := (pure + neighbour.similarity) / math.sqrt(2)) > pure:
            found.append(Confound(name, neighbour.text, pure, mixed, True))
    return tuple(found)
