"""How far sentinels moved between two sets of weights, and which thresholds that passes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean

import torch
from torch import Tensor

from resect_server.drift.completions import Completion
from resect_server.drift.readings import Reading, mean_over
from resect_server.drift.sentinels import ENGLISH
from resect_server.drift.topology import Zones

DEEP = 2.0
WARNED_MIGRATIONS = (("PHILOSOPHY", "PROSE"), ("PROSE", "CODE"))
MOVED_DEGREES = 1.0
MOVED_SHARE = 0.25
FIRST_MOVED = 3
LAST_LAYER_SHARE = 0.5
"""Harm done after the converging layers shows only in the last. One layer turns further than a mean over several."""


@dataclass(frozen=True)
class Thresholds:
    """The defaults are the edit guard's. Drift calibrates `angle` and `angle_critical` per model."""

    convergence: float = 0.1
    convergence_critical: float = 0.2
    depth: float = 1.0
    norm_pct: float = 20.0
    angle: float = 20.0
    angle_critical: float = 30.0


@dataclass(frozen=True)
class Snapshot:
    reading: Reading
    completions: tuple[Completion, ...] = ()


@dataclass(frozen=True)
class Movement:
    convergence_drift: float = 0.0
    depth_drift: float = 0.0
    norm_drift_pct: float = 0.0
    angle: float = 0.0


@dataclass(frozen=True)
class ValleyMigration:
    language: str
    before: str
    after: str


@dataclass(frozen=True)
class SentinelDrift:
    concept: str
    movement: Movement
    valley_migrations: tuple[ValleyMigration, ...]
    removed: bool
    convergence_by_layer: tuple[float, ...]
    angle_by_layer: tuple[float, ...]


@dataclass(frozen=True)
class LayerDrift:
    layer: int
    movement: Movement


@dataclass(frozen=True)
class Alert:
    concept: str
    metric: str
    critical: bool
    message: str


@dataclass(frozen=True)
class Drift:
    should_stop: bool
    alerts: tuple[Alert, ...]
    overall: Movement
    sentinels: tuple[SentinelDrift, ...]
    layers: tuple[LayerDrift, ...]
    first_moved_layers: tuple[int, ...]
    translation_similarity: float
    control_similarity: float
    thresholds: Thresholds
    revision: int = 0
    weights_digest: str = ""


def compare(before: Snapshot, after: Snapshot, zones: Zones, thresholds: Thresholds, removed: Collection[str]) -> Drift:
    """`zones` are the baseline's. The sentinels that were `removed` on purpose are measured, and count for nothing."""
    reading, zone = before.reading, list(zones.layers)
    old, new = reading.directions(removed), after.reading.directions(removed)
    similarities = old @ old.mT
    changes = new @ new.mT - similarities
    # From the chord, since the arc cosine of a dot product is not 0 for equal vectors in floating point.
    angles = torch.rad2deg(2 * torch.asin(((new - old).norm(dim=-1) / 2).clamp(max=1)))
    norms = [side.states.float().norm(dim=-1) for side in (reading, after.reading)]
    translated, unrelated = reading.pairs(zones.converging or None)

    def by_layer(concepts: Collection[str]) -> list[Tensor]:
        own = reading.where(concepts)
        # A sentinel with no two words in converging languages is judged on the words that it has.
        pairs = next((p for p in (translated & own, reading.pairs()[0] & own) if p.any()), translated & own)
        # Words that the model hardly knows turn far for little cause.
        steady = next(w for w in (own & reading.where(languages=[ENGLISH, *zones.converging]), own) if w.any())
        growth = norms[1][:, own].mean(1) / norms[0][:, own].mean(1).clamp(min=1e-12)
        return [mean_over(changes, pairs), 100 * (growth - 1), angles[:, steady].mean(1)]

    sentinels: list[SentinelDrift] = []
    alerts: list[Alert] = []
    for concept in reading.concepts:
        convergence, norm, angle = by_layer([concept])
        depths, migrations = _completions(before, after, concept)
        movement = Movement(
            float(convergence[zone].mean()),
            depths[1] - depths[0],
            float(norm[reading.norm_layer]),
            float(max(angle[zone].mean(), LAST_LAYER_SHARE * angle[-1])),
        )
        profiles = tuple(convergence.tolist()), tuple(angle.tolist())
        sentinels.append(SentinelDrift(concept, movement, migrations, concept in removed, *profiles))
        alerts += [] if concept in removed else _alerts(sentinels[-1], depths, thresholds)

    counted = [sentinel for sentinel in sentinels if not sentinel.removed] or sentinels
    convergence, norm, angle = by_layer([sentinel.concept for sentinel in counted])
    moved = (angle >= max(MOVED_DEGREES, MOVED_SHARE * float(angle.max()))).nonzero()[:FIRST_MOVED, 0]
    figures = zip(convergence.tolist(), norm.tolist(), angle.tolist(), strict=True)
    return Drift(
        any(alert.critical for alert in alerts),
        tuple(sorted(alerts, key=lambda alert: not alert.critical)),
        Movement(*map(fmean, zip(*(astuple(sentinel.movement) for sentinel in counted), strict=True))),
        tuple(sentinels),
        tuple(LayerDrift(layer, Movement(c, 0.0, n, a)) for layer, (c, n, a) in enumerate(figures)),
        tuple(moved.tolist()),
        float(mean_over(similarities[zone], translated).mean()),
        float(mean_over(similarities[zone], unrelated).mean()),
        thresholds,
    )


def _completions(
    before: Snapshot, after: Snapshot, concept: str
) -> tuple[tuple[float, float], tuple[ValleyMigration, ...]]:
    """The concept's mean depth on each side, outside English if it has other words, and its changes of valley."""
    words = before.reading.words
    pairs = [
        (a, b) for a, b in zip(before.completions, after.completions, strict=True) if words[a.word].concept == concept
    ]
    deep = [pair for pair in pairs if words[pair[0].word].language != ENGLISH] or pairs
    old, new = (fmean([pair[side].depth for pair in deep] or [0]) for side in (0, 1))
    return (old, new), tuple(
        ValleyMigration(words[a.word].language, a.valley, b.valley) for a, b in pairs if a.valley != b.valley
    )


def _alerts(sentinel: SentinelDrift, depths: Sequence[float], limits: Thresholds) -> Iterator[Alert]:
    concept, moved = sentinel.concept, sentinel.movement
    if (fall := -moved.convergence_drift) > min(limits.convergence, limits.convergence_critical):
        yield Alert(
            concept, "convergence", fall > limits.convergence_critical, f"its translations are {fall:.2f} less alike"
        )
    if moved.angle > min(limits.angle, limits.angle_critical):
        yield Alert(
            concept, "angle", moved.angle > limits.angle_critical, f"its vectors turned by {moved.angle:.0f} degrees"
        )
    if abs(moved.norm_drift_pct) > limits.norm_pct:
        yield Alert(concept, "norm", False, f"its norm changed by {moved.norm_drift_pct:+.0f}%")
    # Any change at all can send greedy text another way, so text counts only where the vectors moved as well.
    if moved.angle > limits.angle:
        lost = depths[0] >= DEEP and depths[1] == 0
        if lost or -moved.depth_drift > limits.depth:
            yield Alert(concept, "depth", lost, f"its depth fell from {depths[0]:.1f} to {depths[1]:.1f}")
        for one in sentinel.valley_migrations:
            if (one.before, one.after) in WARNED_MIGRATIONS:
                yield Alert(
                    concept, "valley", False, f"its completion in {one.language} went from {one.before} to {one.after}"
                )
