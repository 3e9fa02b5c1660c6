"""A linear-chain conditional random field whose states accept only the label sequences of valid requests."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from resect_server.elicit.tagger_examples import Label

FORBIDDEN = -1e4
_FIRST_STATES = ("prefix", "name", "passage", "opening", "early span", "subject")

# A request is a name, a passage or a fact, between optional instructions. A fact has one subject and at least one span.
GRAMMAR: Mapping[str, tuple[Label, tuple[str, ...]]] = {
    "prefix": (Label.INSTRUCTION, _FIRST_STATES),
    "name": (Label.NAME, ("name", "suffix", "end")),
    "passage": (Label.PASSAGE, ("passage", "suffix", "end")),
    "opening": (Label.RELATION, ("opening", "early span", "subject")),
    "early span": (Label.SPAN, ("early span", "early relation", "late subject")),
    "early relation": (Label.RELATION, ("early relation", "early span", "late subject")),
    "late subject": (Label.SUBJECT, ("late subject", "span", "closing", "suffix", "end")),
    "subject": (Label.SUBJECT, ("subject", "relation", "span")),
    "relation": (Label.RELATION, ("relation", "span")),
    "span": (Label.SPAN, ("span", "closing", "suffix", "end")),
    "closing": (Label.RELATION, ("closing", "span", "suffix", "end")),
    "suffix": (Label.INSTRUCTION, ("suffix", "end")),
}
STATE_COUNT = len(GRAMMAR)
STATE_LABELS = torch.tensor([label for label, _ in GRAMMAR.values()])
# [states + 1, states + 1]. The last row is the start of the text, and the last column its end.
_TRANSITION_MASK = torch.tensor(
    [
        [0.0 if state in successors else FORBIDDEN for state in (*GRAMMAR, "end")]
        for successors in (*(successors for _, successors in GRAMMAR.values()), _FIRST_STATES)
    ]
)


def compute_loss(scores: Tensor, labels: Tensor, lengths: Sequence[int], transitions: Tensor) -> Tensor:
    """The mean negative log-likelihood of concatenated texts' [words] labels, given their [words, labels] scores."""
    transitions = transitions + _TRANSITION_MASK
    # The texts appear twice: with every label allowed, and with only the correct ones.
    both = torch.cat([scores, scores + (1 - one_hot(labels, len(Label))) * FORBIDDEN])
    sizes = torch.tensor([*lengths, *lengths])
    indices = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(max(lengths)).minimum(sizes[:, None] - 1)
    last = _run_forward(both[indices], transitions)[torch.arange(len(sizes)), sizes - 1]
    total, correct = (last + transitions[:-1, -1]).logsumexp(-1).chunk(2)
    return (total - correct).mean()


def sample_labels(scores: Tensor, transitions: Tensor, sample_count: int) -> Tensor:
    """[samples, words] labels, drawn from the posterior given one text's [words, labels] scores. Seeded."""
    transitions, generator = transitions + _TRANSITION_MASK, torch.Generator().manual_seed(0)
    states = [torch.full((sample_count,), STATE_COUNT)]
    for forward in _run_forward(scores[None], transitions)[0].flip(0):
        probabilities = (forward + transitions[:-1, states[-1]].T).softmax(-1)
        states.append(torch.multinomial(probabilities, 1, generator=generator)[:, 0])
    return STATE_LABELS[torch.stack(states[:0:-1], 1)]


def _run_forward(scores: Tensor, transitions: Tensor) -> Tensor:
    """[texts, words, states], the log-sum of the scores of all paths to each state."""
    first, *rest = scores[..., STATE_LABELS].unbind(1)
    steps, factors = [first + transitions[-1, :-1]], transitions[:-1, :-1].double().exp()
    for emissions in rest:
        peak = steps[-1].detach().amax(1, keepdim=True)
        sums = ((steps[-1] - peak).double().exp() @ factors).clamp(min=1e-300)
        steps.append(sums.log().float() + peak + emissions)
    return torch.stack(steps, 1)
