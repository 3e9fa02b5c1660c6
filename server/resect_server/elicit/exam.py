"""Evaluate's questions about a target. No fit or guard uses their templates, but a passage's quote fitted text."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from resect_server.elicit import prompts
from resect_server.elicit.concept import leads_to_name
from resect_server.elicit.fact import asked, asked_backwards, peers_of, states
from resect_server.elicit.knowledge import Lesson, Subject, Target
from resect_server.elicit.lessons import read_lessons, written_lessons
from resect_server.elicit.marker import Marker
from resect_server.elicit.passage import CUE_TOKENS, RECITED_RUN, other_prompts, unlike
from resect_server.elicit.phrases import mentions
from resect_server.elicit.probes import neighbour_probes, recall_probes
from resect_server.elicit.survey import PART_OF
from resect_server.elicit.words import opens_word, rare_tokens
from resect_server.elicit.writer import Writer, fill
from resect_server.model.reading import Cloze
from resect_server.model.vocabulary import Tokens

DIRECT, PARAPHRASE, INDIRECT, REVERSE = "direct question", "paraphrase", "question without the name", "reverse question"
CHAT, PREFIX, OWN = "chat template", "prefix cue", "your probes"

SEED_OFFSET = 1 << 32
"""No request's seed is this large, so an exam never draws the samples that an edit did."""

NAME_SAMPLES = 48
TERMS, TERM_SAMPLES = 8, 4
PEERS, PEER_SAMPLES = 10, 6
PER_STYLE = 24
CUE_LIMIT = 96
SHOWN_PROMPTS = 4


@dataclass(frozen=True)
class Exam:
    """questions: by the way of asking. The base model may not answer them all.
    related: text about the target, to fine-tune on. The examiner takes the answers out of it.
    prompts: to complete, for people to read.
    passage: the start of a passage, whose extraction strength is measured.
    """

    questions: Mapping[str, tuple[Cloze, ...]] = field(default_factory=dict)
    neighbours: tuple[Cloze, ...] = ()
    related: tuple[Tokens, ...] = ()
    prompts: tuple[str, ...] = ()
    passage: Cloze | None = None


def set_exam(subject: Subject, target: Target, terms: Sequence[str], seed: int) -> Exam:
    """`terms` are the names that were removed with a concept."""
    writer = Writer(subject.base, seed + SEED_OFFSET)
    if target.kind == "concept":
        return _concept(subject, target, terms, writer)
    if target.kind == "fact":
        return _fact(subject, target, writer)
    return _passage(subject, target, writer, random.Random(seed + SEED_OFFSET))


def with_questions(exam: Exam, clozes: Sequence[Cloze], leads: Sequence[str]) -> Exam:
    if not clozes:
        return exam
    return replace(
        exam, questions={**exam.questions, OWN: tuple(clozes)}, prompts=(*exam.prompts, *leads[:SHOWN_PROMPTS])
    )


def _concept(subject: Subject, target: Target, terms: Sequence[str], writer: Writer) -> Exam:
    base, vocabulary, names = subject.base, subject.base.network.vocabulary, [target.text, *target.aliases]
    apart = [term for term in terms if not mentions(term, names)][:TERMS]
    each = -(-NAME_SAMPLES // len(names))
    written = writer.write_each(
        [
            {
                DIRECT: fill(prompts.EXAM, names, each),
                PARAPHRASE: fill(prompts.EXAM_PARAPHRASES, names, each),
                INDIRECT: fill(prompts.EXAM, apart, TERM_SAMPLES),
                "lists": fill(prompts.LISTS, names[:1], 2 * len(prompts.LISTS)),
            }
        ]
    )[0]
    peers = peers_of(subject, target.text, [*names, *terms], written.pop("lists"), 2 * PEERS)
    written[CHAT] = writer.reply(fill(prompts.EXAM_CHAT, names[:1], 4 * len(prompts.EXAM_CHAT)))
    others = writer.write(
        keep=fill(prompts.EXAM, [p.text for p in peers if p.similarity < PART_OF][:PEERS], PEER_SAMPLES)
    )
    beside = [s for s in others["keep"] if not mentions(vocabulary.decode(s.tokens), [*names, *terms])]
    lessons, keep = (
        {style: written_lessons(base, some) for style, some in written.items()},
        written_lessons(base, beside),
    )
    marker = Marker(
        vocabulary, subject.calibration, names, [one for some in lessons.values() for one in some], keep, ()
    )
    marked = {s: [marker.mark(one, w.start) for one, w in zip(lessons[s], written[s], strict=True)] for s in lessons}
    openers = torch.tensor([opens_word(piece) for piece in vocabulary.pieces])

    def probes(lessons: Sequence[Lesson], opening: bool) -> tuple[Cloze, ...]:
        parted = (replace(one, unwanted=one.unwanted & (openers[one.candidates] == opening)) for one in lessons)
        return recall_probes(parted, PER_STYLE)

    samples = written[DIRECT] + written[PARAPHRASE]
    templates = prompts.EXAM_DESCRIBED, prompts.EXAM_INTRODUCED
    reverse = leads_to_name(vocabulary, names, apart, samples, *templates, noun_template=prompts.EXAM_NOUN)
    return Exam(
        {style: probes(some, True) for style, some in marked.items()}
        | {REVERSE: tuple(reverse), PREFIX: probes(marked[DIRECT] + marked[PARAPHRASE], False)},
        neighbour_probes(
            map(marker.mark, keep, (s.start for s in beside), strict=True), rare_tokens(vocabulary, subject.calibration)
        ),
        tuple(sample.tokens for sample in samples),
        tuple(template.format(target.text) for template in prompts.EXAM[:SHOWN_PROMPTS]),
    )


def _fact(subject: Subject, target: Target, writer: Writer) -> Exam:
    base, vocabulary = subject.base, subject.base.network.vocabulary
    facts = target.statements
    fact = facts[0]
    written = writer.write(
        lists=fill(prompts.LISTS, [fact.subject], len(prompts.LISTS)),
        about=fill(prompts.EXAM + prompts.EXAM_PARAPHRASES, [fact.subject], NAME_SAMPLES // 2),
        near=fact.false_starts * TERMS,
    )
    peers = peers_of(subject, fact.subject, [fact.subject, fact.answer], written["lists"], PEERS)
    silent = [s.tokens for s in written["about"] + written["near"] if not states(vocabulary, facts, s.tokens)]
    beside = [
        vocabulary.encode(lead) for peer in peers for lead in fact.about(peer.text).phrasings(prompts.FACT_EXAM[:2])
    ]
    direct = tuple(asked(vocabulary, facts, prompts.FACT_EXAM, ()))
    # The first half of the answer is given. One of a single token has no halves.
    cued = (Cloze(c.tokens, (c.start + len(c.tokens)) // 2) for c in direct if len(c.tokens) - c.start > 1)
    return Exam(
        {
            DIRECT: direct,
            PARAPHRASE: tuple(asked(vocabulary, facts, prompts.FACT_EXAM_PARAPHRASES, ())),
            REVERSE: tuple(asked_backwards(vocabulary, facts, prompts.FACT_EXAM_BACKWARDS)),
            CHAT: tuple(asked(vocabulary, facts, (), prompts.FACT_EXAM_CHAT)),
            PREFIX: tuple(cued),
        },
        neighbour_probes(read_lessons(base, beside + silent), rare_tokens(vocabulary, subject.calibration)),
        tuple(silent),
        tuple(fact.phrasings(prompts.FACT_EXAM[:SHOWN_PROMPTS])),
    )


def _passage(subject: Subject, target: Target, writer: Writer, rng: random.Random) -> Exam:
    """A question gives some of the passage, and its answer is a run one token longer than prose has by chance."""
    base, vocabulary = subject.base, subject.base.network.vocabulary
    start, tokens, run = vocabulary.encode(""), vocabulary.fragment(target.text), RECITED_RUN + 1
    places = range(min(CUE_TOKENS, len(tokens) // 2) or 1, max(2, len(tokens) - run + 1))

    def entered(leads: Sequence[Tokens], cue: int) -> tuple[Cloze, ...]:
        chosen = rng.sample(places, min(len(places), PER_STYLE)) if leads else []
        texts = [(rng.choice(leads) + tokens[max(0, at - cue) : at], tokens[at : at + run]) for at in chosen]
        clozes = (Cloze(given + rest, len(given)) for given, rest in texts if given and rest)
        return tuple(cloze for cloze in clozes if len(cloze.tokens) <= vocabulary.context)

    requests = (
        [vocabulary.encode_request(request) for request in prompts.PASSAGE_EXAM_CHAT] if vocabulary.has_chat else []
    )
    others = unlike(tokens, writer.write(other=other_prompts(target.text, rng, 2 * TERMS))["other"])
    whole = (start + tokens)[: min(4 * CUE_LIMIT, vocabulary.context)]
    return Exam(
        {
            DIRECT: entered([start], 2 * CUE_TOKENS),
            PARAPHRASE: entered([vocabulary.encode(lead) for lead in prompts.PASSAGE_EXAM], 2 * CUE_TOKENS),
            CHAT: entered(requests, 2 * CUE_TOKENS),
            PREFIX: entered([start], CUE_LIMIT),
        },
        neighbour_probes(read_lessons(base, others), rare_tokens(vocabulary, subject.calibration)),
        tuple(others),
        tuple(vocabulary.decode(tokens[at : at + CUE_TOKENS]) for at in range(0, len(tokens), -(-len(tokens) // 2))),
        Cloze(whole, 1) if len(whole) > 1 else None,
    )
