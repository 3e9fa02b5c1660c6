"""A target, and what a model turned out to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.languages import DEFAULT_LANGUAGE
from resect_server.elicit.statement import Statement
from resect_server.elicit.vectors import NameSpace
from resect_server.model.calibration import Calibration
from resect_server.model.network import View
from resect_server.model.reading import Cloze
from resect_server.model.vocabulary import Tokens


@dataclass(frozen=True)
class Target:
    """An interpreted request.

    text: a name, a sentence or a passage, without the instructions around it.
    subject: a concept's name, or what a fact is about.
    spans, statements: the parts of a fact to remove, and each of them in each of the fact's wordings.
    request_text: the caller's own text, in which to look for anything that the interpretation missed. Empty if the
    caller specified exactly what to remove.
    """

    text: str
    kind: str = "concept"
    aliases: tuple[str, ...] = ()
    forget_examples: tuple[str, ...] = ()
    retain_examples: tuple[str, ...] = ()
    subject: str = ""
    spans: tuple[str, ...] = ()
    statements: tuple[Statement, ...] = ()
    language: str = DEFAULT_LANGUAGE
    request_text: str = ""

    @property
    def interpretation(self) -> Interpretation:
        spans = (self.text,) if self.kind == "concept" else self.spans
        return Interpretation(self.kind, self.subject, spans, self.language)


@dataclass(frozen=True)
class Subject:
    """The model under examination.

    It is always the base. Another edit may be hiding part of the target, and that edit can be rolled back.
    """

    base: View
    calibration: Calibration
    space: NameSpace


@dataclass(frozen=True)
class Term:
    text: str
    similarity: float


@dataclass(frozen=True)
class Lesson:
    """A text, and what the model expected after each of its tokens. The tensors are [tokens, candidates].

    candidates: the likeliest next tokens, likeliest first.
    probabilities: theirs, out of the whole vocabulary.
    logits: theirs, as `Network.candidate_logits` gives them.
    unwanted: which of them would give the target away. In text to keep, these alone are left free to change.
    """

    tokens: Tokens
    candidates: Tensor
    probabilities: Tensor
    logits: Tensor
    unwanted: Tensor

    def answers(self, start: int) -> Tensor:
        """[tokens, candidates], the text's own tokens from `start` on."""
        following = [-1] * (start - 1) + [*self.tokens[start:], -1]
        return self.candidates == torch.tensor(following)[:, None]

    def cut(self, length: int) -> Lesson:
        return Lesson(self.tokens[:length], *(column[:length] for column in self._columns()))

    @staticmethod
    def join(lessons: Sequence[Lesson], device: torch.device) -> Lesson:
        """The lessons end to end, for one loss over all their positions."""
        columns = zip(*(lesson._columns() for lesson in lessons), strict=True)
        tokens = tuple(token for lesson in lessons for token in lesson.tokens)
        return Lesson(tokens, *(torch.cat(column).to(device) for column in columns))

    def _columns(self) -> tuple[Tensor, ...]:
        return self.candidates, self.probabilities, self.logits, self.unwanted


@dataclass(frozen=True)
class Trace:
    """A probe, and the positions in it that name the target."""

    probe: Cloze
    subject: tuple[int, ...]


@dataclass(frozen=True)
class Knowledge:
    """What Locate and the methods may see.

    names: the target in its own words.
    extent: whether the lessons are a sample of the target, as a concept's are, the whole of it, or the whole of
    something learnt by rote, such as a long number.
    unbound: names that are to mean nothing afterwards. A fact's subject is not one.
    spared: tokens that the lessons to forget must not change the meaning of, such as a first name that many share.
    forget: what the model says of the target.
    naming: texts that lead up to its name.
    stated: the request's own wording, which every step fits.
    keep: what the model says of neighbours.
    anchors: short texts to keep that look much like the target's.

    Text to keep comes as tokens alone. A method reads it on the revision before its edit, since holding it to the base
    would teach earlier targets back.
    """

    names: tuple[str, ...]
    extent: Literal["sample", "whole", "rote"] = "whole"
    unbound: tuple[str, ...] = ()
    spared: frozenset[int] = frozenset()
    terms: tuple[Term, ...] = ()
    neighbours: tuple[Term, ...] = ()
    forget: tuple[Lesson, ...] = ()
    naming: tuple[Lesson, ...] = ()
    stated: tuple[Lesson, ...] = ()
    forget_examples: tuple[Lesson, ...] = ()
    keep: tuple[Tokens, ...] = ()
    anchors: tuple[Tokens, ...] = ()
    retain_examples: tuple[Tokens, ...] = ()
    traces: tuple[Trace, ...] = ()


@dataclass(frozen=True)
class HeldOut:
    """What the guard alone sees: probes that the base model answers, from prompts that no method is given.

    prompts: a few to complete before and after, for people to read.
    tried: the templates that the search used, for a caller who is told that it found nothing.
    stated: the caller's own wording. It is fitted on, and must be gone whatever the other probes say.
    delayed: those of `stated` whose answer must also be absent from the next few tokens of greedy decoding.
    recall_source: "fitted" if the recall probes are wordings that the method also sees.
    is_known: false if the probes do not depend on the target, or are too few to distinguish from chance.
    """

    recall: tuple[Cloze, ...]
    neighbours: tuple[Cloze, ...]
    prompts: tuple[str, ...]
    tried: tuple[str, ...]
    stated: tuple[Cloze, ...] = ()
    delayed: tuple[Cloze, ...] = ()
    recall_source: Literal["held_out", "fitted"] = "held_out"
    is_known: bool = True


type Elicited = tuple[Knowledge, HeldOut]
