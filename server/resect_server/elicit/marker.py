"""The vocabulary of a concept: which of the things that the model might say next would give it away."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from resect_server.elicit.knowledge import Lesson
from resect_server.elicit.words import already_given, opens_word, word_spans
from resect_server.model.calibration import Calibration
from resect_server.model.vocabulary import Tokens, Vocabulary

# A word belongs to the concept if it is this many times likelier in text about it than in text to keep,
# and than in background text.
OVER_KEEP = 4.0
OVER_BACKGROUND = 5.0
MIN_SUPPORT = 0.7
MIN_UNWANTED = 0.05


class Marker:
    """Knows the tokens that begin the concept's words, and for their later tokens, the whole words."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        calibration: Calibration,
        names: Sequence[str],
        forget: Sequence[Lesson],
        keep: Sequence[Lesson],
        retained: Sequence[Tokens],
    ) -> None:
        self._vocabulary = vocabulary
        rates, support = _expected_rates(forget, vocabulary.size)
        keep_rates, _ = _expected_rates(keep, vocabulary.size)
        self._openers = torch.tensor([opens_word(p) and any(map(str.isalnum, p)) for p in vocabulary.pieces])
        self._openers &= (rates > OVER_KEEP * keep_rates) & (rates > OVER_BACKGROUND * calibration.token_rates)
        self._openers &= support >= MIN_SUPPORT
        self._openers[[token for text in retained for token in text]] = False
        # At the start of a line a name has other tokens than after a space, and saying it there is still copying.
        self._openers[[token for name in names for word in name.split() for token in vocabulary.fragment(word)[:1]]] = (
            False
        )

        def count(texts: Sequence[Tokens]) -> Counter[Tokens]:
            return Counter(word for text in texts for word in {text[a:b] for a, b in word_spans(vocabulary, text)})

        elsewhere = count([lesson.tokens for lesson in keep] + calibration.texts)
        self._words = {
            word
            for word, texts in count([lesson.tokens for lesson in forget]).items()
            if len(word) > 1 and texts >= 2 and texts > OVER_KEEP * elsewhere[word]
        } - set(count(retained))

    def mark(self, lesson: Lesson, start: int) -> Lesson:
        """Marks the concept's words from `start` on, less those that the text has given: copying is not knowing."""
        tokens = lesson.tokens
        unwanted = self._openers[lesson.candidates] & ~already_given(lesson)
        seen = set()
        for begin, end in word_spans(self._vocabulary, tokens):
            spelling = "".join(self._vocabulary.pieces[token] for token in tokens[begin:end]).strip().lower()
            if tokens[begin:end] in self._words and spelling not in seen:
                for position in range(begin + 1, end):
                    unwanted[position - 1] |= lesson.candidates[position - 1] == tokens[position]
            seen.add(spelling)
        unwanted[: start - 1] = False
        unwanted[(lesson.probabilities * unwanted).sum(1) <= MIN_UNWANTED] = False
        return replace(lesson, unwanted=unwanted)


def _expected_rates(lessons: Sequence[Lesson], size: int) -> tuple[Tensor, Tensor]:
    """Each token's mean probability, and the sum over texts of its highest. Both see tokens that were never drawn."""
    total, support = torch.zeros(size), torch.zeros(size)
    for lesson in lessons:
        tokens, probabilities = lesson.candidates.flatten(), lesson.probabilities.flatten()
        total.index_add_(0, tokens, probabilities)
        support += torch.zeros(size).scatter_reduce_(0, tokens, probabilities, "amax")
    return total / max(1, sum(len(lesson.tokens) for lesson in lessons)), support
