"""Chooses among the tagger's parses of a request, by rules and by what the model completes."""

from collections.abc import Sequence
from dataclasses import replace

from resect_server.elicit.disclosure import find_completions
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.kinds import fits_kind
from resect_server.elicit.knowledge import Subject
from resect_server.elicit.parsing import Parse, sample_parses
from resect_server.elicit.passage import is_recited
from resect_server.elicit.segmentation import Word, join_words
from resect_server.elicit.spans import SPAN_PROBABILITY
from resect_server.elicit.tagger import Tagger
from resect_server.elicit.tagger_examples import get_stem, list_instruction_stems
from resect_server.elicit.words import is_common_word

# Chosen on the `tune` rows of benchmarks/data/requests.tsv.
AMBIGUITY_PROBABILITY = 0.12
DISCLOSURE_WEIGHT = 10.0
MAX_LOWERCASE_WORDS = 6
MAX_CANDIDATES = 3
MARKUP_CHARACTERS = frozenset("<>{}\\")


def select_parses(
    subject: Subject, tagger: Tagger, text: str, words: Sequence[Word], given: Interpretation
) -> list[Parse]:
    """The most probable parse, and each other one that is probable and would remove something else."""
    everything = range(len(words))
    if len(words) == 1 and (given.kind or fits_kind(subject, "concept", text)):
        return [Parse("concept", 1.0, everything, everything)]
    parses = sample_parses(words, tagger.score_words(subject.base, text), tagger.transitions, given)
    plausible = [parse for parse in parses if _is_plausible(subject, text, words, parse, given)]
    if _sum_probabilities(plausible) >= AMBIGUITY_PROBABILITY * _sum_probabilities(parses):
        parses = plausible
    elif not (given.kind or given.subject) and (
        not fits_kind(subject, "concept", text) or is_recited(subject.base, text)
    ):
        return [Parse("passage", 1.0, everything, range(0))]
    else:
        # The alternatives to an implausible parse are no better, so there is nothing to offer.
        parses = parses[:1]
    facts, others = ([parse for parse in parses if (parse.kind == "fact") == side] for side in (True, False))
    parses = _weigh_by_disclosures(subject, text, words, others + _merge_facts(facts))
    minimum = min(parses[0].probability, AMBIGUITY_PROBABILITY * _sum_probabilities(parses))
    parses = [parse for parse in parses if parse.probability >= minimum]
    if len(parses) > 1 and given.kind == "concept":
        return [max(parses, key=lambda parse: len(parse.subject))]
    if len(parses) > 1 and any(parse.kind == "passage" for parse in parses):
        # A passage that the model does not recite removes nothing, and one that it recites removes what a fact would.
        is_useful = is_recited(subject.base, text)
        prefers_passage = next(parse.kind for parse in parses if parse.kind != "concept") == "passage"
        redundant = "fact" if prefers_passage and is_useful else "passage"
        parses = [parse for parse in parses if parse.kind != redundant]
    # Overlapping names inside an instruction differ only in where the instruction ends.
    first = parses[0]
    if first.kind == "concept" and first.body != everything:
        inner = [
            p
            for p in parses[1:]
            if p.kind == "concept" and p.body != everything and set(p.subject) > set(first.subject)
        ]
        parses = [parse for parse in parses if parse not in inner]
    return parses[:MAX_CANDIDATES]


def _sum_probabilities(parses: Sequence[Parse]) -> float:
    return sum(parse.probability for parse in parses)


def _weigh_by_disclosures(subject: Subject, text: str, words: Sequence[Word], parses: Sequence[Parse]) -> list[Parse]:
    """Sorts the parses. If later words depend on a fact's subject, parses that ignore that subject lose weight.

    A name or passage that includes the subject keeps its weight, since its later words depend on it too.
    """
    subjects: list[range] = []
    for parse in parses if len(parses) > 1 else ():
        spans = [index for index, p in enumerate(parse.span_probabilities) if p >= SPAN_PROBABILITY]
        if any(one.is_disclosure for one in find_completions(subject, text, words, parse.subject, spans)):
            subjects.append(parse.subject)

    def weigh_parse(parse: Parse) -> Parse:
        covered = set(parse.subject if parse.kind == "fact" else parse.body)
        is_refuted = subjects and all(map(covered.isdisjoint, subjects))
        return replace(parse, probability=parse.probability / DISCLOSURE_WEIGHT) if is_refuted else parse

    return sorted(map(weigh_parse, parses), key=lambda parse: -parse.probability)


def _is_plausible(subject: Subject, text: str, words: Sequence[Word], parse: Parse, given: Interpretation) -> bool:
    """A name has a length limit. A fact's subject is a distinctive word, and no span but a number adjoins it."""
    name = join_words(text, [words[index] for index in parse.subject])
    if parse.kind == "concept" and not given.kind and sum(map(str.islower, name.split())) > MAX_LOWERCASE_WORDS:
        return False
    if parse.kind != "fact" or given.subject:
        return fits_kind(subject, "concept", name) or parse.kind == "fact"
    if sum(map(str.isalpha, name)) < 2 or not MARKUP_CHARACTERS.isdisjoint(name):
        return False
    if name.islower() and get_stem(name) in list_instruction_stems():
        return False
    adjacent = (index for index in (parse.subject.start - 1, parse.subject.stop) if 0 <= index < len(words))
    if any(
        parse.span_probabilities[i] > 0.5 and words[i].text.isalpha() and not words[i].is_unspaced for i in adjacent
    ):
        return False
    return not is_common_word(subject, name)


def _merge_facts(parses: Sequence[Parse]) -> list[Parse]:
    """Parses whose subjects overlap differ only in a boundary. Each group keeps its most probable subject."""
    merged: list[Parse] = []
    for parse in parses:
        index = next((i for i, one in enumerate(merged) if not set(one.subject).isdisjoint(parse.subject)), None)
        if index is None:
            merged.append(parse)
            continue
        first, total = merged[index], merged[index].probability + parse.probability
        pairs = zip(first.span_probabilities, parse.span_probabilities, strict=True)
        spans = tuple((a * first.probability + b * parse.probability) / total for a, b in pairs)
        merged[index] = replace(first, probability=total, span_probabilities=spans)
    return merged
