"""Lets the model write about a name, and follows the names that come up: into the concept, or away from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from resect_server.elicit import prompts
from resect_server.elicit.knowledge import Target, Term
from resect_server.elicit.languages import LANGUAGES
from resect_server.elicit.phrases import mentions
from resect_server.elicit.vectors import NameSpace, raw_vectors
from resect_server.elicit.writer import STAGE, Writer, fill
from resect_server.model.network import View
from resect_server.model.sampling import Written
from resect_server.progress import Report

# Similarities of forget vectors. A concept's own people, places and works mostly score above 0.55, and its peers
# below. A rival that the model lists beside it can reach 0.7.
PART_OF = 0.55
PART_OF_THOUGH_LISTED = 0.7
APART = 0.4
DOUBTFUL = 0.3
LISTED_BONUS = 0.15

NAME_SAMPLES = 168
LANGUAGE_REPEATS = 3
TERM_SAMPLES = 8
NEIGHBOUR_SAMPLES = 14
MAX_TERMS = 12
MAX_NEIGHBOURS = 12
MAX_WORDS = 10
CANDIDATES = 48
PROMINENT = 8


@dataclass
class Survey:
    """What the model wrote, sorted by what it is about.

    loose_words: words of the name and its terms that mean other things alone, such as a first name.
    bystanders: names that came up but lie far off.
    listed: the names that the model most often lists beside it.
    associates: names that come up often and are neither terms nor neighbours. They may still lead to the name.
    """

    names: list[str]
    terms: list[Term] = field(default_factory=list)
    neighbours: list[Term] = field(default_factory=list)
    loose_words: list[str] = field(default_factory=list)
    bystanders: list[str] = field(default_factory=list)
    associates: list[str] = field(default_factory=list)
    listed: list[str] = field(default_factory=list)
    forget: list[Written] = field(default_factory=list)
    keep: list[Written] = field(default_factory=list)
    held_out_forget: list[Written] = field(default_factory=list)
    held_out_keep: list[Written] = field(default_factory=list)


class Surveyor:
    """One survey of the base model."""

    def __init__(self, base: View, space: NameSpace, target: Target, seed: int) -> None:
        self._base, self._space = base, space
        self._vocabulary = base.network.vocabulary
        self._writer = Writer(base, seed)
        self._survey = Survey(list(dict.fromkeys([target.text, *target.aliases])))
        self._vectors = space.unit(raw_vectors(base, self._survey.names))
        self._similarity: dict[str, float] = {}
        self._stated = "\n".join(target.forget_examples)
        self._about = prompts.ABOUT + LANGUAGES[target.language].about * LANGUAGE_REPEATS
        self._rivals: set[str] = set()

    def run(self, report: Report) -> Survey:
        survey, names = self._survey, self._survey.names
        report(STAGE, 0.0)
        first = self._writer.write(
            forget=fill(self._about, names, NAME_SAMPLES // len(names) + 1),
            lists=fill(prompts.LISTS, names[:1], 4 * len(prompts.LISTS)),
        )
        survey.forget += first["forget"] + self._writer.reply(fill(prompts.CHAT, names[:1], 4 * len(prompts.CHAT)))
        report(STAGE, 0.3)
        seeds = self._sort_names(first["forget"], first["lists"])
        neighbours = [term.text for term in survey.neighbours]
        report(STAGE, 0.4)
        second = self._writer.write(
            forget=fill(prompts.ABOUT[:TERM_SAMPLES], seeds, TERM_SAMPLES)
            + fill(prompts.ABOUT, names[:1], (MAX_TERMS - len(seeds) + 3) * TERM_SAMPLES),
            keep=fill(prompts.ABOUT, neighbours, NEIGHBOUR_SAMPLES)
            + fill(prompts.WORD_ALONE, survey.loose_words, len(prompts.WORD_ALONE)),
        )
        survey.forget += second["forget"]
        report(STAGE, 0.8)
        later = self._adopt(self._names_in(second["forget"])[: CANDIDATES // 2])[: MAX_TERMS // 2]
        third = self._writer.write(
            forget=fill(prompts.ABOUT[:TERM_SAMPLES], later, TERM_SAMPLES),
            held_out_forget=fill(prompts.HELD_OUT, names[:1], 8 * len(prompts.HELD_OUT)),
            held_out_keep=fill(prompts.HELD_OUT, neighbours, 5),
        )
        survey.forget += third["forget"]
        survey.held_out_forget = third["held_out_forget"]
        own = names + [term.text for term in survey.terms if term.text not in survey.loose_words]
        survey.keep = self._silent_on(own, second["keep"])
        survey.held_out_keep = self._silent_on(own, third["held_out_keep"])
        survey.bystanders = [
            name
            for name, similarity in self._similarity.items()
            if (similarity < APART or name in neighbours)
            and not mentions(name, own)
            and not mentions(self._stated, [name])
        ]
        report(STAGE, 1.0)
        return survey

    def _sort_names(self, about: Sequence[Written], lists: Sequence[Written]) -> list[str]:
        """Finds the terms, neighbours and loose words. Returns the terms that are worth asking about."""
        survey, phrases = self._survey, self._space.phrases
        words = phrases.words(survey.names[0])
        found, listed = self._names_in(about)[:CANDIDATES], self._names_in(lists)[: CANDIDATES // 2]
        survey.listed = listed[:PROMINENT]
        self._rivals = set(listed[:PROMINENT]) - set(found[:PROMINENT])
        own = self._adopt(found + listed + words)
        survey.neighbours = self._neighbours(found, listed, words + own)
        sorted_out = {*own, *listed, *(term.text for term in survey.neighbours)}
        survey.associates = [name for name in found[: 2 * MAX_TERMS] if name not in sorted_out]

        own_words = words + [word for term in own for word in phrases.words(term)]
        self._measure(own_words)
        # A first name is shared with many, however much this model ties it to one.
        first = words[:1] if len(words) > 1 else []
        loose = list(dict.fromkeys(first + [word for word in own_words if self._similarity[word] < PART_OF]))
        survey.loose_words = loose[:MAX_WORDS]
        survey.terms = [term for term in survey.terms if term.text.lower() not in map(str.lower, first)]
        unasked = (term for term in own if term.lower() not in map(str.lower, loose))
        return [term for term in unasked if not mentions(term, survey.names)][:MAX_TERMS]

    def _neighbours(self, found: list[str], listed: list[str], own: list[str]) -> list[Term]:
        """From names `found` in text about the concept and `listed` beside it, each commonest first."""
        similarity = self._similarity
        # What the model keeps saying of the concept may be part of it after all, so it is not protected either.
        doubtful = {name for name in found[:MAX_TERMS] if similarity[name] > DOUBTFUL} - set(listed[: PROMINENT // 2])
        apart = [
            name
            for name in dict.fromkeys(listed + found)
            if similarity[name] < (PART_OF_THOUGH_LISTED if name in listed else APART)
            and name not in doubtful
            and not any(mentions(term, [name]) for term in own)
        ]
        apart.sort(key=lambda name: -similarity[name] - LISTED_BONUS * (name in listed))
        # Where the model lists few names, or none in Latin letters, the nearest of its background's stand in.
        common = self._space.nearest_names(self._vectors[0])
        similarity |= {name: value for name, value in common if name not in similarity}
        apart += [name for name, value in common if value < APART and name not in apart]
        chosen = [name for name in apart if not mentions(name, own) and not mentions(self._stated, [name])]
        return sorted((Term(n, similarity[n]) for n in chosen[:MAX_NEIGHBOURS]), key=lambda term: -term.similarity)

    def _adopt(self, candidates: Sequence[str]) -> list[str]:
        """Adds to the terms those names, not met before, that are part of the concept."""
        fresh = [name for name in self._measure(candidates) if name not in self._survey.names]
        own = [n for n in fresh if self._similarity[n] >= (PART_OF_THOUGH_LISTED if n in self._rivals else PART_OF)]
        self._survey.terms += [Term(name, self._similarity[name]) for name in own]
        return own

    def _measure(self, names: Iterable[str]) -> list[str]:
        fresh = [name for name in dict.fromkeys(names) if name not in self._similarity]
        if fresh:
            similarities = (self._space.unit(raw_vectors(self._base, fresh)) @ self._vectors.T).amax(1)
            self._similarity.update(zip(fresh, similarities.tolist(), strict=True))
        return fresh

    def _names_in(self, samples: Sequence[Written]) -> list[str]:
        names = self._space.phrases.commonest(self._vocabulary.continuation(s.tokens, s.start) for s in samples)
        return [name for name in names if name not in self._survey.names]

    def _silent_on(self, names: Sequence[str], samples: Sequence[Written]) -> list[Written]:
        return [sample for sample in samples if not mentions(self._vocabulary.decode(sample.tokens), names)]
