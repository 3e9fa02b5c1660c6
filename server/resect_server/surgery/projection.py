"""`projection`: the classic orthogonal projection of the target's direction out of attention's Q, K and V."""

from collections.abc import Sequence
from typing import ClassVar

import torch

from resect_server.model.delta import Delta, LowRank
from resect_server.model.reading import activations
from resect_server.progress import Report
from resect_server.surgery.locate import top_layers
from resect_server.surgery.method import Case, Plan, Setback

CASCADE = ((0, 1.0), (-2, 1.0), (2, 1.0), (0, 0.5), (0, 0.25))
"""The shift of the layers and the factor on the strength, attempt by attempt."""

# Puts something else at position 0, the attention sink, whose norm would make up nearly all of the mean.
CARRIER = "About"


class Projection:
    """Each matrix W becomes `W - strength * (W v) v^T / (v^T v)`, where v is the mean of its inputs on the target."""

    max_strength: ClassVar[float] = 1.0

    def __init__(self, case: Case) -> None:
        self._case = case

    def plan(self, setbacks: Sequence[Setback]) -> Plan | None:
        case = self._case
        located = top_layers(case.scores(), case.top_k_layers)
        tried = [setback.plan for setback in setbacks]
        unshifted = [setback for setback in setbacks if setback.plan.shift == 0]
        for shift, factor in CASCADE:
            layers = tuple(layer + shift for layer in located if 0 <= layer + shift < len(case.scores()))
            plan = Plan(layers, factor * case.strength, shift)
            # Going gentler cures damage, and nothing else.
            if layers and plan not in tried and (factor == 1 or unshifted[-1].damaged):
                return plan
        return None

    def fit(self, plan: Plan, report: Report) -> Delta:
        view, network = self._case.view, self._case.view.network
        start = len(network.vocabulary.encode(CARRIER))
        texts = [network.vocabulary.encode(f"{CARRIER} {name}") for name in self._case.knowledge.names]
        layers = [network.layers[index] for index in plan.layers]
        delta = {}
        inputs = activations(view, texts, [layer.attention_inputs[0].module for layer in layers])
        for layer, states in zip(layers, inputs, strict=True):
            direction = torch.nn.functional.normalize(torch.cat([s[start:] for s in states]).float().mean(0), dim=0)
            for matrix in layer.attention_inputs:
                image = view.oriented(matrix).float() @ direction
                delta[matrix.key] = LowRank.of(matrix, -plan.strength * image[:, None], direction[None])
        report("fitting", 1.0)
        return delta
