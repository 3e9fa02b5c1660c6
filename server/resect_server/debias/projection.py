"""`mean_difference`: the span of the concept's mean differences is projected out at the bottleneck."""

from typing import ClassVar

from resect_server.debias.learner import pooled
from resect_server.debias.method import Case
from resect_server.debias.vectors import span, vectors_of
from resect_server.model.delta import Delta
from resect_server.progress import Report


class MeanDifference:
    max_strength: ClassVar[float] = 1.0

    def __init__(self, case: Case) -> None:
        self._learner = case.learner
        self._basis = span(vectors_of(case.concept, pooled(case.learner, case.concept.examples.inputs)[0], "mean"))

    def fit(self, strength: float, report: Report) -> Delta:
        report("fitting", 1.0)
        return self._learner.without(self._basis, strength)
