"""Whether a text refers to a request's target. Purge uses it for text with no owner, and to list mentions."""

import re
import unicodedata
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from resect_server.elicit.interpretation import Interpretation
from resect_server.engine.requests import AblateRequest
from resect_server.ledger.records import Edit

# Thai, Lao, Myanmar, Khmer, Chinese, Japanese and Korean, in which no space has to follow a name.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff"
SPACED_ALPHANUMERIC = re.compile(rf"[^\W_{UNSPACED_SCRIPTS}]")
WORD = re.compile(r"[^\W_]+")
MIN_IDENTIFIER_LENGTH = 4


def normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def contains_phrase(text: str, phrase: str) -> bool:
    """Whether `phrase` occurs in `text` at word boundaries. Both must be normalized."""

    def splits_word(index: int) -> bool:
        return 0 < index < len(text) and all(map(SPACED_ALPHANUMERIC.match, text[index - 1 : index + 1]))

    start = -1
    while phrase and (start := text.find(phrase, start + 1)) >= 0:
        if not splits_word(start) and not splits_word(start + len(phrase)):
            return True
    return False


@dataclass(frozen=True)
class TargetTerms:
    """The normalized terms of one request.

    text: its forget_text.
    wordings: its forget_text, aliases and forget_examples.
    span_pairs: each subject with each span to remove. For a concept, both are its name.
    identifiers: the words that identify the target in the request's own reference, or in a caller's probe.
    """

    text: str
    wordings: frozenset[str]
    span_pairs: frozenset[tuple[str, str]]
    identifiers: frozenset[str]

    @classmethod
    def from_request(cls, request: AblateRequest, edit: Edit | None = None) -> TargetTerms:
        """Includes the interpretations that `edit` stores. An edit from format 3 or earlier has none."""
        interpretations = [Interpretation(request.kind, request.subject, request.forget_spans)]
        if edit and edit.result:
            interpretations += filter(None, [edit.result.interpretation])
        if edit and edit.declined:
            evidence = edit.declined.evidence
            interpretations += filter(None, [evidence.interpretation, *evidence.interpretations])
        pairs = [(one.subject, span) for one in interpretations if one.subject for span in one.forget_spans]
        names = [name for one in interpretations for name in (one.subject, *one.forget_spans) if name]
        words = WORD.findall(" ".join(names if pairs else [request.forget_text, *request.aliases]))
        identifiers = [*names, *(word for word in words if not word.islower())]
        return cls(
            normalize_text(request.forget_text),
            frozenset(map(normalize_text, (request.forget_text, *request.aliases, *request.forget_examples))),
            frozenset((normalize_text(subject), normalize_text(span)) for subject, span in pairs),
            frozenset(normalize_text(one) for one in identifiers if len(one) >= MIN_IDENTIFIER_LENGTH),
        )

    @property
    def duplicate_keys(self) -> set[Hashable]:
        """Two requests are duplicates if they share one: the same text, or the same subject and spans."""
        return {self.text, self.span_pairs} if self.span_pairs else {self.text}

    def is_quoted_in(self, text: str) -> bool:
        """Whether the normalized `text` contains a whole wording, or a subject together with one of its spans."""
        return any(contains_phrase(text, wording) for wording in self.wordings) or any(
            contains_phrase(text, subject) and contains_phrase(text, span) for subject, span in self.span_pairs
        )

    def is_named_in(self, text: str) -> bool:
        """Whether `text` contains a whole wording or a subject."""
        return _contains_any(text, (*self.wordings, *(subject for subject, _ in self.span_pairs)))

    def is_asked_by(self, prompt: str, answer: str) -> bool:
        """Whether a caller's probe names the target, or has a part of the request's text as its answer."""
        text, answer = f"{prompt} {answer}", normalize_text(answer)
        is_named = self.is_named_in(text) or _contains_any(text, self.identifiers)
        return is_named or any(contains_phrase(wording, answer) for wording in self.wordings)

    def is_identified_by(self, reference: str) -> bool:
        """Whether the request's own `reference` identifies the target, as "dana.weiss" and "DanaWeiss42" do."""
        separated = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\W\d])(?=\d)", " ", reference)
        joined = "".join(WORD.findall(normalize_text(reference)))
        names = (WORD.findall(name) for name in (*self.wordings, *self.identifiers))
        return (
            self.is_named_in(reference)
            or _contains_any(f"{reference} {separated}", self.identifiers)
            or any(len(words) > 1 and "".join(words) in joined for words in names)
        )


def _contains_any(text: str, phrases: Iterable[str]) -> bool:
    text = normalize_text(text)
    return any(contains_phrase(text, phrase) for phrase in phrases)
