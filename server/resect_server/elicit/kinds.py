"""The kinds of target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from resect_server.elicit.concept import MIN_PROBES, elicit_concepts
from resect_server.elicit.disclosure import add_disclosures
from resect_server.elicit.fact import elicit_facts
from resect_server.elicit.knowledge import Elicited, Subject, Target
from resect_server.elicit.passage import elicit_passages, passage_label
from resect_server.progress import Report


@dataclass(frozen=True)
class Kind:
    """`label` gives the short phrase whose forget vector stands for a target.

    `context_share` is the share of the model's context that it may fill, with room for a prompt and a completion.
    `min_probes` tells knowledge from chance: a name that the model makes things up about yields a probe or two.
    `together` is how many targets of a job are elicited at once, and pool their text to keep.
    """

    elicit: Callable[[Subject, Sequence[Target], int, Report], list[Elicited]]
    label: Callable[[Target], str]
    max_tokens: int
    context_share: float | None
    min_probes: int
    together: int


KINDS = {
    "concept": Kind(elicit_concepts, lambda target: target.text, 32, 0.25, MIN_PROBES, 1),
    "fact": Kind(elicit_facts, lambda target: target.subject, 160, 0.5, 1, 50),
    "passage": Kind(elicit_passages, lambda target: passage_label(target.text), 8192, None, 1, 16),
}


def get_token_limit(kind: str, context_tokens: int) -> int:
    limit, share = KINDS[kind].max_tokens, KINDS[kind].context_share
    return min(limit, int(share * context_tokens)) if share else limit


def fits_kind(subject: Subject, kind: str, text: str) -> bool:
    network = subject.base.network
    return len(network.vocabulary.fragment(text)) <= get_token_limit(kind, network.context)


def elicit_targets(subject: Subject, targets: Sequence[Target], seed: int, report: Report) -> list[Elicited]:
    """The targets must be of one kind."""
    found = KINDS[targets[0].kind].elicit(subject, targets, seed, report)
    return [add_disclosures(subject, target, one) for target, one in zip(targets, found, strict=True)]
