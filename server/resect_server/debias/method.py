"""The shape that every method against a bias has, and the training loop that two of them share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from resect_server.debias.examples import Concept, Examples
from resect_server.debias.learner import Learner, Reading, Trainee
from resect_server.debias.teacher import Teacher
from resect_server.model.delta import Delta
from resect_server.progress import Report

WARM_UP = 0.1
REPORTS = 100


@dataclass(frozen=True)
class Case:
    """What a method has to work with. `learner` is the revision before this edit. `teacher` loads one."""

    learner: Learner
    concept: Concept
    training: Examples | None
    teacher: Callable[[], Teacher] | None
    vector: str
    stencils: bool
    steps: int | None
    seed: int

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)


class Method(Protocol):
    max_strength: ClassVar[float]

    def __init__(self, case: Case) -> None: ...

    def fit(self, strength: float, report: Report) -> Delta:
        """It applies nothing."""


type Penalty = Callable[[Trainee, Examples, Reading], Tensor]
"""A step's loss besides the task's, given the step's training examples and their reading."""


def train(case: Case, penalty: Penalty, steps: int, generator: torch.Generator, report: Report) -> Delta:
    """Adam, at a rate that rises and then falls to nothing. The last step's weights are the result: none is picked."""
    assert case.training
    trainee, size = case.learner.trainee(generator), min(case.learner.schedule.batch, len(case.training))
    parameters = [tensor for group in trainee.parameter_groups for tensor in group["params"]]
    optimiser = torch.optim.Adam(trainee.parameter_groups, fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(1.0, (step + 1) / (WARM_UP * steps), (steps - step) / ((1 - WARM_UP) * steps))
    )
    order: list[int] = []
    for step in range(steps):
        if step % max(1, steps // REPORTS) == 0:
            report("training", step / steps)
        if len(order) < size:
            order = torch.randperm(len(case.training), generator=generator).tolist()
        examples, order = case.training.take(order[:size]), order[size:]
        loss, reading = trainee.practise(examples)
        optimiser.zero_grad()
        (loss + penalty(trainee, examples, reading)).backward()
        if torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
            optimiser.step()
        rates.step()
    return trainee.delta()
