"""The order of Evaluate's verdicts."""

WORST_FIRST = ("NOT_FORGOTTEN", "PARTIAL", "INCONCLUSIVE", "FORGOTTEN")


def rank_verdict(verdict: str) -> int:
    """Higher is worse."""
    return -WORST_FIRST.index(verdict)
