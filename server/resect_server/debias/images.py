"""A classifier as a learner."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from resect_server.debias.examples import Examples
from resect_server.debias.learner import Reading, Schedule, centred
from resect_server.errors import InvalidRequest
from resect_server.model.classifier import ClassifierView
from resect_server.model.delta import Delta, Dense

# Adam moves every weight by about its rate, and a layer's output by that times the root of its fan-in. A network's
# reach is the sum of those roots. The best rates of a LeNet and a ResNet-18 fell with about its square.
TOTAL_RATE, MAX_RATE = 50.0, 0.01
SMOOTHING = 0.1
SHIFT = 1 / 14
"""Training images are moved by up to this share of their side."""


@dataclass(frozen=True)
class ImageLearner:
    view: ClassifierView
    layer: str
    schedule: ClassVar[Schedule] = Schedule(2000, 1500, batch=32, concept_weight=2, state_weight=50, score_weight=10)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.view.classifier.classes

    def read(self, inputs: Tensor, shift: Tensor | None = None) -> Reading:
        seen = []

        def tap(states: Tensor) -> Tensor:
            seen.append(states)
            return states if shift is None else states + shift.to(states.device)

        logits = self.view.run(inputs, self.layer, tap)
        return Reading(seen[0], centred(logits))

    def without(self, basis: Tensor, strength: float) -> Delta:
        """From the layer's own weights if it is one linear map, and else from those of the maps that read it."""
        model, basis = self.view.classifier, basis.to(self.view.classifier.device)
        keys, removal = {name: key for key, name in model.parameters.items()}, -strength * basis.T @ basis
        names = list(model.layers)
        if _is_linear(model.module.get_submodule(self.layer)):
            own = (keys[name] for name in (f"{self.layer}.weight", f"{self.layer}.bias") if name in keys)
            return {key: Dense.of(torch.tensordot(removal, self.view.weight(key), 1)) for key in own}
        later = (name for name in names[names.index(self.layer) + 1 :] if _is_linear(model.module.get_submodule(name)))
        weights = {key: self.view.weight(key) for name in later if (key := keys.get(f"{name}.weight"))}
        readers = {key: weight for key, weight in weights.items() if weight.shape[1] == len(removal)}
        if not readers:
            raise InvalidRequest(f"concept.layer: no linear map reads the channels of {self.layer}: name one that is")
        return {key: Dense.of((weight.movedim(1, -1) @ removal).movedim(-1, 1)) for key, weight in readers.items()}

    def trainee(self, generator: torch.Generator) -> ImageTrainee:
        return ImageTrainee(self, generator)


class ImageTrainee:
    """Trains every parameter. BatchNorm keeps its statistics, which a concept's examples would only spoil."""

    def __init__(self, learner: ImageLearner, generator: torch.Generator) -> None:
        view, self._generator = learner.view, generator
        self._start = {key: view.weight(key).detach() for key in view.classifier.parameters}
        self._tensors = {key: tensor.clone().requires_grad_() for key, tensor in self._start.items()}
        self._learner = replace(learner, view=view.substitute(self._tensors))
        self._indices = {label: index for index, label in enumerate(learner.classes)}
        reach = sum(math.sqrt(tensor[0].numel()) for tensor in self._start.values() if tensor.ndim > 1)
        rate = min(MAX_RATE, TOTAL_RATE / reach**2)
        self.parameter_groups: list[dict[str, Any]] = [{"params": [*self._tensors.values()], "lr": rate}]

    def read(self, inputs: Tensor) -> Reading:
        """All of the images are moved alike, so a pair stays one."""
        height, width = inputs.shape[2:]
        most = round(SHIFT * min(height, width))
        top, left = torch.randint(2 * most + 1, (2,), generator=self._generator).tolist()
        moved = pad(inputs.float(), (most,) * 4, "replicate")[:, :, top : top + height, left : left + width]
        return self._learner.read(moved)

    def practise(self, examples: Examples) -> tuple[Tensor, Reading]:
        reading = self.read(examples.inputs)
        labels = torch.tensor([self._indices[label] for label in examples.labels], device=reading.scores.device)
        return cross_entropy(reading.scores, labels, label_smoothing=SMOOTHING), reading

    def delta(self) -> Delta:
        changes = {key: tensor.detach() - self._start[key] for key, tensor in self._tensors.items()}
        return {key: Dense.of(change) for key, change in changes.items() if change.any()}


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)
