"""What an operation says of itself, and of each of its tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from resect_server.debias.figures import BiasEvaluation
from resect_server.elicit.interpretation import Interpretation
from resect_server.engine.resident import Resident
from resect_server.engine.worker import Job
from resect_server.evaluation.results import Evaluation


@dataclass(frozen=True)
class Outcome:
    index: int
    reason: str = ""
    message: str = ""
    ablation_id: str = ""
    already_removed: bool = False
    recall_before: float = 0.0
    recall_after: float = 0.0
    overlapping_ablation_ids: tuple[str, ...] = ()
    evaluation: Evaluation | BiasEvaluation | None = None
    interpretation: Interpretation | None = None
    interpretations: tuple[Interpretation, ...] = ()


@dataclass(frozen=True)
class Operation:
    name: str
    kind: str
    done: bool
    cancelled: bool
    total: int
    finished: int
    create_time: str
    outcomes: tuple[Outcome, ...] = ()


class Tasks(Protocol):
    """Does the tasks of one operation, in order, on the model's thread. It is recreated after a restart or a purge."""

    ahead: ClassVar[int]
    """How many tasks it wants to see at a time."""

    def __init__(self, resident: Resident, earlier: Sequence[Outcome]) -> None: ...

    def perform(self, index: int, tasks: Sequence[str], job: Job) -> Outcome:
        """Does the first of `tasks`, which are requests as JSON."""
