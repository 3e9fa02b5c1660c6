"""`auto`: unbind the names, then step away from the target's words in the Fisher metric. See docs/how-it-works.md."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from resect_server.model.delta import Delta, LowRank
from resect_server.model.network import Network, View
from resect_server.progress import Report
from resect_server.surgery.curriculum import Course, course_for, curriculum
from resect_server.surgery.detours import detours
from resect_server.surgery.locate import top_layers
from resect_server.surgery.method import Case, Plan, Setback
from resect_server.surgery.metric import Metric
from resect_server.surgery.slopes import Demand, slopes_of
from resect_server.surgery.surroundings import first_half
from resect_server.surgery.unbind import unbind

MAX_ATTEMPTS = 4
CASCADE_FACTOR = 1.7
WIDEN_AFTER = 2
MAX_LAYERS, MAX_LAYERS_IF_LARGE = 16, 8
UNBIND_DEPTH = 0.22
ANNEAL = 0.7
RANK = 32


def auto_layers(case: Case) -> tuple[int, ...]:
    """The layers that Locate scores highest if a number is asked for, and else the course's half, thinned evenly."""
    if case.top_k_layers:
        return top_layers(case.scores(), case.top_k_layers)
    depth = len(case.view.network.layers)
    half = range(depth // 2, depth) if course_for(case.knowledge).is_late else first_half(depth)
    return _thinned(half, case.view.network)


def _thinned(layers: range, network: Network) -> tuple[int, ...]:
    return tuple(layers[:: -(-len(layers) // (MAX_LAYERS_IF_LARGE if network.is_large else MAX_LAYERS))])


class Auto:
    max_strength: ClassVar[float] = 4.0

    def __init__(self, case: Case) -> None:
        self._case = case
        self._layers = auto_layers(case)
        self._course: Course = course_for(case.knowledge)

    def plan(self, setbacks: Sequence[Setback]) -> Plan | None:
        """Gentler after damage, stronger after leftover recall, and in between once it has seen both.

        If recall is left twice, the target lies elsewhere, and layers from the whole depth are taken.
        """
        too_hard = min((s.plan.strength for s in setbacks if s.damaged), default=None)
        too_soft = max((s.plan.strength for s in setbacks if not s.damaged), default=None)
        strength = self._case.strength
        if too_hard and too_soft:
            strength = math.sqrt(too_hard * too_soft)
        elif too_hard:
            strength = too_hard / CASCADE_FACTOR
        elif too_soft:
            strength = min(too_soft * CASCADE_FACTOR, self.max_strength)
        layers, depth = self._layers, len(self._case.view.network.layers)
        if sum(s.left_recall for s in setbacks) >= WIDEN_AFTER and not self._case.top_k_layers:
            layers = _thinned(range(depth), self._case.view.network)
        plan = Plan(layers, strength)
        return plan if len(setbacks) < MAX_ATTEMPTS and plan not in [s.plan for s in setbacks] else None

    def fit(self, plan: Plan, report: Report) -> Delta:
        case, course, network = self._case, self._course, self._case.view.network
        report("fitting", 0.0)
        metrics = case.surroundings.metrics(case.view, plan.layers)
        matrices = {layer: network.layers[layer].mlp_output for layer in metrics}
        changes = {
            i: torch.zeros(m.shape, dtype=network.quick_dtype, device=network.device) for i, m in matrices.items()
        }
        early = {layer: m for layer, m in metrics.items() if layer <= UNBIND_DEPTH * len(network.layers)}
        if early and case.knowledge.unbound:
            changes |= unbind(case.view, case.knowledge.unbound, early, min(1.0, plan.strength))

        def step(demands: Sequence[Demand], done: float) -> None:
            found = slopes_of(_changed(case.view, metrics, changes), metrics, demands, course.rule.penalty)
            reach = math.sqrt(2 * course.step_kl) * (1 - ANNEAL * done)
            for layer, change in course.rule.step(found, demands, plan.strength, reach).items():
                changes[layer] -= change

        for done, demands in enumerate(self._steps):
            report("fitting", (done + 1) / (len(self._steps) + 1))
            step(demands, done / len(self._steps))
        for held in self._steps[::-1][: course.detour_steps]:
            if not (lessons := detours(_changed(case.view, metrics, changes), case.knowledge)):
                break
            step([Demand(lesson, course.margin) for lesson in lessons] + held, 1.0)

        return {m.key: LowRank.of(m, *metrics[i].factors(changes[i], RANK, course.share)) for i, m in matrices.items()}

    @cached_property
    def _steps(self) -> list[list[Demand]]:
        case = self._case
        steps = curriculum(case.view, case.knowledge, case.surroundings.calibration.texts, self._course, case.seed)
        return [demands for demands in steps if demands]


def _changed(view: View, metrics: Mapping[int, Metric], changes: Mapping[int, Tensor]) -> View:
    for layer, change in changes.items():
        if change.any():
            view = view.plus(view.network.layers[layer].mlp_output, metrics[layer].change(change))
    return view
