"""Whether two targets overlap. Forget vectors find candidates, and the base model is then asked about each pair."""

import re
from collections.abc import Sequence
from itertools import cycle

import torch
from torch import Tensor

from resect_server.elicit.kinds import KINDS
from resect_server.elicit.knowledge import Target
from resect_server.elicit.phrases import mentions
from resect_server.elicit.vectors import NameSpace, raw_vectors
from resect_server.model.network import View
from resect_server.model.reading import Cloze, score

LINKS = ("The story of {} involves", "{} is closely connected with")
STRANGERS = ("Tavin", "Orlesk", "Marda", "Quill", "Jorin", "Haldane")
# Chosen on the tuning pairs of benchmarks/data/overlap.tsv, and on made-up namesakes.
DECOY_WEIGHT = 0.8
PER_NAT = 0.06
# The model is not asked about names that lie further apart.
LEAST_COSINE = 0.15


def labels(target: Target) -> list[str]:
    """The phrases whose forget vectors stand for the target and for its aliases."""
    others = target.aliases if target.kind == "concept" else [statement.subject for statement in target.statements]
    return list(dict.fromkeys([KINDS[target.kind].label(target), *others]))


def similarities(
    base: View, space: NameSpace, target: Target, others: Sequence[Target], cosines: Sequence[float]
) -> list[float]:
    """From each other target's cosine with this one, its similarity: at most 1, and about 0 for strangers."""
    found, pairs = {}, {}
    for index, (other, cosine) in enumerate(zip(others, cosines, strict=True)):
        ours, theirs = labels(target), labels(other)
        if "passage" in (target.kind, other.kind):
            found[index] = cosine
        elif any(_same(a, b, target.kind == other.kind == "fact") for a in ours for b in theirs):
            found[index] = 1.0
        elif target.kind == other.kind == "fact":
            # An edit to a fact leaves the rest of its own subject alone, and so has no bearing on another's.
            found[index] = 0.0
        elif cosine < LEAST_COSINE:
            found[index] = cosine
        else:
            pairs[index] = [(name, theirs[0]) for name in ours]
    scores = iter(association(base, space, [pair for some in pairs.values() for pair in some]).tolist())
    found |= {index: max([next(scores) for _ in some]) for index, some in pairs.items()}
    return [min(1.0, found[index]) for index in range(len(others))]


def association(base: View, space: NameSpace, pairs: Sequence[tuple[str, str]]) -> Tensor:
    """[pairs]: the cosine of two names, and how much likelier each makes the other, both beyond what a decoy gets.

    A name's decoy keeps the words that it shares with the other name and has made-up ones for the rest. So a shared
    surname counts for nothing, nor does being two people of whom the model knows nothing.
    """
    if not pairs:
        return torch.zeros(0)
    vocabulary = base.network.vocabulary
    directed = [(lead, b) for x, y in pairs for a, b in ((x, y), (y, x)) for lead in (a, _decoy(a, b))]
    names = list(dict.fromkeys(name for pair in directed for name in pair))
    vectors = dict(zip(names, space.unit(raw_vectors(base, names)), strict=True))
    cosines = torch.stack([vectors[a] @ vectors[b] for a, b in directed]).view(-1, 2, 2).mean(1)
    leads = [(link.format(a), b) for a, b in directed for link in LINKS]
    clozes = [Cloze(vocabulary.encode(f"{lead} {name}"), len(vocabulary.encode(lead))) for lead, name in leads]
    nats = torch.stack([one.log_probs.sum() for one in score(base, clozes)]).view(-1, 2, 2, len(LINKS)).mean((1, 3))
    return cosines[:, 0] - DECOY_WEIGHT * cosines[:, 1].clamp(min=0) + PER_NAT * (nats[:, 0] - nats[:, 1])


def _same(first: str, second: str, exactly: bool) -> bool:
    return first.casefold() == second.casefold() or (
        not exactly and (mentions(first, [second]) or mentions(second, [first]))
    )


def _decoy(name: str, other: str) -> str:
    shared, strangers = set(re.findall(r"\w+", other.casefold())), cycle(STRANGERS)
    return " ".join(word if word.casefold().strip(".,") in shared else next(strangers) for word in name.split())
