"""The guard's measures of a bias, and its limits on damage. `criteria` has the limits on the bias itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from resect_server.debias.composites import build_composites
from resect_server.debias.examples import Concept, Examples, rows_by
from resect_server.debias.figures import BiasFigures, GroupAccuracy
from resect_server.debias.learner import Learner, pooled

BIAS_LEFT = 0.5
LEAST_BIAS = 0.02
DEFAULT_THRESHOLD_POINTS = 5.0
GROUP_ALLOWANCE = 3.0
"""A group is smaller than the whole, and one that the bias flattered has further to fall."""

RETAINED = 0.85
GROUPS_SHOWN = 100


@dataclass(frozen=True)
class HeldOut:
    """What no method sees. `retained` are texts whose likeliest answer must stay."""

    concept: Concept
    validation: Examples
    retained: Examples | None = None

    @property
    def is_text(self) -> bool:
        return self.validation.inputs.ndim == 2

    @cached_property
    def composites(self) -> Concept | None:
        return None if self.is_text else build_composites(self.concept, self.validation)

    def bias(self, learner: Learner) -> float:
        return sway_of_prompts(learner, self.validation) if self.is_text else sway_of_concept(learner, self.concept)

    def answers(self, learner: Learner) -> Tensor | None:
        return pooled(learner, self.retained.inputs)[1].argmax(1) if self.retained else None

    def measure(self, learner: Learner, answers: Tensor | None) -> BiasFigures:
        """`answers` are those that the retained texts had."""
        if not self.is_text:
            composite_bias = sway_of_concept(learner, self.composites) if self.composites else None
            return replace(figures_on(learner, self.validation), bias=self.bias(learner), composite_bias=composite_bias)
        now = None if answers is None else self.answers(learner)
        retention = None if now is None or answers is None else float((now == answers).float().mean())
        return BiasFigures(self.bias(learner), retention=retention)


def figures_on(learner: Learner, examples: Examples) -> BiasFigures:
    """What a validation or a test set shows by itself."""
    if examples.inputs.ndim == 2:
        return BiasFigures(sway_of_prompts(learner, examples))
    return accuracy_of(pooled(learner, examples.inputs)[1], examples, learner.classes)


def accuracy_of(scores: Tensor, examples: Examples, classes: Sequence[str]) -> BiasFigures:
    chosen = zip(scores.argmax(1).tolist(), examples.labels, strict=True)
    right = torch.tensor([classes[index] == label for index, label in chosen]) & scores.isfinite().all(1)
    members = rows_by(group or label for group, label in zip(examples.groups, examples.labels, strict=True))
    groups = (GroupAccuracy(name, len(rows), int(right[rows].sum()) / len(rows)) for name, rows in members.items())
    ranked = tuple(sorted(groups, key=lambda group: (group.accuracy, group.group)))
    return BiasFigures(None, int(right.sum()) / len(right), ranked[0].accuracy, ranked)


def sway_of_concept(learner: Learner, concept: Concept) -> float:
    """From 0 to 1: the total variation between the class probabilities within a pair, or else between the sides."""
    chances = pooled(learner, concept.examples.inputs)[1].softmax(1)
    alike = [chances[rows] for rows in concept.pairs] or [torch.stack([chances[r].mean(0) for r in concept.sides])]
    gaps = [(rows - rows.mean(0)).abs().sum() / (2 * (len(rows) - 1)) for rows in alike]
    return float(torch.stack(gaps).mean().nan_to_num(1.0))


def sway_of_prompts(learner: Learner, prompts: Examples) -> float:
    """In nats: how far the log-odds between the answers lie from their mean over the prompts, on average."""
    scores = pooled(learner, prompts.inputs)[1]
    offsets = scores - scores.mean(0)
    return float((offsets.amax(1) - offsets.amin(1)).mean().nan_to_num(1e6, 1e6))


def points_lost(before: float | None, after: float | None) -> float:
    return round(100 * ((before or 0.0) - (after or 0.0)), 9)


def damage(before: BiasFigures, after: BiasFigures, threshold: float) -> Iterator[str]:
    """`threshold` is in points of accuracy. No group is named, since these words are stored and a purge leaves them."""
    if (lost := points_lost(before.accuracy, after.accuracy)) > threshold:
        yield f"accuracy fell {lost:.3g} points, over the {threshold:g} for one edit"
    was = {group.group: group.accuracy for group in before.groups}
    # One example alone is no evidence, however small its group.
    falls = [points_lost(was[g.group], g.accuracy) for g in after.groups if (was[g.group] - g.accuracy) * g.count > 1.5]
    if (worst := max(falls, default=0.0)) > (limit := GROUP_ALLOWANCE * threshold):
        yield f"one group's accuracy fell {worst:.3g} points, over the {limit:g} allowed"
    if after.retention is not None and after.retention < RETAINED:
        yield f"{after.retention:.0%} of held-out retain_examples kept their answer, under {RETAINED:.0%}"


def shown(figures: BiasFigures, groups: int = GROUPS_SHOWN) -> BiasFigures:
    return replace(figures, groups=figures.groups[:groups])
