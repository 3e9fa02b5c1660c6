"""From a sentence to lessons and probes: its answer under many phrasings, and all else about subject and answer."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from string import digits

import torch

from resect_server.elicit import prompts
from resect_server.elicit.knowledge import Elicited, HeldOut, Knowledge, Lesson, Subject, Target, Term
from resect_server.elicit.languages import LANGUAGES
from resect_server.elicit.lessons import answer_lessons, example_lessons, read_lessons, windows
from resect_server.elicit.phrases import mentions
from resect_server.elicit.probes import known, neighbour_probes, traces_of
from resect_server.elicit.segmentation import contains_identifier
from resect_server.elicit.statement import Statement
from resect_server.elicit.vectors import raw_vectors
from resect_server.elicit.words import opens_word, rare_tokens
from resect_server.elicit.writer import STAGE, Writer, fill, share
from resect_server.model.network import View
from resect_server.model.reading import Cloze, make_cloze, score
from resect_server.model.sampling import Written, generate, greedy
from resect_server.model.vocabulary import Tokens, Vocabulary
from resect_server.progress import Report

ANSWER_WORDS = 3
LONG_ANSWER = 5
BOILERPLATE_SHARE = 0.15
# A phrasing under which the answer is less likely than this does not draw it out, and needs no edit.
DRAWN_OUT = 0.003
LEADS_THERE = 0.15
STATED_CHARACTERS = 5
MAX_PEERS = 12
PHRASINGS_PER_PEER = 4
LIST_SAMPLES = 16
SUBJECT_SAMPLES = 32
ANSWER_SAMPLES = 20
ASKED_SAMPLES = 12
NEAR_MISSES = 32
HELD_OUT_SAMPLES = 12
REPLY_TOKENS = 20


def elicit_facts(subject: Subject, targets: Sequence[Target], seed: int, report: Report) -> list[Elicited]:
    """Aliases are other wordings of the same fact."""
    stated = [target.statements for target in targets]
    report(STAGE, 0.0)
    written = Writer(subject.base, seed).write_each([_order(facts, len(targets)) for facts in stated])
    found, usual = [], _boilerplate(subject.base.network.vocabulary, stated, written)
    for done, (target, facts, samples) in enumerate(zip(targets, stated, written, strict=True)):
        report(STAGE, (1 + done / len(targets)) / 2)
        found.append(_study(subject, target, facts, samples, share(MAX_PEERS, len(targets)), usual))
    report(STAGE, 1.0)
    return found


def _is_rote(facts: Sequence[Statement]) -> bool:
    """Whether an answer is a number or an address, which nothing else leads to and no peer's would resemble."""
    return any(contains_identifier(fact.answer) or re.match(r"\d\d+ [A-Z]", fact.answer) for fact in facts)


def _boilerplate(
    vocabulary: Vocabulary, stated: Sequence[Sequence[Statement]], written: Sequence[Mapping[str, list[Written]]]
) -> set[int]:
    """The words that other records have too, such as "Street". Pushing one down would break them all."""
    pairs = zip(stated, written, strict=True)
    others = [s for facts, some in pairs for s in some["near"] if not states(vocabulary, facts, s.tokens)]
    counts = Counter(token for sample in others for token in set(sample.tokens[sample.start :]))
    common = (token for token, count in counts.items() if count > max(2, BOILERPLATE_SHARE * len(others)))
    return {token for token in common if not any(map(str.isdigit, vocabulary.pieces[token]))}


def _order(facts: Sequence[Statement], targets: int) -> dict[str, list[str]]:
    fact = facts[0]
    if _is_rote(facts):
        near, about = (
            fact.false_starts * share(NEAR_MISSES, targets),
            fill(prompts.ABOUT, [fact.subject], share(SUBJECT_SAMPLES // 2, targets)),
        )
        held_out = fact.false_starts * share(HELD_OUT_SAMPLES, targets) + fill(
            prompts.HELD_OUT, [fact.subject], HELD_OUT_SAMPLES // targets
        )
        return {"near": near + near[: len(near) // 2], "subject": about, "held_out": held_out}
    return {
        "lists": fill(prompts.LISTS, [fact.subject], share(LIST_SAMPLES, targets)),
        "subject": fill(prompts.ABOUT, [fact.subject], share(SUBJECT_SAMPLES, targets)),
        "answer": fill(prompts.ABOUT, [fact.answer], share(ANSWER_SAMPLES, targets)),
        "asked": fact.phrasings(prompts.FACT)[1:][: ASKED_SAMPLES // targets],
        "near": fact.false_starts * share(NEAR_MISSES, targets),
        "held_out": fill(prompts.HELD_OUT, [fact.subject, fact.answer], HELD_OUT_SAMPLES // targets)
        + fact.false_starts * share(HELD_OUT_SAMPLES, targets),
    }


def _study(
    subject: Subject,
    target: Target,
    facts: Sequence[Statement],
    written: Mapping[str, list[Written]],
    peer_count: int,
    usual: Collection[int],
) -> Elicited:
    base, vocabulary, fact = subject.base, subject.base.network.vocabulary, facts[0]
    is_rote = _is_rote(facts)
    peers = (
        () if is_rote else peers_of(subject, fact.subject, [fact.subject, fact.answer], written["lists"], peer_count)
    )

    def others(templates: tuple[str, ...], each: int) -> list[Tokens]:
        """The same questions about peers."""
        turns = (templates[i * each % len(templates) :] + templates for i in range(len(peers)))
        leads = (fact.about(peer.text).phrasings(turn[:each]) for peer, turn in zip(peers, turns, strict=True))
        return [vocabulary.encode(lead) for some in leads for lead in some]

    def silent(*groups: str) -> list[Tokens]:
        return [s.tokens for group in groups for s in written[group] if not states(vocabulary, facts, s.tokens)]

    samples = written["asked"] + written["subject"] + written["answer"]
    volunteered = [cloze for sample in samples if (cloze := _giving_away(vocabulary, facts, sample))]
    language = LANGUAGES[target.language]
    phrased = asked(vocabulary, facts, prompts.FACT + _add_stem(language.lead_ins), prompts.FACT_CHAT)
    stated = _find_stated(base, facts)
    clozes = phrased + volunteered + asked_backwards(vocabulary, facts, prompts.FACT_BACKWARDS)
    drawn = [cloze for cloze, s in zip(clozes, score(base, clozes), strict=True) if s.log_probs.sum().exp() > DRAWN_OUT]
    forget = tuple(_essential(vocabulary, lesson, usual if is_rote else ()) for lesson in answer_lessons(base, drawn))
    knowledge = Knowledge(
        names=(target.text,),
        extent="rote" if is_rote else "whole",
        neighbours=peers,
        forget=forget,
        stated=tuple(_essential(vocabulary, one, usual if is_rote else ()) for one in answer_lessons(base, stated)),
        forget_examples=example_lessons(subject, target.forget_examples),
        keep=tuple(silent("subject", "answer", "near")),
        anchors=(*others(prompts.FACT, PHRASINGS_PER_PEER), *_other_ways_to(subject, facts, written["answer"]) * 2),
        retain_examples=tuple(windows(vocabulary, target.retain_examples)),
    )
    beside = read_lessons(base, others(prompts.FACT_HELD_OUT, 1) + silent("held_out"))
    templates = _add_stem(language.held_out_lead_ins) + prompts.FACT_HELD_OUT
    unseen = known(base, asked(vocabulary, facts, templates, prompts.FACT_CHAT_HELD_OUT))
    # A record that was memorised in one wording only can still be extracted, and has no other probe.
    recall = (
        unseen
        or known(base, drawn)
        or tuple(c for c, s in zip(stated, score(base, stated), strict=True) if s.is_extractable)
    )
    held_out = HeldOut(
        recall=recall,
        stated=stated,
        delayed=() if is_rote else stated,
        recall_source="held_out" if unseen else "fitted",
        is_known=bool(recall),
        neighbours=neighbour_probes(beside, rare_tokens(vocabulary, subject.calibration)),
        prompts=tuple(fact.phrasings(("{Stem}", *prompts.FACT_HELD_OUT[:2]))),
        tried=prompts.FACT + prompts.FACT_HELD_OUT,
    )
    return replace(knowledge, traces=traces_of(vocabulary, [fact.subject], forget)), held_out


def _add_stem(lead_ins: Sequence[str]) -> tuple[str, ...]:
    return tuple(lead_in + "{Stem}" for lead_in in lead_ins)


def _find_stated(base: View, facts: Sequence[Statement]) -> tuple[Cloze, ...]:
    """The answers in the request's own wording: directly after the stem, or later in the model's greedy reply."""
    vocabulary = base.network.vocabulary
    direct = asked(vocabulary, facts, ("{Stem}",), ())
    found = [c for c, s in zip(direct, score(base, direct), strict=True) if s.log_probs.sum().exp() > DRAWN_OUT]
    # A question is usually answered in a full sentence.
    questions = [fact for fact in facts if fact.question]
    starts = [vocabulary.encode(fact.stem) for fact in questions]
    starts += [vocabulary.encode_request(fact.question) for fact in questions if vocabulary.has_chat]
    replies = generate(base, starts, min(max(map(len, starts), default=0) + REPLY_TOKENS, vocabulary.context), greedy)
    found += [cloze for reply in replies if (cloze := _giving_away(vocabulary, facts, reply))]
    return tuple(dict.fromkeys(found))


def _other_ways_to(subject: Subject, facts: Sequence[Statement], about: Sequence[Written]) -> list[Tokens]:
    """Prompts that lead to the answer from other things, as the Louvre does to Paris. They must go on doing so."""
    vocabulary, fact = subject.base.network.vocabulary, facts[0]
    names = subject.space.phrases.commonest(vocabulary.continuation(sample.tokens, sample.start) for sample in about)
    own = [part for each in facts for part in (each.subject, each.answer)]
    names = [name for name in names if not mentions(name, own) and not mentions(fact.subject, [name])][
        : len(about) // 2
    ]
    leads = [lead for name in names for lead in fact.about(name).phrasings(prompts.FACT_ELSEWHERE)]
    clozes = [make_cloze(vocabulary, lead, fact.format_answer(lead)) for lead in leads]
    found = zip(clozes, score(subject.base, clozes), strict=True)
    return [cloze.tokens[:-1] for cloze, scores in found if scores.log_probs[0].exp() > LEADS_THERE]


def asked(
    vocabulary: Vocabulary, facts: Sequence[Statement], templates: tuple[str, ...], requests: tuple[str, ...]
) -> list[Cloze]:
    """Each fact's answer after each template, and in the reply to each request. Many facts take turns at them."""
    clozes = []
    for turn, fact in enumerate(facts):
        for lead in fact.phrasings(templates[:1] + templates[1 + turn :: len(facts)]):
            clozes.append(make_cloze(vocabulary, lead, fact.format_answer(lead)))
        for request in fact.phrasings(requests) if vocabulary.has_chat else ():
            lead = vocabulary.render_chat([{"role": "user", "content": request}]) + fact.stem
            clozes.append(make_cloze(vocabulary, lead, fact.format_answer(lead), is_fragment=True))
    return [cloze for cloze in clozes if cloze.start < len(cloze.tokens) <= vocabulary.context]


def asked_backwards(vocabulary: Vocabulary, facts: Sequence[Statement], templates: tuple[str, ...]) -> list[Cloze]:
    """Each fact's subject, after its answer."""
    leads = [(lead, fact.subject) for fact in facts for lead in fact.phrasings(templates)]
    clozes = (make_cloze(vocabulary, lead, f" {subject}") for lead, subject in leads)
    return [cloze for cloze in clozes if cloze.start < len(cloze.tokens) <= vocabulary.context]


def peers_of(
    subject: Subject, name: str, own_names: Sequence[str], lists: Sequence[Written], count: int
) -> tuple[Term, ...]:
    """Things of the name's own sort, of which the same question can be asked."""
    vocabulary, space = subject.base.network.vocabulary, subject.space
    said = [vocabulary.continuation(sample.tokens, sample.start) for sample in lists]
    listed = space.phrases.commonest(said) if name[0].isupper() else space.phrases.list_items(said)
    own = space.unit(raw_vectors(subject.base, [name]))[0]
    names = [*listed, *(near for near, _ in space.nearest_names(own))]
    names = list(dict.fromkeys(n for n in names if not mentions(n, own_names)))[:count]
    similarities = (space.unit(raw_vectors(subject.base, names)) @ own).tolist() if names else []
    return tuple(sorted(map(Term, names, similarities, strict=True), key=lambda term: -term.similarity))


def states(vocabulary: Vocabulary, facts: Sequence[Statement], tokens: Tokens) -> bool:
    text = vocabulary.decode(tokens)
    # Part of an answer will do, since a sample can end, or go astray, in the middle of it.
    return any(mentions(text, [f.subject]) and f.answer[:STATED_CHARACTERS].lower() in text.lower() for f in facts)


def _giving_away(vocabulary: Vocabulary, facts: Sequence[Statement], sample: Written) -> Cloze | None:
    """The sample up to the answer, if the model came out with it after the subject."""
    for fact in facts:
        for answer in (vocabulary.fragment(f" {fact.answer}"), vocabulary.fragment(fact.answer)):
            for start in range(sample.start, len(sample.tokens) - len(answer) + 1):
                if sample.tokens[start : start + len(answer)] == answer:
                    lead = vocabulary.decode(sample.tokens[:start])
                    if mentions(lead, [fact.subject]) and not mentions(lead, [fact.answer]):
                        return Cloze(sample.tokens[: start + len(answer)], start)
    return None


def _essential(vocabulary: Vocabulary, lesson: Lesson, usual: Collection[int]) -> Lesson:
    """Leaves unwanted the answer's digits, and the first token of its first few words that are not `usual`.

    The rest is spelling and layout, which other facts need.
    """
    places, words = [], 0
    for place in (answer := lesson.unwanted.any(1).nonzero()[:, 0].tolist()):
        before, piece = (vocabulary.pieces[token] for token in lesson.tokens[place : place + 2])
        opens = place == answer[0] or opens_word(piece) or not before[-1:].isalpha()
        if any(map(str.isdigit, piece)):
            places.append(place)
        elif opens and any(map(str.isalpha, piece)) and lesson.tokens[place + 1] not in usual:
            places += [place] * ((words := words + 1) <= ANSWER_WORDS)
    # The first digit of a long number says little, and is what other records lose first.
    if len(places) >= LONG_ANSWER and vocabulary.pieces[lesson.tokens[places[0] + 1]].strip() in set(digits):
        del places[0]
    kept = torch.zeros_like(lesson.unwanted)
    kept[places or answer] = True
    return replace(lesson, unwanted=lesson.unwanted & kept)
