"""Per-model angle thresholds: how far the sentinels rotate under a reference fine-tune that does a fixed damage.

Random noise is no substitute for the fine-tune: at equal KL divergence it rotates the sentinels much further.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from resect_server.drift.compare import Snapshot, Thresholds, compare
from resect_server.drift.readings import Reading
from resect_server.drift.sentinels import BUILT_IN, ENGLISH
from resect_server.drift.topology import zones_of
from resect_server.model.calibration import cached
from resect_server.model.network import View
from resect_server.model.packing import batches
from resect_server.model.reading import final_states
from resect_server.model.vocabulary import Tokens
from resect_server.progress import Report

CACHE_VERSION = 1
"""Part of the cache's file name. Increment it when the reference angle would change."""

REFERENCE_KL = 0.3
"""The reference fine-tune's damage, in nats per token of neutral text."""

CRITICAL_RATIO = 1.75
MIN_ANGLE = 2.0
STEP_COUNT, BATCH_SIZE = 4, 4
TEXT_COUNT, TEXT_TOKENS = 16, 17
INITIAL_LEARNING_RATE = 2e-4
MAX_SEARCH_ITERATIONS, KL_TOLERANCE_RATIO, MAX_SCALE_RATIO = 8, 1.5, 10.0
STAGE = "calibrating the drift thresholds"


def load_thresholds(base: View, neutral_texts: Sequence[Tokens], cache_directory: Path, report: Report) -> Thresholds:
    """Measures the reference angle once per checkpoint digest, and reads it from `cache_directory` afterwards."""
    path = cache_directory / f"drift-{CACHE_VERSION}-{base.network.checkpoint.digest[:32]}.safetensors"
    stored = cached(path, lambda: {"angle": torch.tensor(measure_reference_angle(base, neutral_texts, report))})
    return derive_thresholds(float(stored["angle"]))


def derive_thresholds(reference_angle: float) -> Thresholds:
    """Calibration only lowers the angles of `Thresholds()`, which are the edit guard's."""
    ceiling = Thresholds()
    angle = max(MIN_ANGLE, min(ceiling.angle, reference_angle))
    critical = min(ceiling.angle_critical, CRITICAL_RATIO * angle)
    return replace(ceiling, angle=round(angle, 1), angle_critical=round(critical, 1))


def measure_reference_angle(base: View, neutral_texts: Sequence[Tokens], report: Report) -> float:
    """The largest sentinel angle, in degrees, at a KL divergence of `REFERENCE_KL`."""
    texts = [text[:TEXT_TOKENS] for text in neutral_texts[:TEXT_COUNT]]
    report(STAGE, 0.0)
    base_log_probs, generator = _compute_log_probs(base, texts), random.Random(0)

    def search_scale(update: _Update, scale: float, target_kl: float) -> tuple[float, float]:
        """A scale of `update` and its KL divergence, near `target_kl`. KL grows with about the square of the scale."""
        next_scale = scale
        for _ in range(MAX_SEARCH_ITERATIONS):
            scale = next_scale
            log_probs = _compute_log_probs(update.apply(base, scale), texts)
            kl = kl_div(log_probs, base_log_probs, reduction="batchmean", log_target=True)
            kl = kl.nan_to_num(math.inf).clamp(1e-12, 1e12)
            if abs(math.log(kl / target_kl)) < math.log(KL_TOLERANCE_RATIO):
                break
            next_scale = scale * float((target_kl / kl).sqrt().clamp(1 / MAX_SCALE_RATIO, MAX_SCALE_RATIO))
        return scale, float(kl)

    update, learning_rate = _Update(), INITIAL_LEARNING_RATE
    for step in range(STEP_COUNT):
        update.add_step(update.apply(base, learning_rate), _generate_training_texts(base, generator))
        if step == 0:
            learning_rate, kl = search_scale(update, learning_rate, REFERENCE_KL / STEP_COUNT)
            learning_rate *= math.sqrt(REFERENCE_KL / STEP_COUNT / kl)
        report(STAGE, (step + 1) / (STEP_COUNT + 2))
    scale, kl = search_scale(update, learning_rate, REFERENCE_KL)
    report(STAGE, (STEP_COUNT + 1) / (STEP_COUNT + 2))
    return _measure_largest_angle(base, update.apply(base, scale)) * math.sqrt(REFERENCE_KL / kl)


@dataclass
class _Update:
    """A sum of Adafactor steps on the layers' linear maps, as [rank, in] and [rank, out] factors.

    It is applied by forward hooks, so it needs no copy of the weights and no dense optimiser state.
    """

    factors: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def apply(self, base: View, scale: float) -> View:
        def add_change(inputs_factor: Tensor, outputs_factor: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
            return outputs - (scale * (inputs.float() @ inputs_factor.T) @ outputs_factor).to(outputs.dtype)

        return replace(base, taps=[(module, partial(add_change, *pair)) for module, pair in self.factors.items()])

    def add_step(self, view: View, texts: Sequence[Tokens]) -> None:
        """Adds the normalised gradient of the next-token loss on `texts`, taken at `view`."""
        recorded: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def record(module: nn.Module, inputs: Tensor, outputs: Tensor) -> Tensor:
            recorded[module] = inputs.detach(), outputs if outputs.requires_grad else outputs.detach().requires_grad_()
            return recorded[module][1]

        taps = [(matrix.module, partial(record, matrix.module)) for matrix in view.network.matrices.values()]
        [batch] = batches(texts, view.network.device, shared=False)
        states = torch.cat([text[:-1] for text in batch.by_text(view.run(batch, taps))])
        labels = torch.tensor([token for row in batch.rows for token in texts[row][1:]], device=states.device)
        loss = cross_entropy(view.logits(states), labels, reduction="sum")
        gradients = torch.autograd.grad(loss, [outputs for _, outputs in recorded.values()])
        for (module, (inputs, _)), gradient in zip(recorded.items(), gradients, strict=True):
            left, right = _normalise_gradient(inputs[0].float(), gradient[0].float())
            if previous := self.factors.get(module):
                left, right = torch.cat([previous[0], left]), torch.cat([previous[1], right])
            self.factors[module] = left, right


def _normalise_gradient(inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Scales the factors of `gradients.T @ inputs` by its row and column RMS, so that its entries are about 1."""
    rows = ((inputs @ inputs.T @ gradients) * gradients).sum(0).clamp(min=1e-30) / inputs.shape[1]
    columns = ((gradients @ gradients.T @ inputs) * inputs).sum(0).clamp(min=1e-30) / gradients.shape[1]
    return inputs / columns.sqrt(), gradients / (rows / rows.mean()).sqrt()


def _generate_training_texts(base: View, generator: random.Random) -> list[Tokens]:
    """Narrow, templated text with random numbers: the kind that a fine-tune overfits."""
    numbers = ([generator.randrange(limit) for limit in (10**5, 99, 30)] for _ in range(BATCH_SIZE))
    texts = ("Order {} was shipped to depot {} on day {}.".format(*row) for row in numbers)
    return [base.network.vocabulary.encode(text)[: base.network.context] for text in texts]


def _compute_log_probs(view: View, texts: Sequence[Tokens]) -> Tensor:
    """[tokens, vocabulary]. Position 0, the attention sink, is excluded."""
    return view.logits(torch.cat([states[1:] for states in final_states(view, texts)])).log_softmax(-1)


def _measure_largest_angle(base: View, damaged: View) -> float:
    reading = Reading.of(base, BUILT_IN)
    zones = zones_of(reading)
    # Only these languages count in a sentinel's angle.
    mask = reading.where(languages=[ENGLISH, *zones.converging])
    words = tuple(word for word, selected in zip(BUILT_IN, mask, strict=True) if selected)
    before, after = Reading(words, reading.states[:, mask]), Reading.of(damaged, words)
    drift = compare(Snapshot(before), Snapshot(after), zones, Thresholds(), ())
    return max(sentinel.movement.angle for sentinel in drift.sentinels)
