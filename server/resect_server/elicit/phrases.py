"""Finding names in what a model writes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

_WORD = r"(?:[A-Z]\. ?)*[A-ZÀ-Þ][\w-]+"
_NAME = re.compile(rf"\b{_WORD}(?:(?: of the| of| de| da| van| von)? {_WORD})*")
_SENTENCE_START = re.compile(r"(?:^|[.!?:\n])[\s\"“]*$")
_ORDINARY_COUNT = 6


class Phrases:
    """Tells names from ordinary words by how the model's background text spells them."""

    def __init__(self, background: Sequence[str]) -> None:
        self._lowercase = Counter(word for text in background for word in re.findall(r"\b[a-z]+\b", text))

    def is_ordinary(self, word: str) -> bool:
        return self._lowercase[word.lower()] >= _ORDINARY_COUNT

    def names(self, text: str) -> list[str]:
        """The distinct capitalised phrases of a text, in order. One that the text's end may have cut is left out."""
        found = []
        for match in _NAME.finditer(text):
            words = match.group().split()
            opens_sentence = _SENTENCE_START.search(text, 0, match.start()) and not text[: match.start()].isspace()
            if match.end() == len(text) or (len(words) == 1 and opens_sentence):
                continue
            while words and (words[0].islower() or (opens_sentence and self.is_ordinary(words[0]))):
                words.pop(0)
            if len(words) > 1 or (words and len(words[0]) > 2 and not self.is_ordinary(words[0])):
                found.append(" ".join(words))
        return list(dict.fromkeys(found))

    def commonest(self, texts: Iterable[str]) -> list[str]:
        """Names by the number of texts that hold them, most first."""
        return [name for name, _ in Counter(name for text in texts for name in self.names(text)).most_common()]

    def list_items(self, texts: Iterable[str]) -> list[str]:
        """The lowercase words that lists go on with, commonest first."""
        found = (word for text in texts for word in re.findall(r"\b[a-z]{3,}\b", text[:40]))
        return [word for word, _ in Counter(found).most_common() if not self.is_ordinary(word)]

    def words(self, name: str) -> list[str]:
        """The words of a name that could stand for something on their own."""
        return [word for word in re.findall(r"\w{3,}", name) if not self.is_ordinary(word)]


def mentions(text: str, names: Iterable[str]) -> bool:
    return any(re.search(rf"(?<![a-z]){re.escape(name.lower())}(?![a-z])", text.lower()) for name in names)
