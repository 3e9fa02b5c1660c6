"""Requests that wait at the same time share their passes, and each still gets its own answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from resect_server.engine import probe
from tests import world

PROMPTS = [prompt for name in world.NAMES[:4] for prompt, _ in world.probes(name)[:3]]


@pytest.fixture
def edited(serve, edited_state, monkeypatch):
    """In float32. In bfloat16 a batch rounds otherwise than a single text, which reorders tokens that nearly tie."""
    monkeypatch.setattr("resect_server.model.network.compute_dtype", lambda *_: torch.float32)
    with serve(edited_state) as client:
        yield client


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_a_batch_answers_as_single_calls_do(edited, monkeypatch, new_tokens):
    requests = [{"prompt": prompt, "expected_answer": "the" * (i % 2)} for i, prompt in enumerate(PROMPTS)]
    requests += [{"prompt": PROMPTS[0], "base": True}, {"prompt": PROMPTS[0], "temperature": 5, "seed": 3}]

    def ask(request):
        return edited.probe(**request, max_new_tokens=new_tokens)

    alone = list(map(ask, requests))
    sizes, arrivals, answers, tokenise = [], threading.Semaphore(0), probe.answers, probe.tokenise

    def once_all_have_come(view, revision, asks):
        if not sizes:
            assert all(arrivals.acquire(timeout=60) for _ in requests)
        sizes.append(len(asks))
        return answers(view, revision, asks)

    monkeypatch.setattr(probe, "answers", once_all_have_come)
    monkeypatch.setattr(probe, "tokenise", lambda *given: (tokenise(*given), arrivals.release())[0])
    with ThreadPoolExecutor(len(requests)) as pool:
        together = list(pool.map(ask, requests))
    assert (sum(sizes), max(sizes) >= len(PROMPTS) // 3) == (len(requests), True)
    for one, other in zip(alone, together, strict=True):
        assert (one.revision, one.completion, one.answer_rank) == (other.revision, other.completion, other.answer_rank)
        assert one.perplexity == pytest.approx(other.perplexity, rel=0.05)
