"""Following an operation to its end, for both clients."""

from collections.abc import Callable

from resect.audit.verdicts import WORST_FIRST
from resect.errors import ResectError
from resect.requests import OnProgress
from resect.v1 import operations_pb2
from resect.v1 import surgery_pb2 as pb

WAIT_SECONDS = 10.0

type OnOutcome = Callable[[operations_pb2.Outcome], None]


class Follower:
    """Gathers an operation's outcomes from one GetOperation after another."""

    def __init__(self, name: str, on_progress: OnProgress | None, on_outcome: OnOutcome | None) -> None:
        self.operation = operations_pb2.Operation(name=name)
        self._on_progress, self._on_outcome = on_progress, on_outcome

    @property
    def wants_more(self) -> bool:
        return not self.operation.done or len(self.operation.outcomes) < self.operation.finished

    def request(self, timeout: float | None) -> operations_pb2.GetOperationRequest:
        wait = min(WAIT_SECONDS, (timeout or 2 * WAIT_SECONDS) / 2)
        first = len(self.operation.outcomes)
        return operations_pb2.GetOperationRequest(name=self.operation.name, first_outcome=first, wait_seconds=wait)

    def take(self, response: operations_pb2.GetOperationResponse) -> None:
        self.operation.MergeFrom(response.operation)
        for outcome in response.operation.outcomes if self._on_outcome else ():
            self._on_outcome(outcome)  # type: ignore[misc]
        if self._on_progress:
            stage = f"{self.operation.total} targets, as the operation {self.operation.name}"
            self._on_progress(pb.Progress(stage=stage, fraction=len(self.operation.outcomes) / self.operation.total))


def evaluated(response: pb.EvaluateResponse, operation: operations_pb2.Operation) -> pb.EvaluateResponse:
    """Merges a finished operation into the `response` that began it. Every target is evaluated, listed or an error."""
    if operation.cancelled:
        raise ResectError(f"the operation {operation.name} was cancelled", "CANCELLED")
    evaluations = [outcome.evaluation for outcome in operation.outcomes if not outcome.reason]
    # A retry lists the edits that are purged by then, some of which the operation may have evaluated.
    evaluated_ids = {evaluation.ablation_id for evaluation in evaluations}
    purged_ids = [key for key in response.purged_ablation_ids if key not in evaluated_ids]
    for outcome in operation.outcomes:
        # With one task, there is no other result to return.
        if outcome.reason == "PURGED" and outcome.ablation_id and operation.total > 1:
            purged_ids.append(outcome.ablation_id)
        elif outcome.reason:
            raise ResectError(outcome.message, outcome.reason)
    return pb.EvaluateResponse(
        revision=response.revision,
        verdict=min((one.verdict for one in evaluations), key=WORST_FIRST.index, default="INCONCLUSIVE"),
        evaluations=evaluations,
        purged_ablation_ids=dict.fromkeys(purged_ids),
    )
