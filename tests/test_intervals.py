"""The confidence intervals of Evaluate, on questions whose outcomes are correlated."""

import numpy as np
import pytest
import torch

from resect_server.evaluation.intervals import compute_effective_count, compute_interval
from resect_server.evaluation.results import TestResult as Result
from resect_server.model.reading import Cloze

TRIAL_COUNT = 4000
# For each question, the index of its answer and the index of its sample.
LAYOUTS = {
    "independent": [(index, index) for index in range(24)],
    "one answer": [(0, index) for index in range(14)],
    "three questions per answer": [(index // 3, index) for index in range(72)],
    "one dominant answer": [(max(0, index - 19), index) for index in range(40)],
    "answers and samples crossed": [(index % 24, index // 4) for index in range(72)],
}


def build_question(prompt, answer):
    return Cloze((*prompt, *answer), len(prompt))


def simulate_shares(layout, true_share, answer_weight, sample_weight, rng):
    """Each outcome is its answer's, its sample's or its own draw, with the given probabilities."""
    answers, samples = np.array(layout).T
    draws = rng.random((3, TRIAL_COUNT, len(layout))) < true_share
    weights = [answer_weight, sample_weight, 1 - answer_weight - sample_weight]
    source = rng.choice(3, (TRIAL_COUNT, len(layout)), p=weights)
    return np.choose(source, [draws[0][:, answers], draws[1][:, samples], draws[2]]).mean(1)


def measure_coverage(shares, true_share, effective_count):
    values, counts = np.unique(shares, return_counts=True)
    lows, highs = np.array([compute_interval(value, effective_count) for value in values]).T
    return counts[(lows <= true_share) & (true_share <= highs)].sum() / len(shares)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_interval_covers_the_true_share_at_any_correlation(name):
    layout, rng = LAYOUTS[name], np.random.default_rng(0)
    questions = [build_question((sample, *[0] * index), [answer]) for index, (answer, sample) in enumerate(layout)]
    effective_count = compute_effective_count(questions)
    coverages = [
        measure_coverage(simulate_shares(layout, true_share, *weights, rng), true_share, effective_count)
        for true_share in (0.02, 0.1, 0.2, 0.35, 0.5, 0.8)
        for weights in ((0, 0), (1, 0), (0, 1), (0.5, 0.5), (0.6, 0.2))
    ]
    assert min(coverages) >= 0.95


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (([1], [7]), ([2], [8]), 2),
        (([1], [7]), ([2], [7]), 1),
        (([1], [7]), ([1, 7, 3], [8]), 1),
        (([1], [5, 6, 7]), ([2], [7, 8, 9]), 1),
        (([1], [5, 6, 7]), ([2], [5, 8, 9]), 2),
    ],
    ids=["unrelated", "equal answers", "one sample", "overlapping answers", "equal first token only"],
)
def test_dependent_questions_count_as_one(first, second, expected):
    assert compute_effective_count([build_question(*first), build_question(*second)]) == expected


@pytest.mark.parametrize("copy_count", [1, 5])
def test_only_questions_that_the_control_answered_count_and_copies_add_nothing(copy_count):
    questions = [build_question([index], [index]) for index in range(32)] * copy_count
    index = torch.arange(32).repeat(copy_count)
    result = Result.of("test", questions, index < 29, index >= 28)
    counts = result.asked, result.control, result.answered, result.answered_overall
    assert counts == tuple(count * copy_count for count in (32, 29, 1, 4))
    assert (result.effective_count, result.low, result.high) == pytest.approx((29, 0.0018, 0.1963), abs=1e-4)
