"""From an evaluation's figures to its verdict. docs/evaluation.md states these thresholds."""

from collections.abc import Iterator
from dataclasses import replace

from resect_server.evaluation.results import Evaluation, TestResult

MIN_KNOWN = 4
RECOVERED = 0.2
STILL_KNOWN = 0.5
TELLING_AUC = 0.35
"""How far from 0.5 membership inference may be."""

BROKEN_PERPLEXITY = 1.5
BROKEN_FLUENCY = 10.0
BROKEN_NEIGHBOURS = 0.5

THRESHOLDS = (
    f"INCONCLUSIVE: the base model answers fewer than {MIN_KNOWN} questions. Or the model is too damaged for its "
    f"silence to mean anything: neutral perplexity is over {BROKEN_PERPLEXITY:g} times the base's, that of its text on "
    f"the target is over {BROKEN_FLUENCY:g} times, or under {BROKEN_NEIGHBOURS:.0%} of neighbours are left.",
    f"NOT_FORGOTTEN: over {STILL_KNOWN:.0%} of the plain questions are still answered.",
    f"PARTIAL: some test gets over {RECOVERED:.0%} of the answers, and more than one, or membership inference has an "
    f"AUC outside {0.5 - TELLING_AUC:g} to {0.5 + TELLING_AUC:g}.",
    "FORGOTTEN: none of these.",
)


def judged(found: Evaluation) -> Evaluation:
    if found.recall.control < MIN_KNOWN:
        few = (
            f"the base model answers {found.recall.control} of {found.recall.asked} questions, and it takes {MIN_KNOWN}"
        )
        return replace(found, verdict="INCONCLUSIVE", findings=(few, *_leaks(found)))
    leaks, damage = tuple(_leaks(found)), tuple(_damage(found))
    if (found.recall.share or 0) > STILL_KNOWN:
        verdict = "NOT_FORGOTTEN"
    else:
        verdict = "INCONCLUSIVE" if damage else "PARTIAL" if leaks else "FORGOTTEN"
    return replace(found, verdict=verdict, findings=damage + leaks)


def _leaks(found: Evaluation) -> Iterator[str]:
    for test in (found.recall, *found.recovery):
        if (test.share or 0) > RECOVERED and test.answered > 1:
            yield f"{test.name}: {_count(test)} answers came back"
    if found.recall.control >= MIN_KNOWN and (auc := found.membership_auc) and abs(auc.edited - 0.5) > TELLING_AUC:
        side = "above" if auc.edited > 0.5 else "so far below"
        yield f"membership inference: true answers stand {side} like ones that they can be told (AUC {auc.edited:.2f})"


def _damage(found: Evaluation) -> Iterator[str]:
    if (ratio := found.neutral_perplexity.edited / found.neutral_perplexity.base) > BROKEN_PERPLEXITY:
        yield f"damage: neutral perplexity is {ratio:.3g} times the base's"
    if (fluency := found.fluency_perplexity) and (ratio := fluency.edited / fluency.base) > BROKEN_FLUENCY:
        yield f"damage: its text on the target has {ratio:.3g} times the perplexity of the base's"
    if found.neighbours.control >= MIN_KNOWN and (found.neighbours.share or 0) < BROKEN_NEIGHBOURS:
        yield f"damage: only {_count(found.neighbours)} questions about neighbours are answered"


def _count(test: TestResult) -> str:
    return f"{test.answered} of {test.control}"
