"""Where translations converge: in which layers, and between which languages. Both are found for each model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from resect_server.drift.readings import Reading, mean_over
from resect_server.drift.sentinels import Word
from resect_server.model.vocabulary import Vocabulary

NEAR_PEAK = 0.8
"""A layer converges if translations stand above the control by this share of the most that they do in any."""

LINKED = 0.5
LEAST_LINK = 0.15
"""Two languages are linked if their similarity is `LINKED` of the closest two's, and at least this."""

LONGEST = 6


@dataclass(frozen=True)
class Language:
    language: str
    similarity: float
    tokens: float


@dataclass(frozen=True)
class LayerTopology:
    layer: int
    similarities: tuple[float, ...]
    translation_similarity: float
    control_similarity: float


@dataclass(frozen=True)
class Cluster:
    languages: tuple[str, ...]


@dataclass(frozen=True)
class TokenCount:
    tokens: int
    words: int
    norm: float
    isolation: float
    valleys: Mapping[str, int]


@dataclass(frozen=True)
class Zones:
    """`isolated` comes closest first."""

    layers: tuple[int, ...]
    clusters: tuple[Cluster, ...]
    isolated: tuple[str, ...]

    @property
    def converging(self) -> tuple[str, ...]:
        return self.clusters[0].languages if self.clusters else ()


@dataclass(frozen=True)
class Topology:
    revision: int
    languages: tuple[Language, ...]
    layers: tuple[LayerTopology, ...]
    converging_layers: tuple[int, ...]
    clusters: tuple[Cluster, ...]
    isolated_languages: tuple[str, ...]
    token_counts: tuple[TokenCount, ...]


def zones_of(reading: Reading) -> Zones:
    directions, (translated, unrelated) = reading.directions(), reading.pairs()
    similarities = directions @ directions.mT
    gaps = mean_over(similarities, translated) - mean_over(similarities, unrelated)
    layers = (gaps >= min(gaps.max(), NEAR_PEAK * gaps.max())).nonzero()[:, 0].tolist()
    matrix, languages = _by_language(reading, similarities[layers].mean(0)).fill_diagonal_(0), reading.languages
    reach = (matrix >= max(LEAST_LINK, LINKED * float(matrix.max()))).fill_diagonal_(True).float()
    for _ in range(len(languages).bit_length()):
        reach = (reach @ reach).clamp(max=1)
    groups = dict.fromkeys(tuple(languages[index] for index in row.nonzero()[:, 0].tolist()) for row in reach)
    clusters = tuple(Cluster(group) for group in sorted(groups, key=len, reverse=True) if len(group) > 1)
    closest_first = (languages[index] for index in matrix.sum(1).argsort(descending=True, stable=True).tolist())
    return Zones(
        tuple(layers), clusters, tuple(one for one in closest_first if not clusters or one not in clusters[0].languages)
    )


def closeness(reading: Reading, zones: Zones) -> Tensor:
    """[words], each word's mean similarity to its translations in the converging layers."""
    directions, (translated, _) = reading.directions()[list(zones.layers)], reading.pairs()
    return ((directions @ directions.mT).mean(0) * translated).sum(1) / translated.sum(1).clamp(min=1)


def topology(revision: int, reading: Reading, valleys: Sequence[str], vocabulary: Vocabulary) -> Topology:
    directions, (translated, unrelated), zones = reading.directions(), reading.pairs(), zones_of(reading)
    layers = tuple(
        LayerTopology(
            layer,
            tuple(_by_language(reading, similarities).flatten().tolist()),
            float(mean_over(similarities, translated)),
            float(mean_over(similarities, unrelated)),
        )
        for layer, similarities in enumerate(directions @ directions.mT)
    )
    close, norms = closeness(reading, zones), reading.states[reading.norm_layer].float().norm(dim=-1)
    tokens = torch.tensor([_length(word, vocabulary) for word in reading.words])
    spoken = ((language, reading.where(languages=[language])) for language in reading.languages)
    languages = tuple(
        Language(name, float(close[own].mean()), float(tokens[own].float().mean())) for name, own in spoken
    )
    counts = []
    for count in tokens.clamp(max=LONGEST).unique().tolist():
        own = tokens.clamp(max=LONGEST) == count
        classes = Counter(valley for valley, chosen in zip(valleys, own, strict=True) if chosen)
        counts.append(
            TokenCount(count, int(own.sum()), float(norms[own].mean()), 1 - float(close[own].mean()), classes)
        )
    return Topology(revision, languages, layers, zones.layers, zones.clusters, zones.isolated, tuple(counts))


def _length(word: Word, vocabulary: Vocabulary) -> int:
    return len(vocabulary.fragment(word.text))


def _by_language(reading: Reading, similarities: Tensor) -> Tensor:
    """[words, words] to [languages, languages], over translations."""
    member = torch.stack([reading.where(languages=[language]) for language in reading.languages]).float()
    same = reading.pairs()[0].fill_diagonal_(True).float()
    return member @ (similarities * same) @ member.T / (member @ same @ member.T).clamp(min=1)
