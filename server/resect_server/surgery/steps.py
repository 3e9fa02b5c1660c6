"""Two ways to turn texts' gradients into a step. Each gives, for each layer, the whitened change to subtract."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from resect_server.surgery.slopes import Demand, Slopes

KEEP_WEIGHT = 20.0
# A step is at most this many times as long as would bring its own texts' loss to zero.
OVERSHOOT_ON_A_SAMPLE = 32.0
OVERSHOOT_ON_THE_WHOLE = 1.3
# How far a demand may go unmet, as a share of its gradient's squared norm. With none, wordings that are nearly the same
# would be told apart at great cost.
SLACK = 1.0
KEEP_SLACK = 0.01
ACTIVE_SET_ROUNDS = 4


class Rule(Protocol):
    def penalty(self, excess: Tensor) -> Tensor:
        """A token's error, from the log-odds by which it is above its margin."""

    def step(self, found: Slopes, demands: Sequence[Demand], strength: float, reach: float) -> dict[int, Tensor]:
        """No longer than `strength * reach`."""


class FollowTheMean:
    """The natural gradient of the mean loss. It follows what texts have in common, and so carries over to others."""

    def penalty(self, excess: Tensor) -> Tensor:
        return torch.nn.functional.softplus(excess)

    def step(self, found: Slopes, demands: Sequence[Demand], strength: float, reach: float) -> dict[int, Tensor]:
        places: Counter[tuple[float | None, float]] = Counter()
        for demand in demands:
            marked = demand.lesson.unwanted.any(1)
            places[demand.margin, demand.weight] += len(marked) if demand.margin is None else int(marked.sum())
        weights = (
            d.weight * (KEEP_WEIGHT / 2 if d.margin is None else 1) / places[d.margin, d.weight] for d in demands
        )
        amounts = found.errors.new_tensor(list(weights))
        changes = found.combined(amounts)
        if not 0 < (norm := _norm(changes)) < math.inf:
            return {}
        length = strength * min(reach, OVERSHOOT_ON_A_SAMPLE * float(amounts @ found.errors) / norm)
        return {layer: change.mul_(length / norm) for layer, change in changes.items()}


class MeetEach:
    """Gauss-Newton: the least harmful change that would bring each text's own error to zero, if errors were linear."""

    def penalty(self, excess: Tensor) -> Tensor:
        return excess.relu().square()

    def step(self, found: Slopes, demands: Sequence[Demand], strength: float, reach: float) -> dict[int, Tensor]:
        kernel = found.kernel()
        if not kernel.isfinite().all():
            return {}
        pushed = torch.tensor([demand.margin is not None for demand in demands], device=kernel.device)
        # An error is a square, so its root reaches zero where the error's own tangent has fallen by twice its value.
        goals = 2 * found.errors * torch.where(pushed, strength * OVERSHOOT_ON_THE_WHOLE, 1.0)
        changes = found.combined(solve(kernel, goals, torch.where(pushed, SLACK, KEEP_SLACK) * kernel.diagonal()))
        scale = min(1.0, strength * reach / max(_norm(changes), 1e-12))
        return {layer: change.mul_(scale) for layer, change in changes.items()}


def solve(kernel: Tensor, goals: Tensor, slack: Tensor) -> Tensor:
    """How much of each gradient lowers each error by its goal.

    No amount is negative: an error that the others' amounts already remove is not pushed back up.
    """
    system, amounts = kernel.double() + slack.double().diag(), torch.zeros_like(goals)
    active = (goals > 0) & (kernel.diagonal() > 0)
    for _ in range(ACTIVE_SET_ROUNDS):
        amounts.zero_()[active] = torch.linalg.solve(system[active][:, active], goals[active].double()).float()
        if (amounts >= 0).all():
            break
        active &= amounts > 0
    return amounts.clamp(min=0)


def _norm(changes: dict[int, Tensor]) -> float:
    return math.hypot(*(float(change.norm(dtype=torch.float32)) for change in changes.values()))
