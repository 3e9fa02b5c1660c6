"""A concept's images seen through random stencils.

A flat patch has no edges, so a model can ignore its colour and still read the colour of every outline. Cut to a shape,
it shows how the concept looks on one.
"""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from resect_server.debias.examples import Concept, Examples
from resect_server.debias.learner import Schedule, Trainee

# Of the weights for true pairs. This estimate is noisier, and at their full weight a LeNet gave up its task.
WEIGHT = 0.6
CELLS = 5
WHOLE = 8
WIDTHS, LEVEL, SHARPNESS = (0.15, 0.5), 0.7, 6.0
GROUND_IMAGES = 100


class Stencils:
    """Each is a contour band of smooth noise. Around it lies the median training image."""

    def __init__(self, concept: Concept, training: Examples, generator: torch.Generator) -> None:
        self._inputs, self._sides, self._generator = concept.examples.inputs, concept.sides, generator
        self._ground = training.inputs[:: max(1, len(training) // GROUND_IMAGES)].median(0).values.float()

    def loss(self, trainee: Trainee, schedule: Schedule) -> Tensor:
        """The squared mean difference between two sides under one stencil, over the variance.

        It is the product of two independent differences, so whatever else tells the examples apart cancels out.
        """
        count = schedule.batch // 4
        sides = [self._sides[i] for _ in range(count) for i in self._order(len(self._sides))[:2] * 2]
        rows = [side[int(torch.randint(len(side), (), generator=self._generator))] for side in sides]
        stencils = self._stencils(count).repeat_interleave(4, 0)
        reading = trainee.read(self._ground.lerp(self._inputs[rows].float(), stencils))
        states, scores = (
            ((side[::4] - side[1::4]) * (side[2::4] - side[3::4])).mean() / (side.var(0).mean() + 1e-12)
            for side in (reading.states, reading.scores)
        )
        loss: Tensor = schedule.state_weight * states + schedule.score_weight * scores
        return WEIGHT * loss

    def _order(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()

    def _stencils(self, count: int) -> Tensor:
        """[count, 1, height, width], from 0 to 1. Now and then, one leaves its examples whole."""
        noise = torch.randn(count, 1, CELLS, CELLS, generator=self._generator)
        heights = interpolate(noise, self._inputs.shape[2:], mode="bicubic")
        widths = torch.empty(count, 1, 1, 1).uniform_(*WIDTHS, generator=self._generator)
        stencils = (SHARPNESS * (widths - (heights - LEVEL).abs()) + 0.5).clamp(0, 1)
        stencils[: int(self._order(WHOLE)[0] == 0)] = 1
        return stencils
