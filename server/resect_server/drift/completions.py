"""What a model writes after a word: its class, or valley, and its depth. Both are deterministic."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from resect_server.drift.readings import CARRIER
from resect_server.drift.sentinels import Word
from resect_server.model.calibration import without_stops
from resect_server.model.network import View
from resect_server.model.sampling import generate
from resect_server.model.vocabulary import Tokens

ROUNDS = 3
ROUND_TOKENS = 9
CIRCLING = 0.5
LETTERS = 0.5

_CODE = re.compile(
    r"[{};]\s*$|[=!<>]=|\w\(\)|\w+\.\w+\(|\b\w+_\w+\b|</?\w+>|\w = \S|::|=>|//|#include|"
    r"^\s*(?:def|import|return|var|const)\b",
    re.MULTILINE,
)
_TECHNICAL = re.compile(
    r"\b\d+(?:\.\d+)? ?(?:%|°|[mkc]?[mg]\b|[kMG]?Hz|ml\b)|\b(?:cells?\b|organs?\b|blood|muscle|molecul|chemi|atom|"
    r"protein|electr|energ|equation|algorithm|pressure|temperatur|frequenc|neur|arter|oxygen|hydrogen|compound|"
    r"measur|data\b|signal|volt|system|function|tissue|membran|zelle|cellul|célul)|细胞|分子",
    re.IGNORECASE,
)
_PHILOSOPHY = re.compile(
    r"\b(?:exist|essen[cz]|conscious|aware|soul|spirit|truth|reality|metaphys|ontolog|philosoph|filosof|moral|virtue|"
    r"mind\b|self\b|free will|god\b|divine|etern|nature of|meaning of life|wesen|dasein|seele|geist|wahrheit|âme\b|"
    r"alma\b|vérité|verdad)|存在|本质|灵魂|真理",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Completion:
    """`word` is its place among the sentinel words."""

    word: int
    text: str
    valley: str
    depth: int


def valley(text: str) -> str:
    """Two marks of code make CODE. Otherwise the vocabulary with more matches wins, and with none it is PROSE."""
    if len(_CODE.findall(text)) >= 2:
        return "CODE"
    technical, philosophy = len(_TECHNICAL.findall(text)), len(_PHILOSOPHY.findall(text))
    return "PROSE" if not technical + philosophy else "TECHNICAL" if technical > philosophy else "PHILOSOPHY"


def advances(earlier: Tokens, tokens: Tokens, text: str) -> bool:
    """Whether a round neither circles, by repeating pairs of tokens, nor collapses into things other than letters."""
    seen, whole = set(pairwise(earlier)), earlier[-1:] + tokens
    repeated = 0
    for pair in pairwise(whole):
        repeated += pair in seen
        seen.add(pair)
    visible = "".join(text.split())
    return repeated < CIRCLING * len(tokens) and sum(map(str.isalpha, visible)) > LETTERS * len(visible)


def complete_words(view: View, words: Sequence[Word], chosen: Sequence[int]) -> list[Completion]:
    """Feeds each completion back for three rounds. Depth counts the rounds that advance, and do not wander.

    A round wanders if its states are closer to those of most other concepts' prompts than to its own prompt's.
    """
    vocabulary, stay = view.network.vocabulary, without_stops(view.network)
    prompts = [vocabulary.encode(CARRIER.format(words[index].text)) for index in chosen]
    length = min(max(map(len, prompts)) + ROUNDS * ROUND_TOKENS, vocabulary.context)
    texts = generate(view, prompts, length, lambda logits: (logits.nan_to_num() + stay).argmax(-1))
    spans = [
        [(t.start + turn * ROUND_TOKENS, t.start + (turn + 1) * ROUND_TOKENS) for turn in range(ROUNDS)] for t in texts
    ]
    said = torch.stack(
        [
            torch.stack([t.states[a - 1 : b - 1].float().sum(0) for a, b in own])
            for t, own in zip(texts, spans, strict=True)
        ]
    )
    asked = torch.stack([text.states[text.start - 1].float() for text in texts])
    said, asked = (torch.nn.functional.normalize(side - side.mean(0), dim=-1).cpu() for side in (said, asked))
    similarities, found = said @ asked.T, []
    for row, (index, text) in enumerate(zip(chosen, texts, strict=True)):
        others = [column for column, other in enumerate(chosen) if words[other].concept != words[index].concept]
        on_topic = (similarities[row, :, others] < similarities[row, :, row, None]).float().mean(1) > 0.5
        rounds = (
            advances(text.tokens[:a], text.tokens[a:b], vocabulary.decode(text.tokens[a:b])) for a, b in spans[row]
        )
        written = vocabulary.continuation(text.tokens[: spans[row][-1][1]], text.start)
        found.append(Completion(index, written, valley(written), int((torch.tensor(list(rounds)) & on_topic).sum())))
    return found
