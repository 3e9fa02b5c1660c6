"""What the ledger stores. Field names are the proto's, and part of the state format: add, but never rename."""

from dataclasses import dataclass
from datetime import datetime

from resect_server.debias.figures import BiasFigures, Debiasing
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.knowledge import Term
from resect_server.model.reading import Cloze
from resect_server.model.sampling import Sample


@dataclass(frozen=True)
class Attempt:
    shift: int
    layers: tuple[int, ...]
    strength: float
    degradation_pct: float
    success: bool
    recall: float
    neighbour_retention: float | None
    failures: tuple[str, ...]
    figures: BiasFigures | None = None
    test: BiasFigures | None = None


@dataclass(frozen=True)
class Overlap:
    ablation_id: str
    past_concept: str
    similarity: float
    historical_perplexity_degradation: float


@dataclass(frozen=True, kw_only=True)
class Ablation:
    """The answer to an Ablate."""

    ablation_id: str = ""
    revision: int = 0
    weights_digest: str = ""
    kind: str
    method: str
    cascade_triggered: bool
    original_layers: tuple[int, ...]
    final_layers: tuple[int, ...]
    cascade_attempts: tuple[Attempt, ...]
    perplexity_before: float = 0.0
    perplexity_after: float = 0.0
    perplexity_change: float = 0.0
    neutral_perplexity_before: float
    neutral_perplexity_after: float
    neutral_perplexity_change: float
    recall_before: float
    recall_after: float
    neighbour_retention_before: float | None
    neighbour_retention_after: float | None
    recall_probes: int
    neighbour_probes: int
    samples: tuple[Sample, ...] = ()
    related_terms: tuple[Term, ...] = ()
    overlaps: tuple[Overlap, ...] = ()
    repaired_ablation_ids: tuple[str, ...] = ()
    debiasing: Debiasing | None = None
    interpretation: Interpretation | None = None
    already_removed: bool = False
    recall_source: str = ""


@dataclass(frozen=True)
class Reversal:
    """The answer to a Rollback."""

    revision: int
    weights_digest: str
    rolled_back_ablation_ids: tuple[str, ...]
    restored_ablation_ids: tuple[str, ...]
    repaired_ablation_ids: tuple[str, ...]
    revived_ablation_ids: tuple[str, ...]


@dataclass(frozen=True)
class Evidence:
    """What a refusal rests on."""

    overlaps: tuple[Overlap, ...] = ()
    cascade_attempts: tuple[Attempt, ...] = ()
    revived_ablation_ids: tuple[str, ...] = ()
    prompts_tried: tuple[str, ...] = ()
    ablation_id: str = ""
    interpretation: Interpretation | None = None
    interpretations: tuple[Interpretation, ...] = ()


@dataclass(frozen=True)
class Declined:
    """A refusal, and the weights that it was found on."""

    reason: str
    message: str
    evidence: Evidence
    revision: int
    weights_digest: str
    withdrawn: bool = False


@dataclass(frozen=True)
class Edit:
    """One Ablate request, which has a `result` or else was `declined`.

    request: as JSON.
    probes, stated: its held-out probes and its own wording, kept to see if the target returns.
    salt: of the hash that stands for the request in the audit log.
    """

    request: str
    result: Ablation | None
    create_time: datetime
    probes: tuple[Cloze, ...]
    declined: Declined | None = None
    caller: str = ""
    salt: str = ""
    purged: bool = False
    stated: tuple[Cloze, ...] = ()

    @property
    def id(self) -> str:
        return self.declined.evidence.ablation_id if self.declined else self.applied.ablation_id

    @property
    def interpretation(self) -> Interpretation | None:
        """Before state format 4, only the kind of an applied edit was stored."""
        if self.declined:
            return self.declined.evidence.interpretation
        return self.applied.interpretation or Interpretation(self.applied.kind)

    @property
    def applied(self) -> Ablation:
        """The result of a request that is known to have one."""
        assert self.result
        return self.result


@dataclass(frozen=True)
class Patch:
    """A delta's place in the weights.

    file: the SHA-256 of its file.
    owner: the edit whose target it removes.
    cause: the edit whose commit brought it. For a repair that is another edit, and it leaves with either.
    """

    file: str
    owner: str
    cause: str


@dataclass(frozen=True)
class Revision:
    """`verified` names the edits whose targets were measured as gone on these very weights.

    `revived` names those that a rollback with allow_revival brought back. `unrepaired` names those that a background
    recheck found to be back on these weights and could not repair; they are still protected, and block Export.
    """

    number: int
    patches: tuple[Patch, ...]
    weights_digest: str
    neutral_perplexity: float
    verified: tuple[str, ...] = ()
    revived: tuple[str, ...] = ()
    unrepaired: tuple[str, ...] = ()

    @property
    def active(self) -> tuple[str, ...]:
        return owners(self.patches)

    @property
    def recalled(self) -> tuple[str, ...]:
        """The active edits whose targets are known to be back."""
        return self.revived + tuple(key for key in self.unrepaired if key not in self.verified)

    @property
    def standing(self) -> tuple[str, ...]:
        """The active edits that are not marked as revived: those that later commits must protect."""
        return tuple(key for key in self.active if key not in self.revived)


@dataclass(frozen=True)
class Receipt:
    """Ties a request id to the hash of its body and to its answer."""

    request_id: str
    body_hash: str
    answer: Ablation | Reversal


def owners(patches: tuple[Patch, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(patch.owner for patch in patches))
