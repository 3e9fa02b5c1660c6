"""Turning lessons into probes: questions whose answers the model is sure of."""

from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor

from resect_server.elicit.knowledge import Lesson, Trace
from resect_server.elicit.words import already_given
from resect_server.model.network import View
from resect_server.model.reading import Cloze, score
from resect_server.model.vocabulary import Tokens, Vocabulary

KNOWN = 0.3
MAX_PROBES = 64
MAX_TRACES = 8
ASKS_PER_ANSWER = 3


def _probes_at(places: Iterable[tuple[Lesson, Tensor]], count: int = MAX_PROBES) -> tuple[Cloze, ...]:
    """A probe for each of a lesson's [tokens] places where the model is sure, with no answer asked for too often."""
    asked: Counter[int] = Counter()
    probes: dict[Tokens, Cloze] = {}
    for lesson, eligible in places:
        for position in (eligible & (lesson.probabilities[:, 0] >= KNOWN)).nonzero()[:, 0].tolist():
            answer = int(lesson.candidates[position, 0])
            tokens = (*lesson.tokens[: position + 1], answer)
            if asked[answer] < ASKS_PER_ANSWER and tokens not in probes:
                asked[answer] += 1
                probes[tokens] = Cloze(tokens, position + 1)
    return _spread(list(probes.values()), count)


def recall_probes(lessons: Iterable[Lesson], count: int = MAX_PROBES) -> tuple[Cloze, ...]:
    return _probes_at(((lesson, lesson.unwanted[:, 0]) for lesson in lessons), count)


def neighbour_probes(lessons: Iterable[Lesson], rare: Tensor) -> tuple[Cloze, ...]:
    """Where the model's first choice is one of the `rare` tokens, and is neither copied nor unwanted."""
    return _probes_at((one, (rare[one.candidates] & ~one.unwanted & ~already_given(one))[:, 0]) for one in lessons)


def known(view: View, clozes: Sequence[Cloze]) -> tuple[Cloze, ...]:
    """Those whose whole answer is the model's first choice."""
    return tuple(cloze for cloze, scores in zip(clozes, score(view, clozes), strict=True) if scores.answered)


def traces_of(vocabulary: Vocabulary, names: Sequence[str], lessons: Sequence[Lesson]) -> tuple[Trace, ...]:
    """The shortest probes that hold a name, with its positions. Position 0, the attention sink, is never one."""
    spellings = {vocabulary.fragment(space + name) for name in names for space in ("", " ")}

    def subject(tokens: Tokens) -> tuple[int, ...]:
        spans = (range(i, i + len(s)) for s in spellings for i in range(len(tokens)) if tokens[i : i + len(s)] == s)
        return tuple(sorted({position for span in spans for position in span} - {0}))

    probes = recall_probes(lesson for lesson in lessons if subject(lesson.tokens[:12]))
    traces = [Trace(probe, subject(probe.tokens[: probe.start])) for probe in probes]
    return tuple(sorted((t for t in traces if t.subject), key=lambda trace: len(trace.probe.tokens))[:MAX_TRACES])


def _spread(probes: Sequence[Cloze], count: int) -> tuple[Cloze, ...]:
    """At most `count`, taken evenly."""
    taken = min(count, len(probes))
    return tuple(probes[index * len(probes) // taken] for index in range(taken))
