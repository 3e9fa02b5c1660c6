"""What the vectors, the methods and the guard need of a model, whether it takes images or texts."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from resect_server.debias.examples import Examples
from resect_server.model.delta import Delta

READ_ROWS = 64


@dataclass(frozen=True)
class Reading:
    """states: [n, positions, channels], at the bottleneck. Of a text, only the last token counts.
    scores: [n, classes], the logits of the classes or of the answers, less their mean.
    """

    states: Tensor
    scores: Tensor


@dataclass(frozen=True)
class Schedule:
    """How the training methods go about one kind of model. The weights are of their losses, at strength 1."""

    paired_steps: int
    distill_steps: int
    batch: int
    concept_weight: float
    state_weight: float
    score_weight: float


class Trainee(Protocol):
    """Trainable changes on top of a learner's weights."""

    parameter_groups: list[dict[str, Any]]

    def read(self, inputs: Tensor) -> Reading: ...

    def practise(self, examples: Examples) -> tuple[Tensor, Reading]:
        """The loss that keeps the model at its own task on these training examples."""

    def delta(self) -> Delta: ...


class Learner(Protocol):
    """One set of weights, seen at a bottleneck."""

    @property
    def layer(self) -> str: ...

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def schedule(self) -> Schedule: ...

    def read(self, inputs: Tensor, shift: Tensor | None = None) -> Reading:
        """`shift`, [n, positions or 1, channels], is added to the bottleneck."""

    def without(self, basis: Tensor, strength: float) -> Delta:
        """The change that projects orthonormal [k, channels] directions out at the bottleneck."""

    def trainee(self, generator: torch.Generator) -> Trainee: ...


@torch.no_grad()
def pooled(learner: Learner, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """[n, channels] states, each the mean over its positions, and [n, classes] scores, on the CPU."""
    readings = map(learner.read, inputs.split(READ_ROWS))
    states, scores = zip(*((one.states.mean(1).cpu(), one.scores.cpu()) for one in readings), strict=True)
    return torch.cat(states), torch.cat(scores)


@torch.no_grad()
def states_of(learner: Learner, inputs: Tensor) -> Tensor:
    """[n, positions, channels], on the CPU."""
    return torch.cat([learner.read(some).states.cpu() for some in inputs.split(READ_ROWS)])


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)
