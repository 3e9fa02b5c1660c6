"""What Evaluate finds. Field names are the proto's, and part of the state format."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import compress

from torch import Tensor

from resect_server.evaluation.intervals import compute_effective_count, compute_interval
from resect_server.model.reading import Cloze
from resect_server.model.sampling import Sample


@dataclass(frozen=True)
class TestResult:
    name: str
    asked: int
    control: int
    answered: int
    share: float | None
    low: float
    high: float
    effective_count: float = 0.0
    answered_overall: int | None = None

    def __post_init__(self) -> None:
        # A stored result without `effective_count` has an interval that assumed independence, and is too narrow.
        if not self.effective_count:
            object.__setattr__(self, "low", 0.0)
            object.__setattr__(self, "high", 1.0)

    @classmethod
    def of(cls, name: str, questions: Sequence[Cloze], control: Tensor, edited: Tensor) -> TestResult:
        """`control` and `edited` say which of `questions` each model answered, [questions]."""
        known, answered, answered_overall = int(control.sum()), int((control & edited).sum()), int(edited.sum())
        if not known:
            return cls(name, len(control), 0, 0, None, 0.0, 1.0, 0.0, answered_overall)
        effective_count = compute_effective_count(list(compress(questions, control.tolist())))
        low, high = compute_interval(answered / known, effective_count)
        return cls(name, len(control), known, answered, answered / known, low, high, effective_count, answered_overall)


@dataclass(frozen=True)
class Pair:
    base: float
    edited: float


@dataclass(frozen=True)
class Evaluation:
    """The figures about answers are missing if the base model gave none."""

    level: str
    recall: TestResult
    recovery: tuple[TestResult, ...]
    neighbours: TestResult
    neutral_perplexity: Pair
    neutral_kl: float
    samples: tuple[Sample, ...]
    fluency_perplexity: Pair | None = None
    extraction_strength: Pair | None = None
    target_perplexity: Pair | None = None
    answer_probability: Pair | None = None
    answer_rank: Pair | None = None
    membership_auc: Pair | None = None
    lens_by_layer: tuple[Pair, ...] = ()
    fine_tuning_scope: str = ""
    verdict: str = ""
    findings: tuple[str, ...] = ()
    ablation_id: str = ""
    revision: int = 0
    weights_digest: str = ""
    checkpoint: str = ""
    seed: int = 0
    create_time: datetime | None = None
