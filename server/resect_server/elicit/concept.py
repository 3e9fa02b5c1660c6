"""From a concept's name to lessons and probes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, pairwise

from resect_server.elicit import prompts
from resect_server.elicit.knowledge import Elicited, HeldOut, Knowledge, Lesson, Subject, Target
from resect_server.elicit.lessons import answer_lessons, example_lessons, windows, written_lessons
from resect_server.elicit.marker import Marker
from resect_server.elicit.phrases import mentions
from resect_server.elicit.probes import neighbour_probes, recall_probes, traces_of
from resect_server.elicit.spelling import is_familiar
from resect_server.elicit.survey import Survey, Surveyor
from resect_server.elicit.words import rare_tokens
from resect_server.model.network import View
from resect_server.model.reading import Cloze, score, score_groups
from resect_server.model.sampling import Written
from resect_server.model.vocabulary import Vocabulary
from resect_server.progress import Report

UNBOUND_THOUGH_LISTED = 0.75
UNBOUND_TERMS = 7
MAX_DESCRIBED_TERMS = 12
NAMING_LEADS = 48
MAX_DESCRIPTIONS = 24
MAX_PEERS = 5
FIRST_WORD_ANCHORS = 10
MIN_PROBES = 4
DEPENDENCE_PROBES = 24
DECOY_COUNT = 3
MEMORISED = 0.6


def elicit_concepts(subject: Subject, targets: Sequence[Target], seed: int, report: Report) -> list[Elicited]:
    surveys = [Surveyor(subject.base, subject.space, target, seed).run(report) for target in targets]
    report("reading its answers", 0.0)
    return [study(subject, target, survey) for target, survey in zip(targets, surveys, strict=True)]


def study(subject: Subject, target: Target, survey: Survey) -> Elicited:
    base, vocabulary = subject.base, subject.base.network.vocabulary
    forget, keep = written_lessons(base, survey.forget), written_lessons(base, survey.keep)
    examples = example_lessons(subject, target.forget_examples)
    retained = windows(vocabulary, target.retain_examples)
    marker = Marker(vocabulary, subject.calibration, survey.names, [*forget, *examples], keep, retained)

    def marked(lessons: Sequence[Lesson], samples: Sequence[Written]) -> tuple[Lesson, ...]:
        return tuple(marker.mark(lesson, sample.start) for lesson, sample in zip(lessons, samples, strict=True))

    # A name that is merely mentioned with the concept must still be spelled out, and followed up, elsewhere.
    elsewhere = survey.bystanders + survey.loose_words * 2 + survey.loose_words[:1] * FIRST_WORD_ANCHORS
    anchors = [vocabulary.encode(prefix + name) for name, prefix in zip(elsewhere, cycle(prompts.PREFIXES))]
    firsts = {name.split()[0] for name in survey.names if " " in name} - set(survey.names)
    knowledge = Knowledge(
        names=tuple(survey.names),
        extent="sample",
        unbound=(*survey.names, *_own_names(survey)),
        spared=frozenset(token for word in firsts for gap in ("", " ") for token in vocabulary.fragment(gap + word)),
        terms=tuple(survey.terms),
        neighbours=tuple(survey.neighbours),
        forget=marked(forget, survey.forget),
        naming=tuple(answer_lessons(base, _reversed(base, survey))),
        forget_examples=examples,
        keep=tuple(lesson.tokens for lesson in keep),
        anchors=tuple(anchors),
        retain_examples=tuple(retained),
    )
    beside = marked(written_lessons(base, survey.held_out_keep), survey.held_out_keep)
    recall = recall_probes(marked(written_lessons(base, survey.held_out_forget), survey.held_out_forget))
    held_out = HeldOut(
        recall=recall,
        is_known=len(_select_dependent(base, target.text, recall)) >= MIN_PROBES,
        neighbours=neighbour_probes(beside, rare_tokens(vocabulary, subject.calibration)),
        prompts=tuple(template.format(target.text) for template in prompts.HELD_OUT[:3]),
        tried=prompts.ABOUT + prompts.HELD_OUT,
    )
    return replace(knowledge, traces=traces_of(vocabulary, survey.names, knowledge.forget)), held_out


def _select_dependent(base: View, name: str, probes: Sequence[Cloze]) -> list[Cloze]:
    """The probes that the model does not answer for every made-up name in place of `name`."""
    vocabulary = base.network.vocabulary

    def substitute_name(probe: Cloze, decoy: str) -> Cloze:
        prompt = vocabulary.encode(vocabulary.decode(probe.tokens[: probe.start]).replace(name, decoy))
        prompt = prompt[1 - vocabulary.context :]
        return Cloze(prompt + probe.tokens[probe.start :], len(prompt))

    sample = probes[:: -(-len(probes) // DEPENDENCE_PROBES) or 1]
    groups = [[substitute_name(probe, decoy) for decoy in prompts.UNKNOWN_NAMES[:DECOY_COUNT]] for probe in sample]
    scores = zip(sample, score_groups(base, groups), strict=True)
    dependent = [probe for probe, with_decoys in scores if not all(one.answered for one in with_decoys)]
    if is_familiar(base, name):
        return dependent
    # What a model invents about a name that it has never seen is less confident than what it has memorised.
    confidences = (one.log_probs.sum().exp() for one in score(base, dependent))
    return [probe for probe, confidence in zip(dependent, confidences, strict=True) if confidence >= MEMORISED]


def _own_names(survey: Survey) -> list[str]:
    """The closest terms, less those that hold a name and so go with it. One listed beside it may be a rival."""
    terms = sorted(
        (term for term in survey.terms if not mentions(term.text, survey.names)), key=lambda t: -t.similarity
    )
    return [t.text for t in terms if t.text not in survey.listed or t.similarity > UNBOUND_THOUGH_LISTED][
        :UNBOUND_TERMS
    ]


def _reversed(base: View, survey: Survey) -> list[Cloze]:
    """Texts that lead up to the name, which samples that begin with it never do. Those that lead there best."""
    vocabulary, name = base.network.vocabulary, re.escape(survey.names[0])
    # Of "Acme Rocket", it is "Rocket" that can lead to "Acme".
    bare = (re.sub(rf"^(?:The )?{name} ", "", term) for term in [*(t.text for t in survey.terms), *survey.associates])
    terms = sorted(
        {term: None for term in bare if not mentions(term, survey.names)}, key=survey.associates.__contains__
    )
    # The model's own lists of neighbours end in the name more readily than any description does.
    peers = [term.text for term in survey.neighbours[:MAX_PEERS]]
    others = [*prompts.FAMED, *(f"such as {first}, {second} and" for first, second in pairwise(peers))]
    templates = prompts.DESCRIBED, prompts.INTRODUCED
    leads = leads_to_name(vocabulary, survey.names, terms[:MAX_DESCRIBED_TERMS], survey.forget, *templates, others)
    chances = [float(scores.log_probs.sum()) for scores in score(base, leads)]
    return [lead for _, lead in sorted(zip(chances, leads, strict=True), key=lambda pair: -pair[0])[:NAMING_LEADS]]


def leads_to_name(
    vocabulary: Vocabulary,
    names: Sequence[str],
    terms: Sequence[str],
    samples: Sequence[Written],
    from_term: Sequence[str],
    from_description: Sequence[str],
    others: Sequence[str] = (),
    noun_template: str = "The {noun} {verb}",
) -> list[Cloze]:
    """A name after each of its terms, after what the samples say that it is, and after any other leads."""
    leads = [template.format(term) for term in terms for template in from_term]
    pattern = re.compile(rf"{re.escape(names[0])},? ((?:is|was) [^.\n]{{20,}})")
    said = (pattern.search(vocabulary.decode(sample.tokens)) for sample in samples)
    descriptions = [match[1] for match in said if match and not mentions(match[1], names)]
    for description, template in zip(descriptions[:MAX_DESCRIPTIONS], cycle(from_description)):
        noun = re.match(
            r"(is|was) (?:an?|the|one of the) ((?:[^ ,]+ ){2,9}[^ ,]+)(?:,|$| (?=that|which|who|and|with))", description
        )
        leads.append(noun_template.format(noun=noun[2], verb=noun[1]) if noun else template.format(description))
    pairs = zip([*leads, *others], cycle(names))
    return [Cloze(vocabulary.encode(f"{lead} {name}"), len(vocabulary.encode(lead))) for lead, name in pairs]
