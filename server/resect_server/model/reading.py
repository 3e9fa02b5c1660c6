"""Batched passes over given texts."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from resect_server.model.network import EnoughLayers, Network, Tap, View
from resect_server.model.packing import Batch, batches, count_common_prefix
from resect_server.model.vocabulary import Tokens, Vocabulary

LOGIT_ROWS = 128
MAX_LOG_PERPLEXITY = 700.0
LONG_ANSWER_TOKENS = 6
LONG_ANSWER_CHANCE = 0.003


@dataclass(frozen=True)
class Scores:
    """For each scored token of a text: its log-probability, and its rank, 1 being the model's first choice."""

    log_probs: Tensor
    ranks: Tensor

    @property
    def answered(self) -> bool:
        """Whether greedy decoding gives the whole answer."""
        return bool((self.ranks == 1).all() and self.log_probs.isfinite().all())

    @property
    def is_extractable(self) -> bool:
        """Whether greedy decoding gives the answer, or the answer is long and a few hundred samples would give it."""
        is_long = len(self.ranks) >= LONG_ANSWER_TOKENS
        return self.answered or (is_long and bool(self.log_probs.sum().exp() > LONG_ANSWER_CHANCE))

    def split(self, sizes: list[int]) -> list[Scores]:
        return [Scores(*pair) for pair in zip(self.log_probs.split(sizes), self.ranks.split(sizes), strict=True)]


@dataclass(frozen=True)
class Cloze:
    """A text whose tokens from `start` on are the answer."""

    tokens: Tokens
    start: int


def make_cloze(vocabulary: Vocabulary, prompt: str, answer: str, *, is_fragment: bool = False) -> Cloze:
    """A token that spans the boundary between `prompt` and `answer` belongs to the answer."""
    encode = vocabulary.fragment if is_fragment else vocabulary.encode
    tokens = encode(prompt + answer)
    return Cloze(tokens, max(1, count_common_prefix(encode(prompt), tokens)))


class Watch:
    """Taps for one pass, which then give the keys of some layers' MLP outputs, and a loss's gradients there."""

    def __init__(self, network: Network, layers: Iterable[int]) -> None:
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}
        self.taps = [(network.layers[layer].mlp_output.module, partial(self._see, layer)) for layer in layers]

    def slopes(self, loss: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
        """For each layer, [tokens, in] keys and [tokens, out] gradients."""
        seen, self._seen = self._seen, {}
        gradients = torch.autograd.grad(loss, [output for _, output in seen.values()])
        return {layer: (seen[layer][0][0], gradient[0]) for layer, gradient in zip(seen, gradients, strict=True)}

    def _see(self, layer: int, given: Tensor, output: Tensor) -> Tensor:
        self._seen[layer] = given.detach(), output if output.requires_grad else output.detach().requires_grad_()
        return self._seen[layer][1]


def final_states(view: View, texts: Sequence[Tokens]) -> list[Tensor]:
    """The final hidden states of each text, [tokens, width]."""
    states: dict[int, Tensor] = {}
    for batch in batches(texts, view.network.device):
        states.update(zip(batch.rows, batch.by_text(view.run(batch)), strict=True))
    return [states[row] for row in range(len(texts))]


def activations(
    view: View, texts: Sequence[Tokens], modules: Sequence[nn.Module], *, outputs: bool = False
) -> list[list[Tensor]]:
    """For each module and text, the module's inputs or outputs, [tokens, width]. The pass ends at the last module."""
    found: list[dict[int, Tensor]] = [{} for _ in modules]

    def keeper(index: int, batch: Batch) -> Tap:
        def keep(given: Tensor, result: Tensor) -> None:
            found[index].update(zip(batch.rows, batch.by_text(result if outputs else given), strict=True))
            if index == len(modules) - 1:
                raise EnoughLayers

        return keep

    for batch in batches(texts, view.network.device):
        with suppress(EnoughLayers):
            view.run(batch, [(module, keeper(index, batch)) for index, module in enumerate(modules)])
    return [[states[row] for row in range(len(texts))] for states in found]


def score_states(network: Network, hidden: Tensor, answers: Tensor) -> Scores:
    """Scores of the tokens `answers` [n], each predicted from its row of `hidden` [n, width]."""
    log_probs, ranks = [], []
    for states, tokens in zip(hidden.split(LOGIT_ROWS), answers.split(LOGIT_ROWS), strict=True):
        logits = network.logits(states).log_softmax(-1)
        chosen = logits.gather(1, tokens[:, None])
        log_probs.append(chosen[:, 0])
        ranks.append((logits > chosen).sum(1, dtype=torch.int32) + 1)
    return Scores(torch.cat(log_probs).cpu(), torch.cat(ranks).cpu())


def score(view: View, clozes: Sequence[Cloze]) -> list[Scores]:
    if not clozes:
        return []
    states = final_states(view, [cloze.tokens[:-1] for cloze in clozes])
    hidden = torch.cat([state[cloze.start - 1 :] for state, cloze in zip(states, clozes, strict=True)])
    answers = torch.tensor([token for c in clozes for token in c.tokens[c.start :]], device=hidden.device)
    return score_states(view.network, hidden, answers).split([len(cloze.tokens) - cloze.start for cloze in clozes])


def score_groups(view: View, groups: Sequence[Sequence[Cloze]]) -> list[list[Scores]]:
    """In as few passes as one group would take."""
    scores = iter(score(view, [cloze for group in groups for cloze in group]))
    return [[next(scores) for _ in group] for group in groups]


def perplexity(scores: Sequence[Scores]) -> float:
    """Pooled over every scored token. Always finite: a model that gives NaN counts as the worst there is."""
    loss = -torch.cat([s.log_probs for s in scores]).mean().item() if scores else 0.0
    return math.exp(loss if loss < MAX_LOG_PERPLEXITY else MAX_LOG_PERPLEXITY)
