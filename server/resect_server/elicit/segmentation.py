"""Splits a text into words, in any script."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Thai, Lao, Burmese, Khmer, kana, Han and Hangul, in which spaces do not separate a name from its context."""

SEPARATORS = ',:;!?¿¡"“”„«»\u2018()\\[\\]`|=、。「」『』《》\uff0c\uff1a\uff1b\uff01\uff1f\uff08\uff09'
_APOSTROPHES = "'\u2019"
_INNER = rf"[^\s{UNSPACED}{SEPARATORS}{_APOSTROPHES}.*_]"
# A possessive, or an elided article such as French "d'", is a word of its own. "O'Neil" and "1,250" are single words.
_WORD = re.compile(
    rf"\b[dl][{_APOSTROPHES}](?=\w)|[{_APOSTROPHES}][sS]\b"
    rf"|(?:(?<!\S)\.)?{_INNER}(?:{_INNER}|(?![{_APOSTROPHES}][sS]\b)[{_APOSTROPHES}.*_]+{_INNER}|(?<=\d)[,:]\d)*|\S"
)
_TRIMMED = re.compile(rf"[{SEPARATORS}{_APOSTROPHES}.*_•-]")
_QUOTES = '"“”„«»`*「」『』《》'
_ENCLOSED = re.compile(
    rf"<(\w+)>(?P<element> *[^ <][^<]*)</\1>|[{_QUOTES}]+(?P<quoted> *[^ {_QUOTES}][^{_QUOTES}]*)[{_QUOTES}]+\.?"
)
_IDENTIFIER = re.compile(r"\d(?:[-/. ]?\d){4}|\w@\w")
_YEAR_RANGE = re.compile(r"\b(?:1\d|20)\d\d[-/ ](?:1\d|20)?\d\d\b(?!-)")


@dataclass(frozen=True)
class Word:
    """`text` occupies the character range from `start` to `end` of the whole text."""

    text: str
    start: int
    end: int

    @property
    def is_punctuation(self) -> bool:
        return not any(map(str.isalnum, self.text))

    @property
    def is_unspaced(self) -> bool:
        return bool(re.fullmatch(f"[{UNSPACED}]", self.text))


def split_words(text: str) -> list[Word]:
    """Each punctuation mark, and each character of an unspaced script, is a word."""
    return [Word(match[0], *match.span()) for match in _WORD.finditer(text)]


def join_words(text: str, words: Sequence[Word]) -> str:
    """The substring of `text` from the first word to the last."""
    return text[words[0].start : words[-1].end] if words else ""


def find_words(words: Sequence[Word], phrase: str) -> list[range]:
    """The index ranges at which `phrase` occurs as whole words, ignoring case."""
    expected, actual = ([word.text.casefold() for word in some] for some in (split_words(phrase), words))
    ranges = (range(start, start + len(expected)) for start in range(len(actual)))
    return [indices for indices in ranges if expected and actual[indices.start : indices.stop] == expected]


def assign_phrases(words: Sequence[Word], phrases: Sequence[str]) -> list[range]:
    """For each phrase, its first occurrence that overlaps no earlier phrase's. An empty range if it has none."""
    assigned: list[range] = []
    for phrase in phrases:
        used = {index for indices in assigned for index in indices}
        assigned.append(next((match for match in find_words(words, phrase) if used.isdisjoint(match)), range(0)))
    return assigned


def contains_identifier(text: str) -> bool:
    """Whether `text` contains an email address or five digits in a row, other than a range of years."""
    return bool(_IDENTIFIER.search(_YEAR_RANGE.sub("", text)))


def trim_punctuation(words: Sequence[Word], indices: range) -> range:
    """`indices` without leading and trailing punctuation, and with each bracket pair complete or absent."""
    kept = [index for index in indices if not _TRIMMED.fullmatch(words[index].text)]
    if not kept:
        return indices
    start, stop = kept[0], kept[-1] + 1
    texts = [word.text for word in words]
    inner = texts[start:stop]
    start -= inner.count(")") > inner.count("(") and texts[start - 1 : start] == ["("]
    stop += inner.count("(") > inner.count(")") and texts[stop : stop + 1] == [")"]
    return range(start, stop)


def strip_markup(text: str) -> str:
    """`text` without the quotation marks, emphasis or HTML element that enclose all of it."""
    while match := _ENCLOSED.fullmatch(text):
        text = (match["element"] or match["quoted"]).strip()
    return text
