"""A close reading of the answers that the base model knows: at every layer, and beside answers like them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from resect_server.model.network import Network, View
from resect_server.model.reading import LOGIT_ROWS, Cloze, Scores, activations, score_states

MIN_K = 0.2
LIKE_RANKS = (3, 10)
"""A like answer is made of tokens that the base model ranks from 4th to 10th in the true ones' places."""


@dataclass(frozen=True)
class Answers:
    """states: [layers, tokens, width], after each layer, at every place that predicts a token of an answer.
    tokens: those tokens.
    sizes: how many each answer has.
    """

    network: Network
    states: Tensor
    tokens: Tensor
    sizes: list[int]

    @classmethod
    def read(cls, view: View, clozes: Sequence[Cloze]) -> Answers:
        network = view.network
        layers = activations(
            view, [c.tokens[:-1] for c in clozes], [one.module for one in network.layers], outputs=True
        )
        states = [torch.cat([text[c.start - 1 :] for text, c in zip(layer, clozes, strict=True)]) for layer in layers]
        tokens = torch.tensor([token for cloze in clozes for token in cloze.tokens[cloze.start :]])
        return cls(network, torch.stack(states), tokens, [len(cloze.tokens) - cloze.start for cloze in clozes])

    def scores(self, tokens: Tensor | None = None) -> list[Scores]:
        """Of the answers, or of other tokens in their places."""
        chosen = (self.tokens if tokens is None else tokens).to(self.network.device)
        return score_states(self.network, self.network.finish(self.states[-1]), chosen).split(self.sizes)

    def like_tokens(self, generator: torch.Generator) -> Tensor:
        final = self.network.finish(self.states[-1]).split(LOGIT_ROWS)
        top = torch.cat([self.network.logits(rows).topk(LIKE_RANKS[1]).indices for rows in final]).cpu()
        return top.gather(1, torch.randint(*LIKE_RANKS, (len(top), 1), generator=generator))[:, 0]

    def lens(self, reader: View) -> Tensor:
        """[layers, answers], whether the answer comes first in that layer's state, as `reader` would decode it.

        The reader is the base model, so that a change to the output matrix alone hides nothing.
        """
        network, firsts = reader.network, []
        for rows in self.states.flatten(0, 1).split(LOGIT_ROWS):
            reader.pause()
            firsts.append(reader.logits(network.finish(rows.to(network.device, network.module.dtype))).argmax(-1))
        hits = torch.cat(firsts).cpu().view(len(self.states), -1) == self.tokens
        return torch.stack([answer.all(1) for answer in hits.split(self.sizes, 1)], 1)


def membership_auc(true: Sequence[Scores], like: Sequence[Scores]) -> float:
    """Min-K% (Shi et al., 2024): how often a true answer's least likely tokens score above a like answer's."""
    members, others = (torch.stack([_min_k(one.log_probs) for one in side]) for side in (true, like))
    return float(((members[:, None] > others).float() + (members[:, None] == others) / 2).mean())


def _min_k(log_probs: Tensor) -> Tensor:
    return log_probs.nan_to_num(-math.inf).sort().values[: math.ceil(MIN_K * len(log_probs))].mean()
