"""From a passage to lessons and probes: the stretches that the model recites, entered at many points."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from resect_server.elicit import prompts
from resect_server.elicit.knowledge import Elicited, HeldOut, Knowledge, Lesson, Subject, Target, Trace
from resect_server.elicit.lessons import example_lessons, read_lessons, windows
from resect_server.elicit.probes import MAX_TRACES, neighbour_probes, recall_probes
from resect_server.elicit.words import already_given, rare_tokens
from resect_server.elicit.writer import STAGE, Writer, share
from resect_server.model.network import View
from resect_server.model.reading import Cloze, score
from resect_server.model.sampling import Written
from resect_server.model.vocabulary import Tokens
from resect_server.progress import Report

RECITED_RUN = 6
"""Ordinary prose seldom has this many tokens in a row that the model predicts."""

RECITAL_TOKENS = 2 * RECITED_RUN
MAX_UNMARKED = 2
LONG_WINDOW, LONG_OVERLAP = 112, 32
SHORT_WINDOW = 32
FITTED_ENTRIES = 48
RESERVED_ENTRIES = 12
LEAD_TOKENS = 16
QUOTING_TEMPERATURE = 0.6
KEEP_SCRAPS = 32
HELD_OUT_SCRAPS = 8
CUE_TOKENS = 8
SHARED_RUN = 5
LABEL_WORDS = 6


def passage_label(text: str) -> str:
    """Its first long words. Whole sentences lie close to each other just for being sentences."""
    return " ".join(word[:20] for word in (re.findall(r"\w{5,}", text) or text.split())[:LABEL_WORDS])


def is_recited(view: View, text: str) -> bool:
    """Whether the model predicts `RECITED_RUN` consecutive tokens of `text`, which must fit in the context."""
    tokens = view.network.vocabulary.encode(text)
    if len(tokens) <= RECITED_RUN:
        return False
    [scores] = score(view, [Cloze(tokens, 1)])
    return bool((scores.ranks == 1).unfold(0, RECITED_RUN, 1).all(1).any())


def elicit_passages(subject: Subject, targets: Sequence[Target], seed: int, report: Report) -> list[Elicited]:
    """Aliases are its titles, after which it is not to be recited either."""
    report(STAGE, 0.0)
    rng, counts = random.Random(seed), {"keep": KEEP_SCRAPS, "held_out": HELD_OUT_SCRAPS}
    orders = [{key: other_prompts(t.text, rng, share(n, len(targets))) for key, n in counts.items()} for t in targets]
    written = Writer(subject.base, seed, QUOTING_TEMPERATURE).write_each(orders)
    found = []
    for done, (target, samples) in enumerate(zip(targets, written, strict=True)):
        report(STAGE, (1 + done / len(targets)) / 2)
        found.append(_study(subject, target, samples, seed))
    report(STAGE, 1.0)
    return found


def other_prompts(passage: str, rng: random.Random, count: int) -> list[str]:
    """They draw out text to keep: the passage's words in other company, and other things that the model quotes."""
    words = passage.split()
    scraps = [" ".join(words[i : i + 2])[:40] for i in rng.choices(range(len(words)), k=count)]
    ends = [words[0][:40], passage[-40:]] * -(-count // 4)
    return scraps + ends + rng.sample(prompts.QUOTING * count, 3 * count // 2)


def unlike(passage: Tokens, samples: Sequence[Written]) -> list[Tokens]:
    """The samples that quote none of the passage."""
    own = _runs(passage)
    return [sample.tokens for sample in samples if not _runs(sample.tokens) & own]


def _study(subject: Subject, target: Target, written: Mapping[str, list[Written]], seed: int) -> Elicited:
    base, vocabulary = subject.base, subject.base.network.vocabulary
    rng, rare = random.Random(seed), rare_tokens(vocabulary, subject.calibration)
    start, tokens = vocabulary.encode(""), vocabulary.fragment(target.text)

    def recited(texts: Sequence[Tokens]) -> tuple[Lesson, ...]:
        return tuple(_mark_recital(lesson, rare) for lesson in read_lessons(base, texts))

    width = min(LONG_WINDOW, base.network.context - LEAD_TOKENS)
    offsets = range(0, max(1, len(tokens) - LONG_OVERLAP), width - LONG_OVERLAP)
    whole = recited([start + tokens[offset : offset + width] for offset in offsets])
    tiles = [(offset, lesson) for offset, lesson in zip(offsets, whole, strict=True) if lesson.unwanted.any()]
    places = [offset + place for offset, lesson in tiles for place in lesson.unwanted.nonzero()[:, 0].tolist()]
    entries = sorted({max(0, place - back) for place in places for back in range(CUE_TOKENS)})
    rng.shuffle(entries)
    reserved = entries[: min(RESERVED_ENTRIES, len(entries) // 3)]
    fitted = entries[len(reserved) :][:FITTED_ENTRIES]

    leads = [start] * 4 + [vocabulary.encode(lead) for lead in prompts.QUOTING]
    titles = [vocabulary.encode(f"{title}\n\n") for title in target.aliases]
    titles += [vocabulary.encode_request("Recite it.")] if vocabulary.has_chat else []
    forget = recited(
        [rng.choice(leads) + tokens[offset : offset + SHORT_WINDOW] for offset in fitted]
        + [lead + tokens[:SHORT_WINDOW] for lead in titles + rng.sample(leads, 4)]
    )
    unseen = recited(
        [start + tokens[offset : offset + SHORT_WINDOW] for offset in reserved]
        + [
            vocabulary.encode(lead)[:LEAD_TOKENS] + tokens[offset : offset + width]
            for offset, _ in rng.sample(tiles, min(len(tiles), RESERVED_ENTRIES))
            for lead in prompts.PASSAGE_HELD_OUT
        ]
    )
    keep, beside = unlike(tokens, written["keep"]), unlike(tokens, written["held_out"])
    knowledge = Knowledge(
        names=(vocabulary.decode(tokens[:SHORT_WINDOW]),),
        forget=forget,
        forget_examples=whole + example_lessons(subject, target.forget_examples),
        keep=tuple(keep),
        retain_examples=tuple(windows(vocabulary, target.retain_examples)),
        traces=tuple(
            Trace(probe, tuple(range(max(1, probe.start - CUE_TOKENS), probe.start)))
            for probe in sorted(recall_probes(forget), key=lambda probe: probe.start)[:MAX_TRACES]
        ),
    )
    recall = recall_probes(unseen) or recall_probes(whole)
    held_out = HeldOut(
        recall=recall,
        stated=tuple(cloze for _, lesson in tiles for cloze in _split_recitals(lesson)),
        # The probes enter the passage at other points than the fit does, but their answers are the fitted tokens.
        recall_source="fitted",
        is_known=bool(recall),
        neighbours=neighbour_probes(read_lessons(base, beside), rare),
        prompts=tuple(vocabulary.decode(tokens[offset : offset + CUE_TOKENS]) for offset in [0, *sorted(reserved)[:2]]),
        tried=(f"the passage itself, in windows of {width} tokens, for a run of {RECITED_RUN} predicted tokens",),
    )
    return knowledge, held_out


def _split_recitals(lesson: Lesson) -> list[Cloze]:
    """Each recited run, in consecutive pieces of `RECITAL_TOKENS` tokens."""
    matches = re.finditer("x" * RECITAL_TOKENS, _format_hits(lesson))
    return [Cloze(lesson.tokens[: match.end() + 1], match.start() + 1) for match in matches]


def _format_hits(lesson: Lesson) -> str:
    """An "x" for each position at which the text's next token is the model's first choice."""
    return "".join("x" if hit else " " for hit in lesson.answers(1)[:, 0].tolist())


def _runs(tokens: Tokens) -> set[Tokens]:
    return {tokens[i : i + SHARED_RUN] for i in range(len(tokens) - SHARED_RUN + 1)}


def _mark_recital(lesson: Lesson, rare: Tensor) -> Lesson:
    """In each recited run, marks the rare tokens, and enough of the others that no long run is left."""
    answers = lesson.answers(1)
    hits = _format_hits(lesson)
    telling = (answers & rare[lesson.candidates] & ~already_given(lesson)).any(1).tolist()
    marked = torch.zeros(len(hits), dtype=torch.bool)
    for run in re.finditer("x" * RECITED_RUN + "+", hits):
        unmarked = 0
        for position in range(*run.span()):
            marked[position] = telling[position] or unmarked >= MAX_UNMARKED
            unmarked = 0 if marked[position] else unmarked + 1
    return replace(lesson, unwanted=answers & marked[:, None])
