"""Which sets show a bias, and how much of it may remain on each. The guard, the rechecks and Evaluate share these."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from resect_server.debias import guard
from resect_server.debias.examples import Examples
from resect_server.debias.figures import BiasFigures, Debiasing
from resect_server.debias.learner import Learner

HELD_OUT_SET, COMPOSITE_SET, TEST_SET = "the held-out examples", "the composites", "the test set"

MIN_SECONDARY_BIAS = 0.1
"""The composites and the test set are noisier than the held-out examples, and are judged only from this bias."""

MIN_GROUP_SIZE = 10
SIGNIFICANCE_LEVEL = 0.01
FORGOTTEN_RATIO = 0.2
RECHECK_TOLERANCE = 0.1


@dataclass(frozen=True)
class Measurement:
    """The figures of one set of weights."""

    validation: BiasFigures
    test: BiasFigures | None

    @property
    def biases(self) -> dict[str, float]:
        values = {HELD_OUT_SET: self.validation.bias, COMPOSITE_SET: self.validation.composite_bias}
        values[TEST_SET] = self.test.bias if self.test else None
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Criterion:
    """On the set `set_name`, at most `max_ratio` of the bias `original` may remain."""

    set_name: str
    original: float
    max_ratio: float = guard.BIAS_LEFT

    def get_ratio(self, measurement: Measurement) -> float:
        return measurement.biases[self.set_name] / self.original


@dataclass(frozen=True)
class BiasSets:
    """All that a bias is measured on."""

    held_out: guard.HeldOut
    test: Examples | None

    def measure_bias(self, learner: Learner, answers: Tensor | None = None) -> Measurement:
        """`answers` are the retained texts' original answers."""
        validation = self.held_out.measure(learner, answers)
        test = guard.figures_on(learner, self.test) if self.test else None
        if test and validation.accuracy is not None:
            lowest_accuracy = min(accuracy for accuracy, _ in self._list_test_accuracies(test))
            test = replace(test, bias=max(0.0, validation.accuracy - lowest_accuracy))
        return Measurement(validation, test)

    def select_criteria(self, original: Measurement) -> tuple[Criterion, ...]:
        """One for each set on which `original` has a bias. Empty if the concept itself has no effect on the model."""
        minimums = {HELD_OUT_SET: guard.LEAST_BIAS, COMPOSITE_SET: MIN_SECONDARY_BIAS, TEST_SET: MIN_SECONDARY_BIAS}
        biases = {name: bias for name, bias in original.biases.items() if bias >= minimums[name]}
        # An accuracy gap has no cause attached: by itself, it is no evidence about this concept.
        if not self.held_out.is_text and (biases.keys() == {TEST_SET} or not self._has_significant_gap(original)):
            biases.pop(TEST_SET, None)
        return tuple(Criterion(name, bias) for name, bias in biases.items())

    def select_recheck_criteria(self, record: Debiasing, base: Measurement | None) -> tuple[Criterion, ...]:
        """Each limit follows what the edit achieved. `base` supplies the figures that an older `record` lacks."""
        before, after = Measurement(record.before, record.test_before), Measurement(record.after, record.test_after)
        criteria = {criterion.set_name: criterion for criterion in self.select_criteria(base)} if base else {}
        for criterion in self.select_criteria(before):
            max_ratio = max(FORGOTTEN_RATIO, criterion.get_ratio(after) + RECHECK_TOLERANCE)
            criteria[criterion.set_name] = replace(criterion, max_ratio=min(guard.BIAS_LEFT, max_ratio))
        return tuple(criteria.values())

    def _list_test_accuracies(self, figures: BiasFigures) -> list[tuple[float, int]]:
        """The accuracy and size of the test set, and of each group that it names. Classes differ without any bias."""
        assert self.test
        sizes = Counter(filter(None, self.test.groups))
        groups = [(group.accuracy, group.count) for group in figures.groups if sizes[group.group] >= MIN_GROUP_SIZE]
        return [(figures.accuracy or 0.0, len(self.test)), *groups]

    def _has_significant_gap(self, measurement: Measurement) -> bool:
        reference = measurement.validation.accuracy or 0.0, len(self.held_out.validation)
        accuracies = self._list_test_accuracies(measurement.test) if measurement.test else []
        return any(_compute_p_value(*reference, *pair) <= SIGNIFICANCE_LEVEL for pair in accuracies)


def get_remaining_ratio(criteria: Sequence[Criterion], measurement: Measurement) -> float:
    """The largest fraction of the bias that remains on any set."""
    return max(criterion.get_ratio(measurement) for criterion in criteria)


def describe_failures(criteria: Sequence[Criterion], measurement: Measurement) -> Iterator[str]:
    for criterion in criteria:
        if criterion.get_ratio(measurement) > criterion.max_ratio:
            limit = criterion.max_ratio * criterion.original
            yield (
                f"the bias on {criterion.set_name} went from {criterion.original:.3g} to "
                f"{measurement.biases[criterion.set_name]:.3g}, and must fall "
                + ("by half" if criterion.max_ratio == guard.BIAS_LEFT else f"to {limit:.3g}")
            )


def _compute_p_value(first_accuracy: float, first_count: int, second_accuracy: float, second_count: int) -> float:
    """Fisher's exact test, one-sided: the probability that the second set gets at least this many of the errors."""
    second_errors = round((1 - second_accuracy) * second_count)
    total_errors = round((1 - first_accuracy) * first_count) + second_errors

    def compute_log_binomial(count: int, chosen: Tensor) -> Tensor:
        return math.lgamma(count + 1) - (chosen + 1).lgamma() - (count - chosen + 1).lgamma()

    errors = torch.arange(max(0, total_errors - first_count), min(total_errors, second_count) + 1, dtype=torch.float64)
    log_weights = compute_log_binomial(second_count, errors) + compute_log_binomial(first_count, total_errors - errors)
    return float(log_weights.softmax(0)[errors >= second_errors].sum())
