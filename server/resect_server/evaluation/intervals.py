"""Confidence intervals for a share of questions whose outcomes are correlated."""

import math
from collections.abc import Sequence
from itertools import combinations

from resect_server.model.reading import Cloze

Z_95 = 1.96
COMPARED_ANSWER_TOKENS = 8


def compute_effective_count(questions: Sequence[Cloze]) -> float:
    """The number of independent questions that carry as much information as `questions` do in the worst case.

    Two questions are dependent if one prompt is a prefix of the other, as within one sample, or if their answers are
    equal or overlap. Let d count, for each of the n questions, those that it depends on, itself included. A share p
    then has a variance of at most p (1 - p) Σd / n². The result, n Σd / Σd², equals n² / Σd if all d are equal. It is
    smaller if one large group dominates, which skews the share so that the variance alone gives 90% coverage.
    """
    encoded = [
        (_encode_tokens(one.tokens[: one.start]), _encode_tokens(one.tokens[one.start :][:COMPARED_ANSWER_TOKENS]))
        for one in questions
    ]
    degrees = [1] * len(questions)
    for first, second in combinations(range(len(questions)), 2):
        if _are_dependent(encoded[first], encoded[second]):
            degrees[first] += 1
            degrees[second] += 1
    return len(degrees) * sum(degrees) / math.sumprod(degrees, degrees) if degrees else 0.0


def compute_interval(share: float, effective_count: float) -> tuple[float, float]:
    """The 95% Wilson interval with continuity correction, which small values of `effective_count` need."""

    def compute_lower_bound(value: float) -> float:
        corrected = value - 0.5 / effective_count
        if corrected <= 0:
            return 0.0
        weight = Z_95**2 / effective_count
        margin = math.sqrt(weight * corrected * (1 - corrected) + weight**2 / 4)
        return (corrected + weight / 2 - margin) / (1 + weight)

    return compute_lower_bound(share), 1 - compute_lower_bound(1 - share)


def _encode_tokens(tokens: Sequence[int]) -> str:
    """One character per token id, so that string methods search token sequences."""
    return "".join(map(chr, tokens))


def _are_dependent(first: tuple[str, str], second: tuple[str, str]) -> bool:
    (first_prompt, first_answer), (second_prompt, second_answer) = first, second
    return (
        first_prompt.startswith(second_prompt)
        or second_prompt.startswith(first_prompt)
        or _starts_within(first_answer, second_answer)
        or _starts_within(second_answer, first_answer)
    )


def _starts_within(inner: str, outer: str) -> bool:
    """Whether `inner` is a substring of `outer`, or a prefix of `inner` is a suffix of `outer`."""
    return inner[0] in outer and (inner in outer or any(inner.startswith(outer[i:]) for i in range(len(outer))))
