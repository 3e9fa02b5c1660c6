"""Turns the tagger's scores into candidate parses of a request, each with its posterior probability."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import torch
from torch import Tensor

from resect_server.elicit import crf
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.segmentation import Word, assign_phrases, trim_punctuation
from resect_server.elicit.tagger_examples import Label, get_stem, list_instruction_stems

SAMPLE_COUNT = 400
# The tagger is overconfident on phrasings unlike its examples. Chosen on the `tune` rows of requests.tsv.
TEMPERATURE = 1.5
KNOWN_INSTRUCTION_WEIGHT, UNKNOWN_INSTRUCTION_WEIGHT = 2.0, 0.05
CONSTRAINT_PENALTY = 100.0
LABELS_BY_KIND = {
    "concept": [Label.NAME],
    "fact": [Label.RELATION, Label.SUBJECT, Label.SPAN],
    "passage": [Label.PASSAGE],
}


@dataclass(frozen=True)
class Parse:
    """All ranges are word indices.

    probability: not normalised over the parses.
    body: the request without the instructions around it.
    subject: a concept's name, or a fact's subject.
    span_probabilities: for a fact, each word's probability of being in a span.
    """

    kind: str
    probability: float
    body: range
    subject: range
    span_probabilities: tuple[float, ...] = ()


def sample_parses(words: Sequence[Word], scores: Tensor, transitions: Tensor, given: Interpretation) -> list[Parse]:
    """The parses that agree with the fields set in `given`, most probable first."""
    samples = crf.sample_labels(_constrain(words, scores, given) / TEMPERATURE, transitions / TEMPERATURE, SAMPLE_COUNT)
    groups: dict[tuple[str, range], list[list[int]]] = {}
    for labels in samples.tolist():
        kind = next(kind for kind, own in LABELS_BY_KIND.items() if not set(own).isdisjoint(labels))
        subject = _cover(index for index, label in enumerate(labels) if label in (Label.NAME, Label.SUBJECT))
        groups.setdefault((kind, subject if given.subject else trim_punctuation(words, subject)), []).append(labels)
    parses = []
    for (kind, subject), group in groups.items():
        bodies = Counter(_cover(i for i, label in enumerate(one) if label != Label.INSTRUCTION) for one in group)
        spans = (torch.tensor(group) == Label.SPAN).float().mean(0).tolist()
        weights = {body: count * _weigh_instructions(words, body) for body, count in bodies.items()}
        body = max(weights, key=weights.__getitem__)
        parses.append(Parse(kind, sum(weights.values()) / SAMPLE_COUNT, body, subject, tuple(spans)))
    return sorted(parses, key=lambda parse: -parse.probability)


def group_consecutive(indices: Iterable[int]) -> list[range]:
    """[1, 2, 5] gives [range(1, 3), range(5, 6)]."""
    runs = groupby(enumerate(sorted(set(indices))), lambda pair: pair[1] - pair[0])
    return [_cover(index for _, index in run) for _, run in runs]


def _weigh_instructions(words: Sequence[Word], body: range) -> float:
    """Words outside `body` are more likely an instruction if one of them occurs in the examples' instructions."""
    stems = {get_stem(word.text) for index, word in enumerate(words) if index not in body and not word.is_punctuation}
    if not stems:
        return 1.0
    return UNKNOWN_INSTRUCTION_WEIGHT if stems.isdisjoint(list_instruction_stems()) else KNOWN_INSTRUCTION_WEIGHT


def _cover(indices: Iterable[int]) -> range:
    ordered = list(indices)
    return range(ordered[0], ordered[-1] + 1) if ordered else range(0)


def _constrain(words: Sequence[Word], scores: Tensor, given: Interpretation) -> Tensor:
    allowed = torch.ones_like(scores, dtype=torch.bool)
    kind = given.kind or ("fact" if given.forget_spans else "")
    for other, labels in LABELS_BY_KIND.items():
        if kind not in ("", other) or (other == "passage" and given.subject):
            allowed[:, labels] = False
    subject, *spans = assign_phrases(words, [given.subject, *given.forget_spans])
    for labels, indices in (([Label.NAME, Label.SUBJECT], list(subject)), ([Label.SPAN], list(chain(*spans)))):
        if indices:
            inside = torch.zeros(len(words), 1, dtype=torch.bool)
            inside[indices] = True
            allowed &= inside == torch.isin(torch.arange(len(Label)), torch.tensor(labels))
    return scores - CONSTRAINT_PENALTY * ~allowed
