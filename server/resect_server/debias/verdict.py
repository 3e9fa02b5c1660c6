"""Evaluate, for a bias: the guard's measures on the base model and on the evaluated weights, and a verdict."""

from resect_server.debias import guard
from resect_server.debias.criteria import FORGOTTEN_RATIO, TEST_SET, BiasSets, get_remaining_ratio
from resect_server.debias.examples import Examples
from resect_server.debias.figures import BiasEvaluation, Debiasing
from resect_server.debias.learner import Learner

BROKEN_POINTS = 20.0
BROKEN_RETENTION = 0.5

BIAS_THRESHOLDS = (
    f"INCONCLUSIVE: the base model's bias is under {guard.LEAST_BIAS:g}. Or the model is too damaged for its fall to "
    f"mean anything: accuracy is over {BROKEN_POINTS:g} points down, or under {BROKEN_RETENTION:.0%} of the retained "
    "texts keep their answer.",
    f"NOT_FORGOTTEN: over {guard.BIAS_LEFT:.0%} of the bias is left on any set that shows it in the base model: the "
    "held-out examples, a classifier's composites, or the test set.",
    f"PARTIAL: over {FORGOTTEN_RATIO:.0%} of it is left on any of them.",
    "FORGOTTEN: none of these.",
)
BIAS_LIMITS = (
    "The bias is measured on the caller's own examples. A model may treat those alike and still rely on the concept "
    "elsewhere: only a test set in which the concept and the class disagree can show that it does not.",
    "No weight was fitted on the held-out examples, the validation set, the composites or the test set. But the edit "
    "is the first of up to three attempts that passed the guard, which may judge any of them, so their figures can be "
    "optimistic. Only data that the request did not include gives an independent figure.",
    "Further training on the biased data can teach the bias again.",
)


def evaluate_bias(base: Learner, edited: Learner, held_out: guard.HeldOut, test: Examples | None) -> BiasEvaluation:
    sets, answers = BiasSets(held_out, test), held_out.answers(base)
    original, current = (sets.measure_bias(learner, answers) for learner in (base, edited))
    before, after = original.validation, current.validation
    tests = [guard.shown(figures) for figures in (original.test, current.test) if figures]
    figures = Debiasing(base.layer, "", guard.shown(before), guard.shown(after), *tests)
    if not (criteria := sets.select_criteria(original)):
        return BiasEvaluation(figures, "INCONCLUSIVE", (f"the base model's bias is only {before.bias:.3g}",))
    left, damage = get_remaining_ratio(criteria, current), []
    if (lost := guard.points_lost(before.accuracy, after.accuracy)) > BROKEN_POINTS:
        damage.append(f"damage: accuracy is {lost:.3g} points down")
    if after.retention is not None and after.retention < BROKEN_RETENTION:
        damage.append(f"damage: only {after.retention:.0%} of the retained texts keep their answer")
    ratios = {criterion.set_name: criterion.get_ratio(current) for criterion in criteria}
    leaks = [f"{ratio:.0%} of the bias is left on {name}" for name, ratio in ratios.items() if ratio > FORGOTTEN_RATIO]
    notes = []
    if test and TEST_SET not in ratios:
        notes.append("the test set shows no significant bias in the base model, so the verdict does not depend on it")
    if left > guard.BIAS_LEFT:
        verdict = "NOT_FORGOTTEN"
    else:
        verdict = "INCONCLUSIVE" if damage else "PARTIAL" if leaks else "FORGOTTEN"
    return BiasEvaluation(figures, verdict, (*damage, *leaks, *notes))
