"""`paired`: the model keeps to its task while the examples of each pair are drawn together."""

from typing import ClassVar

import torch
from torch import Tensor

from resect_server.debias.examples import Examples
from resect_server.debias.learner import Reading, Trainee
from resect_server.debias.method import Case, train
from resect_server.model.delta import Delta
from resect_server.progress import Report


class Paired:
    max_strength: ClassVar[float] = 10.0

    def __init__(self, case: Case) -> None:
        self._case = case

    def fit(self, strength: float, report: Report) -> Delta:
        case, generator = self._case, self._case.generator()
        schedule, pairs = case.learner.schedule, case.concept.pairs

        def penalty(trainee: Trainee, examples: Examples, task: Reading) -> Tensor:
            drawn = [pairs[i] for i in torch.randperm(len(pairs), generator=generator)[: schedule.batch // 2].tolist()]
            rows = [pair[i] for pair in drawn for i in torch.randperm(len(pair), generator=generator)[:2].tolist()]
            reading = trainee.read(case.concept.examples.inputs[rows])
            if not schedule.state_weight:
                return strength * schedule.score_weight * _gap(reading.scores)
            # Over the variance, or shrinking the layer would do.
            states, scores = (_gap(side) / (side.var(0).mean() + 1e-12) for side in (reading.states, reading.scores))
            return strength * (schedule.state_weight * states + schedule.score_weight * scores)

        return train(case, penalty, case.steps or schedule.paired_steps, generator, report)


def _gap(rows: Tensor) -> Tensor:
    """The mean squared difference between each even row and the next."""
    return (rows[::2] - rows[1::2]).square().mean()
