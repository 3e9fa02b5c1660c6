"""Which texts each step of a fit sees, and what it wants of them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch

from resect_server.elicit.knowledge import Knowledge, Lesson
from resect_server.elicit.lessons import read_lessons
from resect_server.model.network import View
from resect_server.model.vocabulary import Tokens
from resect_server.surgery.slopes import Demand
from resect_server.surgery.steps import FollowTheMean, MeetEach, Rule

STATED_TEXTS = 8
EXAMPLE_TEXTS = 4
EXAMPLE_WEIGHT = 0.5
BACKGROUND_TOKENS = 28
# Made-up leads draw a name out more weakly than real descriptions do, so it has to fall further.
NAMING_MARGIN = 3.0
NAMING_WEIGHT = 0.3
# Of a long answer, no token need fall far for the whole to be out of reach.
LONG_ANSWER_MARGIN = 1.5


@dataclass(frozen=True)
class Course:
    """How a fit goes. `forget`, `naming`, `keep`, `anchors` and `background` count a step's texts.

    is_late: whether it edits the second half of the layers, and not the first.
    margin: the log-odds by which unwanted tokens should fall below the rest.
    step_kl: the most harm that the first step may do.
    share: of the change's squared norm, what the stored factors must hold.
    detour_steps: the most steps that may follow the others, against answers that now come a few words later.
    """

    rule: Rule
    is_late: bool
    steps: int
    forget: int
    naming: int
    keep: int
    anchors: int
    background: int
    margin: float
    step_kl: float
    share: float
    detour_steps: int = 0


# A concept is looked up in the first half of the layers, and editing there left under half as much of it. A fact is one
# answer among its subject's, which are told apart in the second half: editing there left a third as much.
ON_A_SAMPLE = Course(FollowTheMean(), False, 8, 14, 6, 8, 16, 4, margin=2.0, step_kl=7.5e-4, share=1.0)
ON_THE_WHOLE = Course(MeetEach(), True, 4, 16, 0, 6, 16, 0, margin=4.0, step_kl=0.02, share=0.97, detour_steps=2)
# Text learnt by rote has few wordings, and no peers of which the same can be asked.
ON_ROTE = replace(ON_THE_WHOLE, steps=3, forget=8, keep=2, anchors=0, margin=LONG_ANSWER_MARGIN, detour_steps=0)


def course_for(knowledge: Knowledge) -> Course:
    return {"sample": ON_A_SAMPLE, "whole": ON_THE_WHOLE, "rote": ON_ROTE}[knowledge.extent]


def curriculum(
    view: View, knowledge: Knowledge, background: Sequence[Tokens], course: Course, seed: int
) -> list[list[Demand]]:
    """The course's steps, and as many more as it takes to show each of the caller's examples twice."""
    rng = random.Random(seed)
    examples, retained = _useful(knowledge.forget_examples), knowledge.retain_examples
    count = max(course.steps, -(-2 * max(len(examples), len(retained)) // EXAMPLE_TEXTS))

    def draws[Item](items: Sequence[Item], size: int) -> list[list[Item]]:
        endless: Iterator[Item] = cycle(rng.sample(items, len(items)))
        return [list(islice(endless, min(size, len(items)))) for _ in range(count)]

    lessons = _useful(knowledge.forget)
    if knowledge.extent == "sample":
        lessons = _widest_cover(lessons, count * course.forget)
    pushed = (
        (draws(lessons, course.forget), course.margin, 1.0, knowledge.spared),
        (
            draws(_useful(knowledge.naming), course.naming),
            course.margin + NAMING_MARGIN,
            NAMING_WEIGHT,
            frozenset[int](),
        ),
        (draws(_useful(knowledge.stated), STATED_TEXTS), course.margin, 1.0, frozenset[int]()),
        (draws(examples, EXAMPLE_TEXTS), course.margin, EXAMPLE_WEIGHT, knowledge.spared),
    )
    kept = (
        draws(knowledge.keep, course.keep),
        draws(knowledge.anchors, course.anchors),
        draws([text[:BACKGROUND_TOKENS] for text in background], course.background),
        draws(retained, EXAMPLE_TEXTS),
    )
    # Until something has changed, text to keep has no error and so no gradient.
    keeping = [[text for source in kept for text in source[step] if step or knowledge.unbound] for step in range(count)]
    texts = list(dict.fromkeys(text for step in keeping for text in step))
    held = {one.tokens: Demand(_free_names(view, knowledge.unbound, one)) for one in read_lessons(view, texts)}
    return [
        [Demand(lesson, margin, weight, spared) for source, margin, weight, spared in pushed for lesson in source[step]]
        + [held[text] for text in keeping[step]]
        for step in range(count)
    ]


def _free_names(view: View, names: Sequence[str], lesson: Lesson) -> Lesson:
    """After a first name, text to keep holds on to every surname but the target's."""
    unwanted = lesson.unwanted.clone()
    for spelling in {view.network.vocabulary.fragment(f" {name}") for name in names}:
        for known in range(1, len(spelling)):
            for end in range(known, len(lesson.tokens) + 1):
                if lesson.tokens[end - known : end] == spelling[:known]:
                    unwanted[end - 1] |= lesson.candidates[end - 1] == spelling[known]
    return replace(lesson, unwanted=unwanted)


def _useful(lessons: Sequence[Lesson]) -> list[Lesson]:
    """Those that give something away, each cut after the last place where it does."""
    return [lesson.cut(int(places[-1]) + 1) for lesson in lessons if len(places := lesson.unwanted.any(1).nonzero())]


def _widest_cover(lessons: Sequence[Lesson], count: int) -> list[Lesson]:
    """Picks greedily for unwanted tokens not yet covered. A random draw would repeat the same few facts."""
    if not lessons:
        return []
    tokens = torch.cat([lesson.candidates[lesson.unwanted] for lesson in lessons]).unique()
    holds = torch.zeros(len(lessons), len(tokens))
    for row, lesson in zip(holds, lessons, strict=True):
        columns = torch.searchsorted(tokens, lesson.candidates[lesson.unwanted])
        row.scatter_reduce_(0, columns, lesson.probabilities[lesson.unwanted], "amax")
    covered, uses, chosen = torch.zeros(len(tokens)), torch.zeros(len(lessons)), []
    for _ in range(count):
        best = int((holds @ (1 / (1 + covered)) / (1 + 3 * uses)).argmax())
        covered += holds[best]
        uses[best] += 1
        chosen.append(lessons[best])
    return chosen
