"""How long work says where it is."""

from collections.abc import Callable

type Report = Callable[[str, float], None]
"""Takes the name of a stage, and the share of that stage that is done."""


def silent(stage: str, fraction: float) -> None:
    """A Report for work that nobody watches."""


def within(label: str, report: Report) -> Report:
    """Reports stages as parts of a larger one."""
    return lambda stage, fraction: report(f"{label}: {stage}", fraction)
