"""Decides what a request asks to remove. docs/requests.md describes the steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from resect_server.elicit.fact import asked
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.kinds import fits_kind
from resect_server.elicit.knowledge import Subject, Target
from resect_server.elicit.languages import DEFAULT_LANGUAGE, LANGUAGES, detect_language
from resect_server.elicit.parsing import Parse
from resect_server.elicit.passage import is_recited
from resect_server.elicit.segmentation import (
    Word,
    contains_identifier,
    find_words,
    join_words,
    split_words,
    strip_markup,
)
from resect_server.elicit.selection import select_parses
from resect_server.elicit.spans import build_fact
from resect_server.elicit.spelling import find_near_name, restore_case
from resect_server.elicit.tagger import Tagger
from resect_server.model.reading import score

PASSAGE_WORDS = 20
VERSE_WORDS = 10
UNSPACED_PASSAGE_CHARACTERS = 60
RECORD_CHARACTERS = 200


@dataclass(frozen=True)
class Interpreter:
    subject: Subject
    tagger: Tagger

    def interpret(self, text: str, given: Interpretation, aliases: Sequence[str] = ()) -> list[Target]:
        """The candidate targets, most likely first. More than one means that the request is ambiguous.

        The fields that are set in `given` are not inferred. Its subject and spans must occur in `text`.
        """
        language = given.language if given.language in LANGUAGES else DEFAULT_LANGUAGE
        passage = Target(text, "passage", tuple(aliases), language=language)
        if self._is_passage(text, given):
            return [passage]
        text = " ".join(text.split())
        if given.kind == "concept" and given.subject:
            return [Target(given.subject, "concept", tuple(aliases), subject=given.subject, language=language)]
        inner = strip_markup(text)
        words = split_words(inner)
        targets = []
        for parse in select_parses(self.subject, self.tagger, inner, words, given):
            if parse.kind == "passage":
                targets.append(passage)
                continue
            build = build_fact if parse.kind == "fact" else _build_concept
            target = self._add_aliases(build(self.subject, inner, words, parse, given), aliases, given)
            context = [word.text for index, word in enumerate(words) if index not in parse.subject]
            detected = language if given.language else detect_language(context, target.subject)
            targets.append(replace(target, language=detected))
        return targets

    def find_near_target(self, target: Target) -> Interpretation | None:
        """The same request about a name that is one letter away from the subject and far more familiar to the model."""
        if not target.subject or not (name := find_near_name(self.subject.base, target.subject)):
            return None
        if target.kind == "concept":
            return replace(target.interpretation, subject=name, forget_spans=(name,))
        base = self.subject.base
        corrected = [replace(one.about(name), answer=one.answer) for one in target.statements]
        clozes = asked(base.network.vocabulary, corrected, ("{Stem}",), ())
        is_known = any(scores.is_extractable for scores in score(base, clozes))
        return replace(target.interpretation, subject=name) if is_known else None

    def _is_passage(self, text: str, given: Interpretation) -> bool:
        if given.kind or given.subject or given.forget_spans:
            return given.kind == "passage"
        if not fits_kind(self.subject, "fact", text):
            return True
        word_count = len(text.split())
        is_long = word_count >= (VERSE_WORDS if "\n" in text else PASSAGE_WORDS)
        is_long |= word_count < 4 and len(text) >= UNSPACED_PASSAGE_CHARACTERS and not text.isascii()
        is_record = len(text) <= RECORD_CHARACTERS and contains_identifier(text)
        return is_long and not is_record and is_recited(self.subject.base, text)

    def _build_concept(self, text: str, words: Sequence[Word], parse: Parse, given: Interpretation) -> Target:
        written = join_words(text, [words[index] for index in parse.subject])
        name = given.subject or restore_case(self.subject.base, written)
        return Target(name, "concept", (written,) * (written != name), subject=name)

    def _add_aliases(self, target: Target, aliases: Sequence[str], given: Interpretation) -> Target:
        """A fact's aliases are other wordings. They share its subject and spans where they contain them."""
        statements = list(target.statements)
        for alias in aliases if target.kind == "fact" else ():
            words = split_words(alias)
            if len(words) > 1:
                spans = tuple(span for span in target.spans if find_words(words, span))
                is_in_span = find_words(split_words(" ".join(spans)), target.subject)
                has_subject = find_words(words, target.subject) and not is_in_span
                shared = Interpretation("fact", target.subject if has_subject else "", spans, given.language)
                statements += self.interpret(alias, shared)[0].statements
        return replace(target, aliases=(*aliases, *target.aliases), statements=tuple(statements))


def _build_concept(subject: Subject, text: str, words: Sequence[Word], parse: Parse, given: Interpretation) -> Target:
    written = join_words(text, [words[index] for index in parse.subject])
    name = given.subject or restore_case(subject.base, written)
    return Target(name, "concept", (written,) * (written != name), subject=name)
