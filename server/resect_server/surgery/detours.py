"""A model that no longer gives an answer at once may give it a few words later."""

from collections.abc import Sequence

from resect_server.elicit.knowledge import Knowledge, Lesson
from resect_server.elicit.lessons import answer_lessons
from resect_server.model.network import View
from resect_server.model.reading import Cloze
from resect_server.model.sampling import find_delayed_answers

LEADS = 8
ANSWER_TOKENS = 6


def detours(view: View, knowledge: Knowledge) -> list[Lesson]:
    """Where greedy text still comes to the lessons' short answers, a lesson against their first token there."""
    shortest = sorted(_list_short_answers(knowledge.forget), key=lambda cloze: cloze.start)[:LEADS]
    found = find_delayed_answers(view, list(dict.fromkeys([*_list_short_answers(knowledge.stated), *shortest])))
    return answer_lessons(view, [Cloze(cloze.tokens[: cloze.start + 1], cloze.start) for cloze in found])


def _list_short_answers(lessons: Sequence[Lesson]) -> list[Cloze]:
    marked = ((lesson.tokens, (lesson.unwanted.any(1).nonzero()[:, 0] + 1).tolist()) for lesson in lessons)
    clozes = (Cloze(tokens[: indices[-1] + 1], indices[0]) for tokens, indices in marked if indices)
    return [cloze for cloze in clozes if len(cloze.tokens) - cloze.start <= ANSWER_TOKENS]
