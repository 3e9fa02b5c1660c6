"""Requests that are understood and declined."""

from typing import Literal

from resect_server.errors import ResectError
from resect_server.ledger.records import Evidence

type Reason = Literal[
    "AMBIGUOUS_REQUEST", "OVERLAP", "DAMAGE_BUDGET_EXCEEDED", "NOT_FORGOTTEN", "WOULD_REVIVE", "NOTHING_TO_FORGET"
]


class Refusal(ResectError):
    """Its message is stored, so it quotes no target."""

    def __init__(self, reason: Reason, message: str, evidence: Evidence) -> None:
        super().__init__(message)
        self.reason = reason
        self.evidence = evidence
