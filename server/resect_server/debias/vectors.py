"""Concept vectors: a contrast pair (Turner et al., 2023), the mean difference, and the CAV (Kim et al., 2018).

All lie in the bottleneck's channels, so one vector means the same at every position.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from resect_server.debias.examples import Concept, Examples
from resect_server.debias.learner import READ_ROWS, Learner

RIDGE = 0.1
TCAV_CLASSES = 10


@dataclass(frozen=True)
class ClassScore:
    label: str
    score: float


@dataclass(frozen=True)
class ConceptVector:
    value: str
    direction: tuple[float, ...]
    accuracy: float | None
    tcav: tuple[ClassScore, ...]


class Directions:
    """The overlap memory's space for CAVs, which need no whitening."""

    def unit(self, raw: Tensor) -> Tensor:
        return normalize(raw, dim=-1)


def contrast_pair(positive: Tensor, negative: Tensor) -> Tensor:
    return positive[0] - negative[0]


def mean_difference(positive: Tensor, negative: Tensor) -> Tensor:
    return positive.mean(0) - negative.mean(0)


def cav(positive: Tensor, negative: Tensor) -> Tensor:
    """The normal of a ridge classifier that weighs both sides alike. Its length is the mean difference along it."""
    sides = [side.double() for side in (positive, negative)]
    middle, gap = (sides[0].mean(0) + sides[1].mean(0)) / 2, mean_difference(*sides)
    rows = torch.cat([(side - middle) / (2 * len(side)) ** 0.5 for side in sides])
    moment = rows.T @ rows
    moment.diagonal().add_(RIDGE * moment.diagonal().mean() + 1e-30)
    normal = normalize(torch.linalg.solve(moment, gap), dim=0)
    return (normal * (normal @ gap)).float()


VECTORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"cav": cav, "mean": mean_difference, "pair": contrast_pair}
"""Each takes the [n, channels] states of both sides, and gives [channels]."""


def vectors_of(concept: Concept, states: Tensor, kind: str) -> Tensor:
    """[values, channels], from the [examples, channels] states of the concept's examples."""
    return torch.stack([VECTORS[kind](states[rows], states[concept.against(v)]) for v, rows in concept.values.items()])


def random_like(vectors: Tensor, generator: torch.Generator) -> Tensor:
    """The control: random directions with the same norms."""
    norms: Tensor = vectors.norm(dim=-1, keepdim=True)
    return normalize(torch.randn(vectors.shape, generator=generator), dim=-1) * norms


def span(vectors: Tensor) -> Tensor:
    """[rank, channels], orthonormal, the main direction first."""
    _, sizes, axes = torch.linalg.svd(vectors, full_matrices=False)
    basis: Tensor = axes[sizes > 1e-4 * sizes[0]]
    return basis


def accuracies(vectors: Tensor, fitted: tuple[Concept, Tensor], held: tuple[Concept, Tensor]) -> list[float | None]:
    """Each vector's balanced accuracy on held-out states, with the boundary midway between the fitted means."""
    (concept, states), (others, other_states) = fitted, held
    found: list[float | None] = []
    for vector, (value, rows) in zip(vectors, concept.values.items(), strict=True):
        boundary = (states[rows].mean(0) + states[concept.against(value)].mean(0)) @ vector / 2
        positive, negative = others.values.get(value, []), others.against(value)
        above = (other_states @ vector > boundary).float()
        found.append(float(above[positive].mean() + 1 - above[negative].mean()) / 2 if positive and negative else None)
    return found


def tcav(learner: Learner, vectors: Tensor, classes: Mapping[int, Examples]) -> list[tuple[ClassScore, ...]]:
    """For each vector and class: the share of the class's examples whose score for it rises along the vector."""
    shares = {}
    for index, examples in classes.items():
        slopes: list[Tensor] = []
        for inputs in examples.inputs.split(READ_ROWS):
            shift = torch.zeros(len(inputs), 1, vectors.shape[1], requires_grad=True)
            slopes += torch.autograd.grad(learner.read(inputs, shift).scores[:, index].sum(), shift)
        shares[learner.classes[index]] = (torch.cat(slopes)[:, 0] @ vectors.T > 0).float().mean(0).tolist()
    return [best({label: row[index] for label, row in shares.items()}, TCAV_CLASSES) for index in range(len(vectors))]


def best(scores: Mapping[str, float], count: int) -> tuple[ClassScore, ...]:
    return tuple(ClassScore(*item) for item in sorted(scores.items(), key=lambda item: -item[1])[:count])
