"""Probe: run one revision on a prompt. Like requests that wait at the same time share their passes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from resect_server.engine.requests import ProbeRequest
from resect_server.engine.resident import Resident
from resect_server.engine.worker import Caller, Job, Worker
from resect_server.errors import InvalidRequest, Purged
from resect_server.model.network import Network, View
from resect_server.model.reading import Cloze, Scores, final_states, perplexity, score_groups, score_states
from resect_server.model.sampling import Pick, Written, generate, greedy, sampler
from resect_server.model.vocabulary import Tokens

GREEDY_BELOW = 1e-4
# A batch is fed its longer prompts a token at a time, so their lengths may differ by little.
PROMPT_SPREAD = 16
BATCH_TOKENS = 8192
LINGER_SECONDS = 0.02


@dataclass(frozen=True)
class NextToken:
    text: str
    probability: float


@dataclass(frozen=True)
class Probed:
    revision: int
    completion: str
    perplexity: float | None
    next_tokens: tuple[NextToken, ...]
    answer_probability: float | None
    answer_rank: int | None


@dataclass(eq=False)
class Ask:
    """A request in tokens, and its answer once some batch has given one."""

    request: ProbeRequest
    prompt: Tokens
    expected: Cloze | None
    answer: Probed | None = None

    @classmethod
    def of(cls, network: Network, request: ProbeRequest) -> Ask:
        return cls(request, *tokenise(network, request))

    @property
    def length(self) -> int:
        return len(self.prompt) + self.request.max_new_tokens

    def joins(self, first: Ask) -> bool:
        """Sampled requests go alone, so that a seed gives the same text whoever else is asking."""
        mine, theirs = self.request, first.request
        return (
            (mine.base, mine.max_new_tokens) == (theirs.base, theirs.max_new_tokens)
            and max(mine.temperature, theirs.temperature) < GREEDY_BELOW
            and abs(len(self.prompt) - len(first.prompt)) <= PROMPT_SPREAD
        )


class Probes:
    """Each request has its own turn in the queue. The first to get one answers the others too, if it can."""

    def __init__(self, resident: Resident, worker: Worker) -> None:
        self._resident, self._worker = resident, worker
        self._waiting: list[Ask] = []
        self._arrived = threading.Condition()
        self._callers = 0

    def probe(self, request: ProbeRequest, caller: Caller) -> Probed:
        ask = Ask.of(self._resident.network, request)
        with self._arrived:
            self._waiting.append(ask)
            self._arrived.notify()
        try:
            return self._worker.run(partial(self._turn, ask), caller, short=True)
        finally:
            with self._arrived:
                self._waiting.remove(ask)

    def _turn(self, ask: Ask, job: Job) -> Probed:
        if ask.answer:
            return ask.answer
        with self._arrived:
            # Callers that were answered together come back together, a moment apart.
            self._arrived.wait_for(
                lambda: sum(not one.answer for one in self._waiting) >= self._callers, LINGER_SECONDS
            )
            others = [one for one in self._waiting if one is not ask and not one.answer and one.joins(ask)]
        batch = [ask, *others[: BATCH_TOKENS // ask.length]]
        found = answers(*probed_weights(self._resident, ask.request, job), batch)
        with self._arrived:
            self._callers = sum(not one.answer for one in self._waiting)
        for one, answer in zip(batch, found, strict=True):
            one.answer = answer
        return found[0]


def tokenise(network: Network, request: ProbeRequest) -> tuple[Tokens, Cloze | None]:
    """The prompt, and the expected answer in its place after it."""
    vocabulary = network.vocabulary
    text, encode = request.prompt, vocabulary.encode
    if request.messages:
        text, encode = vocabulary.render_chat([m.model_dump() for m in request.messages]), vocabulary.fragment
    prompt = encode(text)
    if not prompt:
        raise InvalidRequest("prompt: the tokenizer makes no tokens of it")
    if len(prompt) + (request.max_new_tokens > 0) > network.context:
        raise InvalidRequest(
            f"prompt: its {len(prompt)} tokens leave no room in the model's context of {network.context}"
        )
    return prompt, answered_prompt(network, text, request.expected_answer, encode) if request.expected_answer else None


def answered_prompt(network: Network, text: str, answer: str, encode: Callable[[str], Tokens] | None = None) -> Cloze:
    encode = encode or network.vocabulary.encode
    prompt = encode(text)
    # Tokenised with the prompt, since a word's tokens depend on what stands before it. CJK scripts use no spaces.
    runs_on = not text[-1].isspace() and text[-1] not in "([\"“'-/" and answer[0].isalnum() and answer[0] < "\u2e80"
    whole = encode(f"{text} {answer}" if runs_on else text + answer)
    start = max(1, next((i for i, token in enumerate(prompt) if whole[i : i + 1] != (token,)), len(prompt)))
    if start >= len(whole):
        raise InvalidRequest("expected_answer: it adds no token to the prompt")
    if len(whole) > network.context:
        raise InvalidRequest(f"expected_answer: with the prompt it passes the model's context of {network.context}")
    return Cloze(whole, start)


def probed_weights(resident: Resident, request: ProbeRequest, job: Job) -> tuple[View, int]:
    """The weights that a request asks for, and their revision."""
    if not request.base:
        return resident.view(resident.current, job), resident.revision.number
    if not resident.purged.isdisjoint(resident.revision.active):
        raise Purged("base: an edit has been purged, so the weights behind it can no longer be probed")
    return resident.base(job), 0


def answers(view: View, revision: int, asks: Sequence[Ask]) -> list[Probed]:
    """For one request, or for several that join the first."""
    first, prompts = asks[0].request, [ask.prompt for ask in asks]
    if first.max_new_tokens:
        pick: Pick = greedy
        if first.temperature >= GREEDY_BELOW:
            pick = sampler(first.temperature, torch.Generator().manual_seed(first.seed))
        texts = generate(view, prompts, min(max(ask.length for ask in asks), view.network.context), pick)
    else:
        texts = list(map(Written, prompts, map(len, prompts), final_states(view, prompts), strict=True))
    expected = score_groups(view, [[ask.expected] if ask.expected else [] for ask in asks])
    return list(map(partial(_probed, view, revision), asks, texts, expected, strict=True))


def _probed(view: View, revision: int, ask: Ask, text: Written, expected: Sequence[Scores]) -> Probed:
    network, vocabulary, prompt = view.network, view.network.vocabulary, ask.prompt
    # A text that ends at once has no state for its last token.
    states = text.states[: len(prompt)] if len(text.states) >= len(prompt) else final_states(view, [prompt])[0]
    top = network.logits(states[-1]).softmax(-1).topk(min(ask.request.top_tokens, vocabulary.size))
    read = score_states(network, states[:-1], torch.tensor(prompt[1:], device=states.device)) if prompt[1:] else None
    return Probed(
        revision,
        vocabulary.continuation(text.tokens[: ask.length], text.start),
        perplexity([read]) if read else None,
        tuple(
            NextToken(vocabulary.piece(t), p) for t, p in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ),
        expected[0].log_probs.sum().exp().item() if expected else None,
        int(expected[0].ranks.max()) if expected else None,
    )
