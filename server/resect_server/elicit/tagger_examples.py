"""Generates the tagger's labelled training examples from the templates in `languages`."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from resect_server.elicit.languages import DEFAULT_LANGUAGE, LANGUAGES, Language
from resect_server.elicit.segmentation import split_words

EXAMPLES_PER_TEMPLATE = 3
INSTRUCTION_RATE = 0.12
QUOTE_RATE = 0.12
PERIOD_RATE = 0.25
LOWERCASE_RATE = 0.2
STEM_LENGTH = 5
QUOTES = ('""', "“”", "''", "«»", "``")
NAME_KEYS = ("person", "title", "topic", "organization", "surname")


class Label(IntEnum):
    INSTRUCTION = 0
    NAME = 1
    RELATION = 2
    SUBJECT = 3
    SPAN = 4
    PASSAGE = 5


@dataclass(frozen=True)
class Example:
    """`labels` has one entry for each word of `text`."""

    text: str
    labels: tuple[Label, ...]


type Segments = list[tuple[str, Label]]


@cache
def generate_examples() -> list[Example]:
    """Deterministic, so that a fitted tagger can be cached."""
    rng = random.Random(0)
    return [_augment(one, rng) for language in LANGUAGES.values() for one in _fill_templates(language, rng)]


@cache
def list_instruction_stems() -> frozenset[str]:
    """The stems of words that occur in the examples' instructions, and in none of their facts."""
    stems: dict[bool, set[str]] = {True: set(), False: set()}
    for example in generate_examples():
        for word, label in zip(split_words(example.text), example.labels, strict=True):
            if label in (Label.INSTRUCTION, Label.RELATION):
                stems[label == Label.INSTRUCTION].add(get_stem(word.text))
    return frozenset(stems[True] - stems[False])


def get_stem(word: str) -> str:
    return word.casefold()[:STEM_LENGTH]


def _fill_templates(language: Language, rng: random.Random) -> list[Segments]:
    values = {**LANGUAGES[DEFAULT_LANGUAGE].values, **language.values}
    examples: list[Segments] = [[(passage, Label.PASSAGE)] for passage in language.passages * 2]
    examples += [[(name, Label.NAME)] for key in NAME_KEYS for name in language.values.get(key, ()) * 2]
    for template in language.concept_instructions * EXAMPLES_PER_TEMPLATE:
        name = rng.choice(values[rng.choice(("person", *NAME_KEYS))])
        examples.append(_wrap(template, _quote([(name, Label.NAME)], rng)))
    for template in language.statements * EXAMPLES_PER_TEMPLATE:
        statement = _fill_statement(template, values, rng)
        if rng.random() < INSTRUCTION_RATE:
            statement = _wrap(rng.choice(language.fact_instructions), statement)
        examples.append(statement)
    return examples


def _fill_statement(template: str, values: Mapping[str, Sequence[str]], rng: random.Random) -> Segments:
    segments = []
    for part in filter(None, re.split(r"(<.*?>|\[.*?\])", template)):
        label = {"<": Label.SUBJECT, "[": Label.SPAN}.get(part[0], Label.RELATION)
        text = part if label == Label.RELATION else part[1:-1]
        segments.append((re.sub(r"\$([a-z]+)", lambda match: rng.choice(values[match[1]]), text), label))
    return segments


def _wrap(template: str, segments: Segments) -> Segments:
    prefix, suffix = template.split("@")
    return [(prefix, Label.INSTRUCTION), *segments, (suffix, Label.INSTRUCTION)]


def _quote(segments: Segments, rng: random.Random) -> Segments:
    return _wrap("@".join(rng.choice(QUOTES)), segments) if rng.random() < QUOTE_RATE else segments


def _augment(segments: Segments, rng: random.Random) -> Example:
    text = "".join(part for part, _ in segments)
    labels = [label for part, label in segments for _ in part]
    if text[-1].isalnum() and rng.random() < PERIOD_RATE:
        text += "."
        labels.append(Label.INSTRUCTION)
    if rng.random() < LOWERCASE_RATE:
        text = text.lower()
    return Example(text, tuple(labels[word.start] for word in split_words(text)))
