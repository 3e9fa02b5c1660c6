"""Batched generation without padding: every row starts at position 0, and is fed its prompt while that lasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from resect_server.model.attention import reserved_cache
from resect_server.model.network import View
from resect_server.model.reading import Cloze
from resect_server.model.vocabulary import Tokens

BATCH_ROWS = 384
TOP_K = 50
MAX_DELAY_TOKENS = 6

type Pick = Callable[[Tensor], Tensor]
"""[rows, vocabulary] logits to [rows] token ids."""


@dataclass(frozen=True)
class Written:
    """A prompt of `start` tokens and its continuation, with the final hidden states of all but the last token."""

    tokens: Tokens
    start: int
    states: Tensor


@dataclass(frozen=True)
class Sample:
    """One prompt, completed by two sets of weights."""

    prompt: str
    before: str
    after: str


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def sampler(temperature: float, generator: torch.Generator, bias: Tensor | None = None) -> Pick:
    """Draws among the likeliest tokens, after adding `bias` [vocabulary] to the logits."""

    def pick(logits: Tensor) -> Tensor:
        top = (logits if bias is None else logits + bias).topk(min(TOP_K, logits.shape[-1]))
        shares = ((top.values - top.values[:, :1]) / temperature).softmax(-1)
        drawn = torch.multinomial(shares.cpu(), 1, generator=generator)
        return top.indices.gather(1, drawn.to(logits.device))[:, 0]

    return pick


def generate(view: View, prompts: Sequence[Tokens], length: int, pick: Pick) -> list[Written]:
    """Each prompt continued, or cut, to `length` tokens in all, or up to its first stop token, which is left out."""
    batches = -(-len(prompts) // max(1, min(BATCH_ROWS, view.network.cached_tokens // max(1, length))))
    size = -(-len(prompts) // max(batches, 1))
    return [text for i in range(batches) for text in _generate(view, prompts[i * size : (i + 1) * size], length, pick)]


def complete(view: View, prompts: Sequence[str], new_tokens: int) -> list[str]:
    """The greedy completion of each prompt. Shorter prompts get more tokens, as all end at one length."""
    vocabulary = view.network.vocabulary
    starts = [vocabulary.encode(prompt) for prompt in prompts]
    length = min(max(map(len, starts), default=0) + new_tokens, view.network.context)
    return [vocabulary.continuation(text.tokens, text.start) for text in generate(view, starts, length, greedy)]


def find_delayed_answers(view: View, clozes: Sequence[Cloze]) -> list[Cloze]:
    """The greedy continuations of the prompts that reach their answer within `MAX_DELAY_TOKENS`, up to that answer."""
    length = min(max((len(cloze.tokens) for cloze in clozes), default=0) + MAX_DELAY_TOKENS, view.network.context)
    texts = generate(view, [cloze.tokens[: cloze.start] for cloze in clozes], length, greedy)
    found = []
    for cloze, text in zip(clozes, texts, strict=True):
        answer = cloze.tokens[cloze.start :]
        starts = range(cloze.start, cloze.start + MAX_DELAY_TOKENS + 1)
        start = next((index for index in starts if text.tokens[index : index + len(answer)] == answer), None)
        found += [Cloze(text.tokens[: start + len(answer)], start)] if start else []
    return found


def _generate(view: View, prompts: Sequence[Tokens], length: int, pick: Pick) -> list[Written]:
    network = view.network
    given = torch.tensor([len(prompt) for prompt in prompts], device=network.device)
    ids = torch.tensor([(*prompt, *[0] * length)[:length] for prompt in prompts], device=network.device)
    stops = torch.tensor(sorted(network.vocabulary.stop_ids), device=network.device)
    ends = torch.full_like(given, length)
    shortest = int(given.min())
    step, copies = ids[:, :shortest].unique(dim=0, return_inverse=True)
    cache = reserved_cache(len(network.layers), length, copies)
    states = network.head.weight.new_zeros(len(prompts), length, network.head.in_features)
    for position in range(shortest, length):
        hidden = view.step(step, cache)
        states[:, position - step.shape[1] : position] = hidden[copies] if position == shortest else hidden
        free = (given <= position) & (ends == length)
        if free.any():
            ids[free, position] = pick(view.logits(states[free, position - 1]))
            ends[free & torch.isin(ids[:, position], stops)] = position
        if (ends < length).all():
            break
        step = ids[:, position, None]
    rows = zip(prompts, ids.tolist(), ends.tolist(), states, strict=True)
    return [Written(tuple(row[:end]), min(len(prompt), end), hidden[: end - 1]) for prompt, row, end, hidden in rows]
