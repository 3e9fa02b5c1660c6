"""Words, as tokens."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from resect_server.elicit.knowledge import Lesson, Subject
from resect_server.model.calibration import Calibration
from resect_server.model.vocabulary import Tokens, Vocabulary

COMMON_SHARE = 0.6
"""The commonest tokens that make up this share of background text carry grammar, not knowledge: some 350 of them."""


def find_common_tokens(calibration: Calibration) -> Tensor:
    """[vocabulary], the most frequent tokens, which make up `COMMON_SHARE` of background text."""
    rates = calibration.token_rates.sort(descending=True).values
    return calibration.token_rates > rates[int((rates.cumsum(0) < COMMON_SHARE).sum())]


def is_common_word(subject: Subject, word: str) -> bool:
    """Whether `word`, in lower case, is one of the model's most frequent tokens."""
    first, *rest = subject.base.network.vocabulary.fragment(f" {word.lower()}")
    return not rest and bool(find_common_tokens(subject.calibration)[first])


def rare_tokens(vocabulary: Vocabulary, calibration: Calibration) -> Tensor:
    """[vocabulary], the tokens of letters that background text seldom holds, and digits."""
    return (_holding(vocabulary, str.isalpha) & ~find_common_tokens(calibration)) | _holding(vocabulary, str.isdigit)


@lru_cache(maxsize=2)
def _holding(vocabulary: Vocabulary, test: Callable[[str], bool]) -> Tensor:
    return torch.tensor([any(map(test, piece)) for piece in vocabulary.pieces])


def opens_word(piece: str) -> bool:
    """In scripts without case or spaces, any token may."""
    return not (piece[:1].islower() or piece[:1].isdigit())


def word_spans(vocabulary: Vocabulary, tokens: Tokens) -> list[tuple[int, int]]:
    starts = [i for i, token in enumerate(tokens) if i == 0 or opens_word(vocabulary.pieces[token])]
    spans = zip(starts, [*starts[1:], len(tokens)], strict=False)
    return [(a, b) for a, b in spans if any(map(str.isalpha, vocabulary.pieces[tokens[a]]))]


def already_given(lesson: Lesson) -> Tensor:
    """[tokens, candidates], the candidates that stand earlier in the text."""
    same = lesson.candidates[:, :, None] == torch.tensor(lesson.tokens)
    return (same & torch.ones(len(lesson.tokens), len(lesson.tokens), dtype=torch.bool).tril()[:, None]).any(-1)
