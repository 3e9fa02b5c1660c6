"""What is measured of a bias. Field names are the proto's, and part of the state format."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class GroupAccuracy:
    group: str
    count: int
    accuracy: float


@dataclass(frozen=True)
class BiasFigures:
    bias: float | None = None
    accuracy: float | None = None
    worst_group_accuracy: float | None = None
    groups: tuple[GroupAccuracy, ...] = ()
    retention: float | None = None
    composite_bias: float | None = None


@dataclass(frozen=True)
class Debiasing:
    layer: str
    teacher: str
    before: BiasFigures
    after: BiasFigures
    test_before: BiasFigures | None = None
    test_after: BiasFigures | None = None


@dataclass(frozen=True)
class BiasEvaluation:
    debiasing: Debiasing
    verdict: str
    findings: tuple[str, ...]
    level: str = "quick"
    ablation_id: str = ""
    revision: int = 0
    weights_digest: str = ""
    checkpoint: str = ""
    seed: int = 0
    create_time: datetime | None = None
