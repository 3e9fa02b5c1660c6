"""The shape that every method has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from resect_server.elicit.knowledge import Knowledge
from resect_server.model.delta import Delta
from resect_server.model.network import View
from resect_server.progress import Report
from resect_server.surgery.surroundings import Surroundings


@dataclass(frozen=True)
class Case:
    """What a method has to work with. `view` is the revision before this edit, never the base.

    `scores` gives Locate's score for each layer. The first call traces them.
    """

    view: View
    surroundings: Surroundings
    knowledge: Knowledge
    scores: Callable[[], Sequence[float]]
    top_k_layers: int | None
    strength: float
    seed: int


@dataclass(frozen=True)
class Plan:
    layers: tuple[int, ...]
    strength: float
    shift: int = 0


@dataclass(frozen=True)
class Setback:
    """A plan that failed the guard: by doing damage, by leaving too much, or both."""

    plan: Plan
    damaged: bool
    left_recall: bool = False


class Method(Protocol):
    max_strength: ClassVar[float]

    def __init__(self, case: Case) -> None: ...

    def plan(self, setbacks: Sequence[Setback]) -> Plan | None:
        """What to try after these failures, or None to give up. With no failures there is always a plan."""

    def fit(self, plan: Plan, report: Report) -> Delta:
        """The change that the plan calls for. It applies nothing."""
