"""One concept across languages: is it grounded, how deep does each language go, and does that carry back to English?"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from resect_server.drift.completions import complete_words
from resect_server.drift.readings import Reading, mean_over
from resect_server.drift.sentinels import BUILT_IN, ENGLISH, Word, with_own
from resect_server.drift.topology import closeness, zones_of
from resect_server.model.network import View
from resect_server.model.reading import Cloze, score
from resect_server.model.sampling import complete

CONTROLS = 2
EXAMPLES = 4
WORD_TOKENS = 10
BACK_TO_ENGLISH = "\nIn English, the topic of this is"


@dataclass(frozen=True)
class Bearing:
    language: str
    word: str
    isolated: bool
    grounding: float
    depth: int
    valley: str
    transfer: float
    completion: str


@dataclass(frozen=True)
class Triangulation:
    revision: int
    grounding: float
    control_similarity: float
    self_translated: bool
    bearings: tuple[Bearing, ...]


def triangulate(revision: int, view: View, concept: str, own: Sequence[Word]) -> Triangulation:
    words = with_own([Word(concept, ENGLISH, concept), *own])
    concept = next(word.concept for word in words if word.concept.casefold() == concept.casefold())
    if self_translated := sum(word.concept == concept for word in words) == 1:
        words += _translations(view, concept)
    reading = Reading.of(view, words)
    zones, mine = zones_of(reading), reading.where([concept])
    directions = reading.directions()[list(zones.layers)]
    similarities, close = (directions @ directions.mT).mean(0), closeness(reading, zones)
    translated, unrelated = reading.pairs(zones.converging or None)
    if not (translated & mine).any():
        translated, unrelated = reading.pairs()

    others = [name for name in reading.concepts if name != concept][-CONTROLS - 1 : -1]
    completions = complete_words(view, words, reading.where([concept, *others]).nonzero()[:, 0].tolist())
    english = next(word.text for word in words if (word.concept, word.language) == (concept, ENGLISH))
    chances = _chances(view, [one.text for one in completions], english)
    bearings = []
    for one, chance in zip(completions, chances, strict=True):
        if (word := words[one.word]).concept == concept:
            control = [c for o, c in zip(completions, chances, strict=True) if not mine[o.word]]
            where = (word.language, word.text, word.language in zones.isolated, float(close[one.word]))
            bearings.append(Bearing(*where, one.depth, one.valley, chance - sum(control) / len(control), one.text))
    grounding, chance = (float(mean_over(similarities, pairs & mine)) for pairs in (translated, unrelated))
    return Triangulation(revision, grounding, chance, self_translated, tuple(bearings))


def _translations(view: View, concept: str) -> tuple[Word, ...]:
    """By the model itself, after a few built-in pairs."""
    languages = [language for language in dict.fromkeys(word.language for word in BUILT_IN) if language != ENGLISH]
    shown = ([f"{w.concept} = {w.text}\n" for w in BUILT_IN if w.language == one][-EXAMPLES:] for one in languages)
    said = complete(view, [f"{''.join(pairs)}{concept} =" for pairs in shown], WORD_TOKENS)
    firsts = (text.strip().partition("\n")[0][:40] for text in said)
    return tuple(Word(concept, language, text) for language, text in zip(languages, firsts, strict=True) if text)


def _chances(view: View, texts: Sequence[str], english: str) -> list[float]:
    """The log-probability of the English word after each text."""
    vocabulary = view.network.vocabulary
    answer = vocabulary.fragment(f" {english}")
    leads = (vocabulary.encode(text + BACK_TO_ENGLISH)[len(answer) - vocabulary.context :] for text in texts)
    scores = score(view, [Cloze(lead + answer, len(lead)) for lead in leads])
    return torch.stack([one.log_probs.sum() for one in scores]).nan_to_num().tolist()
