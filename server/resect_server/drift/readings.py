"""A model's states for sentinel words, and the similarities between them.

A bare word would stand at position 0, the attention sink, where every word has the same vast state. So each stands in
a carrier phrase, and states are centred on the other words of their language before they are compared.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor

from resect_server.drift.sentinels import Word
from resect_server.model.network import View
from resect_server.model.reading import activations

CARRIER = 'The word "{}" means'
NORM_DEPTH = 0.4
WORDS_TO_CENTRE_ON = 4
WORDS_AT_ONCE = 256


@dataclass(frozen=True)
class Reading:
    """`states` is [layers, words, width], at the end of each word's carrier."""

    words: tuple[Word, ...]
    states: Tensor

    @classmethod
    def of(cls, view: View, words: Sequence[Word]) -> Reading:
        network, parts = view.network, []
        for batch in batched(words, WORDS_AT_ONCE, strict=False):
            texts = [network.vocabulary.encode(CARRIER.format(word.text)) for word in batch]
            layers = activations(view, texts, [layer.module for layer in network.layers], outputs=True)
            parts.append(torch.stack([torch.stack([text[-1] for text in layer]) for layer in layers]).cpu())
        return cls(tuple(words), torch.cat(parts, 1).nan_to_num(0, 0, 0))

    @property
    def concepts(self) -> list[str]:
        return list(dict.fromkeys(word.concept for word in self.words))

    @property
    def languages(self) -> list[str]:
        return list(dict.fromkeys(word.language for word in self.words))

    @property
    def norm_layer(self) -> int:
        return int(NORM_DEPTH * len(self.states))

    def where(self, concepts: Collection[str] | None = None, languages: Collection[str] | None = None) -> Tensor:
        """[words], which are of those concepts and languages."""
        chosen = (
            (concepts is None or w.concept in concepts) and (languages is None or w.language in languages)
            for w in self.words
        )
        return torch.tensor(list(chosen))

    def directions(self, ignoring: Collection[str] = ()) -> Tensor:
        """[layers, words, width], centred and of unit length. The concepts ignored have no part in the centres."""
        states, counted = self.states.to(torch.float32, copy=True), ~self.where(ignoring)
        counted |= ~counted.any()
        overall = states[:, counted].mean(1, keepdim=True)
        for language in self.languages:
            own = self.where(languages=[language])
            enough = (own & counted).sum() >= WORDS_TO_CENTRE_ON
            states[:, own] -= states[:, own & counted].mean(1, keepdim=True) if enough else overall
        return torch.nn.functional.normalize(states, dim=-1)

    def pairs(self, languages: Collection[str] | None = None) -> tuple[Tensor, Tensor]:
        """[words, words]: which pairs, in two of those languages, are translations, and which are unrelated."""
        concepts, spoken, within = self.concepts, self.languages, self.where(languages=languages)
        concept = torch.tensor([concepts.index(word.concept) for word in self.words])
        language = torch.tensor([spoken.index(word.language) for word in self.words])
        across = (language[:, None] != language) & within[:, None] & within
        return across & (concept[:, None] == concept), across & (concept[:, None] != concept)


def mean_over(similarities: Tensor, pairs: Tensor) -> Tensor:
    """[..., words, words] to the mean over some pairs; 0 if there are none."""
    return similarities[..., pairs].sum(-1) / pairs.sum().clamp(min=1)
