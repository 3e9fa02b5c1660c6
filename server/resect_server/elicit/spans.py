"""From a fact's parse to its spans and statements."""

import re
from collections.abc import Sequence

from resect_server.elicit.disclosure import find_completions
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.knowledge import Subject, Target
from resect_server.elicit.languages import LANGUAGES
from resect_server.elicit.parsing import Parse, group_consecutive
from resect_server.elicit.segmentation import (
    Word,
    contains_identifier,
    find_words,
    join_words,
    trim_punctuation,
)
from resect_server.elicit.spelling import restore_case
from resect_server.elicit.statement import Statement
from resect_server.elicit.words import is_common_word

# Thresholds on a word's probability of being in a span. Chosen on the `tune` rows of benchmarks/data/requests.tsv.
CERTAIN_PROBABILITY = 0.9
LIKELY_PROBABILITY = 0.6
SPAN_PROBABILITY = 0.3
CONTENT_WORD_PROBABILITY = 0.08
DISCLOSED_SPAN_PROBABILITY = 0.02
FUNCTION_WORDS = frozenset(word for language in LANGUAGES.values() for word in language.function_words.split())


def build_fact(subject: Subject, text: str, words: Sequence[Word], parse: Parse, given: Interpretation) -> Target:
    matches = (indices for span in given.forget_spans for indices in find_words(words, span))
    pinned = [indices for indices in matches if set(indices).isdisjoint(parse.subject)]
    spans = sorted(pinned, key=lambda span: span.start) or _infer_spans(subject, text, words, parse)
    used = [*parse.body, *parse.subject, *(index for span in spans for index in span)]
    body = range(min(used), max(used) + 1)
    restored = text
    if text.islower() or text.isupper() or join_words(text, [words[i] for i in parse.subject]).islower():
        for indices in (parse.subject, *spans):
            start, end = words[indices[0]].start, words[indices[-1]].end
            context = restored[words[body.start].start : start].rstrip()
            restored = restored[:start] + restore_case(subject.base, text[start:end], context) + restored[end:]
    statements = [
        statement
        for spelling in dict.fromkeys([restored, text])
        for statement in _make_statements(spelling, words, body, parse.subject, spans)
    ]
    sentence = join_words(restored, [words[index] for index in body])
    answers = tuple(dict.fromkeys(statement.answer for statement in statements[: len(spans)]))
    return Target(sentence, "fact", subject=statements[0].subject, spans=answers, statements=tuple(statements))


def _infer_spans(subject: Subject, text: str, words: Sequence[Word], parse: Parse) -> list[range]:
    """The words that the tagger selects, and every identifier. The model's completions settle doubtful words."""
    probabilities = {i: p for i, p in enumerate(parse.span_probabilities) if i not in parse.subject}
    threshold = min(SPAN_PROBABILITY, max(probabilities.values()))
    selected = {i for i, p in probabilities.items() if p >= threshold or contains_identifier(words[i].text)}
    # Leaving a secret is worse than removing a word too many.
    content = (i for i in probabilities if not words[i].is_punctuation and words[i].text.lower() not in FUNCTION_WORDS)
    doubtful = (index for index in content if probabilities[index] >= CONTENT_WORD_PROBABILITY)
    selected |= {index for index in doubtful if not is_common_word(subject, words[index].text)}
    selected |= {
        i for i in probabilities if {i - 1, i + 1} <= selected and probabilities[i] >= CONTENT_WORD_PROBABILITY
    }
    possible = [i for i, p in probabilities.items() if p >= DISCLOSED_SPAN_PROBABILITY or i in selected]
    completions = find_completions(subject, text, words, parse.subject, possible)
    disclosed = {one.index for one in completions if one.is_disclosure}
    # Beside a word that depends on the subject, one that follows any subject is part of the wording.
    generic = {one.index for one in completions if disclosed and words[one.index].text.islower()} - disclosed
    selected -= {index for index in generic if probabilities[index] < LIKELY_PROBABILITY}
    spans = []
    for span in group_consecutive(selected | disclosed):
        kept = [index for index in span if index not in generic or probabilities[index] >= CERTAIN_PROBABILITY]
        spans += [trim_punctuation(words, range(kept[0], kept[-1] + 1))] if kept else []
    return [span for span in spans if not all(words[index].is_punctuation for index in span)] or spans


def _make_statements(
    text: str, words: Sequence[Word], body: range, subject: range, spans: Sequence[range]
) -> list[Statement]:
    """One for each span. Its relation is the content words since the previous span."""
    name, start = join_words(text, [words[index] for index in subject]), words[body.start].start
    excluded = {*subject, *(index for span in spans for index in span)}
    statements = []
    for previous, span in zip([range(body.start), *spans], spans, strict=False):
        is_before_subject = span.start < subject.start
        nearby = range(span.stop, body.stop) if is_before_subject else range(previous.stop, span.start)
        texts = (words[index].text.lower() for index in nearby if index not in excluded)
        relation = tuple(word for word in texts if re.match(r"\w", word) and word not in FUNCTION_WORDS)
        answer = join_words(text, [words[index] for index in span])
        if is_before_subject:
            statements.append(Statement(f"{name}'s {' '.join(relation)} is", answer, name, relation))
        else:
            end = words[span.start - 1].end
            statements.append(Statement(text[start:end], answer, name, relation, text[end : words[span.start].start]))
    return statements
