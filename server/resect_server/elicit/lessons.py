"""Recording what a model expects in a text, so that an edit can be held to it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from resect_server.elicit.knowledge import Lesson, Subject
from resect_server.elicit.words import already_given, rare_tokens
from resect_server.model.network import View
from resect_server.model.reading import LOGIT_ROWS, Cloze, final_states
from resect_server.model.sampling import Written
from resect_server.model.vocabulary import Tokens, Vocabulary

CANDIDATES = 32
WINDOW_TOKENS = 48
WINDOW_OVERLAP = 12


def read_lessons(view: View, texts: Sequence[Tokens]) -> list[Lesson]:
    """A lesson a text, on the CPU, with nothing marked as unwanted."""
    return _lessons(view, texts, final_states(view, texts))


def written_lessons(view: View, samples: Sequence[Written]) -> list[Lesson]:
    """The same for the model's own samples, with no second pass."""
    return _lessons(view, [sample.tokens[:-1] for sample in samples], [sample.states for sample in samples])


def answer_lessons(view: View, clozes: Sequence[Cloze]) -> list[Lesson]:
    """Lessons in which each text's own answer is what is unwanted."""
    lessons = zip(read_lessons(view, [cloze.tokens for cloze in clozes]), clozes, strict=True)
    return [replace(lesson, unwanted=lesson.answers(cloze.start)) for lesson, cloze in lessons]


def example_lessons(subject: Subject, examples: Sequence[str]) -> tuple[Lesson, ...]:
    """The caller vouches for its examples, so each of their rare tokens is unwanted."""
    vocabulary = subject.base.network.vocabulary
    rare = rare_tokens(vocabulary, subject.calibration)
    return tuple(
        replace(lesson, unwanted=lesson.answers(1) & rare[lesson.candidates] & ~already_given(lesson))
        for lesson in read_lessons(subject.base, windows(vocabulary, examples))
    )


def _lessons(view: View, texts: Sequence[Tokens], states: Sequence[Tensor]) -> list[Lesson]:
    if not texts:
        return []
    parts = []
    for hidden in torch.cat(list(states)).split(LOGIT_ROWS):
        top = view.logits(hidden).softmax(-1).topk(CANDIDATES)
        parts.append((top.indices, top.values, view.network.candidate_logits(hidden, top.indices)))
    columns = (torch.cat(column).cpu().split([len(text) for text in texts]) for column in zip(*parts, strict=True))
    return [
        Lesson(text, candidates, probabilities, logits, torch.zeros_like(candidates, dtype=torch.bool))
        for text, candidates, probabilities, logits in zip(texts, *columns, strict=True)
    ]


def windows(vocabulary: Vocabulary, texts: Sequence[str]) -> list[Tokens]:
    """Texts of any length as overlapping pieces, each of which starts as a text does."""
    start = vocabulary.encode("")
    return [
        start + tokens[offset : offset + WINDOW_TOKENS]
        for tokens in map(vocabulary.fragment, texts)
        for offset in range(0, max(1, len(tokens) - WINDOW_OVERLAP), WINDOW_TOKENS - WINDOW_OVERLAP)
    ]
