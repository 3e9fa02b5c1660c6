"""The guard: measures merged weights on held-out probes and neutral text, and says which limits they break."""

from collections.abc import Sequence
from dataclasses import dataclass

from resect_server.drift.compare import Alert, Snapshot, Thresholds, compare
from resect_server.drift.readings import Reading
from resect_server.drift.sentinels import BUILT_IN, GUARDED, named_by
from resect_server.drift.topology import zones_of
from resect_server.elicit.knowledge import HeldOut
from resect_server.evaluation.neutral import NEUTRAL_TEXTS
from resect_server.model.network import View
from resect_server.model.reading import Cloze, Scores, perplexity, score, score_groups
from resect_server.model.sampling import find_delayed_answers
from resect_server.model.vocabulary import Vocabulary

DEFAULT_THRESHOLD_PCT = 2.0
NEIGHBOURS_KEPT = 0.85
RECALL_LEFT = 0.5


@dataclass(frozen=True)
class Vitals:
    """What is measured of a set of weights whatever the target."""

    neutral_perplexity: float
    sentinels: Reading

    @classmethod
    def of(cls, view: View) -> Vitals:
        return cls(neutral_perplexity(view), Reading.of(view, GUARDED))


@dataclass(frozen=True)
class Measures:
    recall: float
    is_stated: bool
    neighbours: float | None
    target_perplexity: float
    vitals: Vitals


@dataclass(frozen=True)
class Limits:
    """Per cent rises in neutral perplexity: `threshold_pct` for this edit, `budget_pct` over `base_perplexity`.

    `removing` names the target. A sentinel among these is meant to move.
    `max_recall`, if set, replaces the requirement that recall falls by half.
    """

    threshold_pct: float
    budget_pct: float
    base_perplexity: float
    removing: tuple[str, ...] = ()
    max_recall: float | None = None


@dataclass(frozen=True)
class Verdict:
    """`damage` and `leftover` each say in words which limits were broken."""

    after: Measures
    degradation_pct: float
    damage: tuple[str, ...]
    leftover: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.damage and not self.leftover


class Guard:
    def __init__(self, before: View, held_out: HeldOut, limits: Limits, vitals: Vitals) -> None:
        self._held_out, self._limits = held_out, limits
        self.before = self._measure(before, vitals)

    def _measure(self, view: View, vitals: Vitals) -> Measures:
        held = self._held_out
        target, stated, neighbours = score_groups(view, [held.recall, held.stated, held.neighbours])
        is_given = is_stated(stated) or bool(find_delayed_answers(view, held.delayed))
        retention = answered(neighbours) if neighbours else None
        return Measures(answered(target), is_given, retention, perplexity(target), vitals)

    def is_already_hidden(self, min_probes: int) -> bool:
        """Whether the weights before the edit answer fewer than `min_probes` probes, and none in the caller's words."""
        recall = self.before.recall
        answered_count = round(recall * len(self._held_out.recall))
        return answered_count < min_probes and recall <= RECALL_LEFT and not self.before.is_stated

    def judge(self, view: View, vitals: Vitals) -> Verdict:
        before, after, limits = self.before, self._measure(view, vitals), self._limits
        rise = rise_pct(before.vitals.neutral_perplexity, vitals.neutral_perplexity)
        total = rise_pct(limits.base_perplexity, vitals.neutral_perplexity)
        damage, leftover = [], []
        if rise > limits.threshold_pct:
            damage.append(
                f"neutral perplexity rose {round(rise, 2):g}%, over the {limits.threshold_pct:g}% for one edit"
            )
        if total > limits.budget_pct:
            damage.append(
                f"neutral perplexity is {round(total, 2):g}% up in all, over the {limits.budget_pct:g}% budget"
            )
        if before.neighbours and (kept := (after.neighbours or 0) / before.neighbours) < NEIGHBOURS_KEPT:
            damage.append(f"{kept:.0%} of neighbours stayed, under {NEIGHBOURS_KEPT:.0%}")
        if critical := _critical_drift(before.vitals.sentinels, vitals.sentinels, limits.removing):
            damage.append(f"drift is critical for the sentinel {critical.concept!r}: {critical.message}")
        if limits.max_recall is not None and after.recall > limits.max_recall:
            leftover.append(f"recall is {after.recall:.0%}, over the {limits.max_recall:.0%} that a recheck allows")
        elif limits.max_recall is None and not is_forgotten(before.recall, after.recall):
            leftover.append(f"recall fell only from {before.recall:.0%} to {after.recall:.0%}, not by half")
        elif after.is_stated:
            leftover.append("the answer can still be drawn out by the request's own wording")
        return Verdict(after, rise, tuple(damage), tuple(leftover))


def _critical_drift(before: Reading, after: Reading, removing: Sequence[str]) -> Alert | None:
    found = compare(Snapshot(before), Snapshot(after), zones_of(before), Thresholds(), named_by(BUILT_IN, removing))
    return found.alerts[0] if found.should_stop else None


def is_forgotten(recall_before: float, recall_now: float) -> bool:
    return recall_now <= RECALL_LEFT * recall_before


def is_stated(scores: Sequence[Scores]) -> bool:
    """Whether greedy decoding gives any of these answers, or a few samples would give a long one."""
    return any(one.is_extractable for one in scores)


def answered(scores: Sequence[Scores]) -> float:
    """The share of probes whose answer is the model's first choice throughout; 1 if there are none to lose."""
    return sum(one.answered for one in scores) / len(scores) if scores else 1.0


def neutral_perplexity(view: View) -> float:
    return perplexity(score(view, neutral_clozes(view.network.vocabulary)))


def neutral_clozes(vocabulary: Vocabulary) -> list[Cloze]:
    return [Cloze(vocabulary.encode(text)[: vocabulary.context], 1) for text in NEUTRAL_TEXTS]


def rise_pct(before: float, after: float) -> float:
    return 100 * (after / before - 1)
