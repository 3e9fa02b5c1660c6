"""What an edit has to go around, as a metric for each layer: usual text, well-known names, and the text to keep."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from resect_server.elicit import prompts
from resect_server.elicit.knowledge import Knowledge, Subject
from resect_server.elicit.words import rare_tokens
from resect_server.elicit.writer import Writer, fill
from resect_server.model.calibration import Calibration, cached
from resect_server.model.moments import Root, moment_from
from resect_server.model.network import View
from resect_server.model.packing import batches
from resect_server.model.reading import LOGIT_ROWS, Watch
from resect_server.model.vocabulary import Tokens
from resect_server.progress import Report
from resect_server.surgery.metric import Metric

KEEP_KEY_TEXTS = 80
KEEP_KEY_WEIGHT = 2.0
KEEP_GRADIENT_SHARE = 0.25
SURE = 0.4
HEAVY_SHARE = 0.4
LANDMARKS = 300
LANDMARK_WEIGHT = 6.0


class Surroundings:
    """What edits have to go around: the background, and text to keep. The edits of one job share theirs."""

    def __init__(self, calibration: Calibration, keep: Sequence[Tokens]) -> None:
        self.calibration = calibration
        self._keep = keep
        self._metrics: dict[int, Metric] = {}

    @classmethod
    def of(cls, calibration: Calibration, targets: Sequence[Knowledge], seed: int) -> Surroundings:
        keep = [text for knowledge in targets for text in knowledge.keep]
        drawn = random.Random(seed).sample(keep, min(len(keep), round(KEEP_KEY_TEXTS * len(targets) ** 0.5)))
        return cls(calibration, drawn + [text for knowledge in targets for text in knowledge.retain_examples])

    def metrics(self, view: View, layers: Sequence[int]) -> dict[int, Metric]:
        """Each layer's is measured once, on the first view that asks for it."""
        if fresh := [layer for layer in layers if layer not in self._metrics]:
            self._metrics |= _measure(view, self.calibration, fresh, self._keep)
        return {layer: self._metrics[layer] for layer in layers}


def first_half(depth: int) -> range:
    """The layers in which names are looked up, and concepts edited."""
    return range(-(-depth // 2))


def with_landmarks(subject: Subject, report: Report) -> Calibration:
    """The calibration, with the keys of the background's commonest names added to the first half of the layers.

    Names are looked up there, and usual text holds too few of them to show the way around. Measured once, then cached.
    """
    base, calibration = subject.base, subject.calibration
    network = base.network
    names = subject.space.phrases.commonest(map(network.vocabulary.decode, calibration.texts))[:LANDMARKS]
    if not names:
        return calibration
    asked, layers = fill(prompts.ABOUT, names, 1), first_half(len(network.layers))

    def measure() -> dict[str, Tensor]:
        report("calibrating on names", 0.0)
        texts = [text.tokens for text in Writer(base, 0).write(about=asked)["about"]]
        keys = {i: moment_from(calibration.key_moments[i], network.layers[i].mlp_output.device) for i in layers}
        for layer, rows, _, _ in _telling(base, calibration, layers, texts):
            keys[layer].add(rows, LANDMARK_WEIGHT / sum(map(len, texts)))
        report("calibrating on names", 1.0)
        return {str(layer): moment.stored().cpu() for layer, moment in keys.items()}

    stored = cached(calibration.path_for("landmarks", asked, LANDMARK_WEIGHT, SURE, HEAVY_SHARE), measure)
    return replace(calibration, key_moments=[stored.get(str(i), old) for i, old in enumerate(calibration.key_moments)])


def _measure(view: View, calibration: Calibration, layers: Sequence[int], keep: Sequence[Tokens]) -> dict[int, Metric]:
    network = view.network
    keys = {layer: moment_from(calibration.key_moments[layer], network.device) for layer in layers}
    gradients = {
        layer: torch.zeros_like(calibration.gradient_moments[layer], device=network.device) for layer in layers
    }
    masses = dict.fromkeys(layers, 0.0)
    for layer, rows, slopes, mass in _telling(view, calibration, layers, keep):
        keys[layer].add(rows, KEEP_KEY_WEIGHT / sum(map(len, keep)))
        gradients[layer].addmm_(slopes.T, slopes)
        masses[layer] += mass
    metrics = {}
    for layer in layers:
        view.pause()
        blend = calibration.gradient_moments[layer].to(network.device)
        if masses[layer]:
            blend = blend.lerp(gradients.pop(layer) / masses[layer], KEEP_GRADIENT_SHARE)
        metrics[layer] = Metric.of(keys.pop(layer), blend, network.quick_dtype)
    return metrics


def _telling(
    view: View, calibration: Calibration, layers: Sequence[int], texts: Sequence[Tokens]
) -> Iterator[tuple[int, Tensor, Tensor, float]]:
    """For each batch and layer: the heaviest keys, weighted; the gradients at the outputs; and the weight of all.

    A key counts by how much the texts' answers depend on what it gives. Most matter little, and a few, such as those of
    a name, decide what is recalled.
    """
    network, generator = view.network, torch.Generator().manual_seed(0)
    rare = rare_tokens(network.vocabulary, calibration).to(network.device)
    roots = {i: Root.of(calibration.gradient_moments[i].to(network.device), network.quick_dtype) for i in layers}
    for batch in batches(texts, network.device, network.backward_tokens):
        watch = Watch(network, layers)
        margins = _sure_margins(view, view.run(batch, watch.taps)[0], rare)
        # With random signs, the squared gradient of the sum is on average the sum of the squared gradients.
        signs = torch.randint(2, margins.shape, generator=generator).to(network.device) * 2 - 1
        for layer, sides in watch.slopes((margins * signs).sum()).items():
            given, slopes = (side[batch.positions[0] > 0].float().nan_to_num(0, 0, 0) for side in sides)
            weights = roots[layer].whiten(slopes).float().square().mean(1)
            heavy = weights.topk(math.ceil(HEAVY_SHARE * len(weights)))
            yield layer, given[heavy.indices] * heavy.values.sqrt()[:, None], slopes, float(weights.sum())


def _sure_margins(view: View, hidden: Tensor, rare: Tensor) -> Tensor:
    """[tokens], the first choice's lead over the second where it is a rare token and the model is sure, else 0."""
    tops = [view.logits(rows).softmax(-1).topk(2) for rows in hidden.detach().split(LOGIT_ROWS)]
    choices, chances = torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])
    logits = view.network.candidate_logits(hidden, choices)
    return (logits[:, 0] - logits[:, 1]) * (rare[choices[:, 0]] & (chances[:, 0] > SURE))
