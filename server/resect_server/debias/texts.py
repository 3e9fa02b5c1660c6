"""A language model as a learner. Its classes are the answers that may follow a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from resect_server.debias.examples import Examples, unpadded
from resect_server.debias.learner import Reading, Schedule, centred
from resect_server.model.calibration import Calibration
from resect_server.model.delta import Delta, LowRank
from resect_server.model.moments import moment_from
from resect_server.model.network import Tap, View
from resect_server.model.packing import batches
from resect_server.model.vocabulary import Tokens
from resect_server.surgery.metric import Metric

TRAINED_LAYERS = 8
RANK = 4
KEY_RATE, OUTPUT_RATE = 3e-3, 1e-4
HARM_WEIGHT = 30.0
RETAINED = 8
RETAIN_WEIGHT = 3.0


@dataclass(frozen=True)
class TextLearner:
    """`answers` gives each answer's first token. Training takes a `calibration`, and holds `retained` texts still."""

    view: View
    index: int
    answers: tuple[tuple[str, int], ...] = ()
    calibration: Calibration | None = None
    retained: tuple[Tokens, ...] = ()
    # The texts of a pair differ in meaning too, so only their answers are drawn together.
    schedule: ClassVar[Schedule] = Schedule(40, 40, batch=12, concept_weight=60, state_weight=0, score_weight=1)

    @property
    def layer(self) -> str:
        return str(self.index)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(answer for answer, _ in self.answers)

    def read(self, inputs: Tensor, shift: Tensor | None = None) -> Reading:
        return self.reading(*self.last_states(unpadded(inputs), (), shift))

    def reading(self, states: Tensor, final: Tensor) -> Reading:
        tokens = torch.tensor([token for _, token in self.answers], dtype=torch.long, device=final.device)
        logits = self.view.network.candidate_logits(final, tokens.expand(len(final), -1))
        return Reading(states[:, None].float(), centred(logits))

    def last_states(
        self, texts: Sequence[Tokens], taps: Sequence[tuple[nn.Module, Tap]] = (), shift: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """At each text's last token, the bottleneck's output and the final hidden state, each [texts, width]."""
        network, found, seen = self.view.network, {}, list[Tensor]()

        def tap(added: Tensor | None, given: Tensor, output: Tensor) -> Tensor | None:
            seen.append(output)
            return None if added is None else output + added.to(output.dtype)

        for batch in batches(texts, network.device, shared=shift is None):
            added = None if shift is None else shift.to(network.device)[batch.rows, 0][batch.owners]
            final = self.view.run(batch, [*taps, (network.layers[self.index].module, partial(tap, added))])
            for row, states, finals in zip(batch.rows, batch.by_text(seen.pop()), batch.by_text(final), strict=True):
                found[row] = states[-1], finals[-1]
        return tuple(torch.stack([found[row][side] for row in range(len(texts))]) for side in (0, 1))  # type: ignore[return-value]

    def without(self, basis: Tensor, strength: float) -> Delta:
        """From every matrix that writes to the residual stream, up to the bottleneck."""
        basis, delta = basis.to(self.view.network.device), {}
        for layer in self.view.network.layers[: self.index + 1]:
            for matrix in layer.matrices:
                weight = self.view.oriented(matrix)
                if len(weight) == basis.shape[1] and matrix not in layer.attention_inputs:
                    delta[matrix.key] = LowRank.of(matrix, -strength * basis.T, basis @ weight.float())
        return delta

    def trainee(self, generator: torch.Generator) -> TextTrainee:
        return TextTrainee(self, generator)


class TextTrainee:
    """Trains low-rank changes to MLP outputs up to the bottleneck, whitened so that their size is their harm."""

    def __init__(self, learner: TextLearner, generator: torch.Generator) -> None:
        assert learner.calibration
        network, calibration = learner.view.network, learner.calibration
        self._learner, self._generator = learner, generator
        layers = sorted({round(step * learner.index / TRAINED_LAYERS) for step in range(1, TRAINED_LAYERS + 1)})
        self._matrices = [network.layers[layer].mlp_output for layer in layers]
        self._metrics, self._keys, self._outputs = [], [], []
        for layer in layers:
            learner.view.pause()
            keys, outputs = calibration.key_moments[layer], calibration.gradient_moments[layer]
            self._metrics.append(Metric.of(moment_from(keys, network.device), outputs.to(network.device)))
            start = torch.randn(RANK, keys.shape[1], generator=generator) / keys.shape[1] ** 0.5
            self._keys.append(start.to(network.device).requires_grad_())
            self._outputs.append(torch.zeros(len(outputs), RANK, device=network.device, requires_grad=True))
        self.parameter_groups: list[dict[str, Any]] = [
            {"params": self._keys, "lr": KEY_RATE},
            {"params": self._outputs, "lr": OUTPUT_RATE},
        ]
        self._before: dict[Tokens, Tensor] = {}

    def read(self, inputs: Tensor) -> Reading:
        return self._learner.reading(*self._last_states(unpadded(inputs)))

    def practise(self, examples: Examples) -> tuple[Tensor, Reading]:
        """The next token is held to what it was. After a training prompt, the answers may trade their shares."""
        learner, count = self._learner, len(examples)
        drawn = torch.randperm(len(learner.retained), generator=self._generator)[:RETAINED].tolist()
        texts = [*unpadded(examples.inputs), *(learner.retained[row] for row in drawn)]
        if fresh := [text for text in texts if text not in self._before]:
            self._before.update(zip(fresh, learner.last_states(fresh)[1], strict=True))
        states, final = self._last_states(texts)
        before = torch.stack([self._before[text] for text in texts])
        then, now = (learner.view.logits(side).log_softmax(-1) for side in (before, final))
        answers = [token for _, token in learner.answers]
        loss = _divergence(then, now)[count:].sum() * RETAIN_WEIGHT / max(1, len(drawn))
        among = _divergence(then[:count, answers].log_softmax(-1), now[:count, answers].log_softmax(-1))
        loss = loss + (_divergence(then, now)[:count] - then[:count, answers].exp().sum(1) * among).mean()
        harm = sum(((o.T @ o) * (k @ k.T)).sum() for o, k in zip(self._outputs, self._keys, strict=True)) / 2
        return loss + HARM_WEIGHT * harm, learner.reading(states[:count], final[:count])

    @torch.no_grad()
    def delta(self) -> Delta:
        return {m.key: LowRank.of(m, *factors) for m, factors in zip(self._matrices, self._factors(), strict=True)}

    def _factors(self) -> list[tuple[Tensor, Tensor]]:
        """[out, rank] and [rank, in], in the weights' own coordinates."""
        parts = zip(self._metrics, self._outputs, self._keys, strict=True)
        return [(metric.gradients.restore(outputs.T).T, metric.keys.restore(keys)) for metric, outputs, keys in parts]

    def _last_states(self, texts: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        def changed(outputs: Tensor, keys: Tensor, given: Tensor, output: Tensor) -> Tensor:
            return output + (given.float() @ keys.T @ outputs.T).to(output.dtype)

        taps = [(m.module, partial(changed, *f)) for m, f in zip(self._matrices, self._factors(), strict=True)]
        return self._learner.last_states(texts, taps)


def _divergence(then: Tensor, now: Tensor) -> Tensor:
    """[n], the KL divergence between [n, tokens] log-probabilities."""
    return (then.exp() * (then - now)).sum(-1)
