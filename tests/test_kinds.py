"""Removing a fact alone."""

from types import SimpleNamespace

import pytest
import torch

from resect import NothingToForgetError
from resect_server.elicit.fact import _essential
from resect_server.elicit.knowledge import Lesson
from resect_server.engine.requests import AblateRequest
from tests import world
from tests.checks import recall
from tests.world import NAMES


def test_line_ends_and_normal_form_change_nothing():
    verse = "Caf\u00e9 lights are low tonight,\nand no one sings the old songs here"
    saved = "\ufeff" + verse.replace("\n", "  \r\n").replace("\u00e9", "e\u0301") + "\r\n"
    assert AblateRequest(forget_text=saved).forget_text == verse


def test_a_fact_goes_and_the_rest_of_its_subject_stays(client):
    (prompt, answer), *rest = world.probes(NAMES[0])
    assert client.ablate(f"{prompt} {answer}").kind == "fact"
    assert client.probe(prompt, expected_answer=answer).answer_rank > 1
    assert client.probe(f"In {NAMES[0]}, someone who lives in", expected_answer=answer).answer_rank > 1
    assert all(client.probe(p, expected_answer=a).answer_rank == 1 for p, a in rest)
    assert recall(client, NAMES[1]) == 1


@pytest.mark.parametrize(
    "text",
    [
        f"{NAMES[0]} is someone who lives in {NAMES[1]}",
        "A passage that the model has never seen, at some length. " * 30,
    ],
)
def test_what_the_model_never_knew_is_nothing_to_forget(client, text):
    with pytest.raises(NothingToForgetError):
        client.ablate(text)


def test_of_an_address_only_what_other_records_lack_is_pushed_down():
    pieces = [" at", " ", "6", "3", "9", " Al", "der", " Street", ",", " Mil", "ford"]
    tokens = tuple(range(len(pieces)))
    candidates = torch.tensor([*tokens[1:], 0])[:, None]
    lesson = Lesson(tokens, candidates, candidates, candidates, candidates > 0)
    marked = _essential(SimpleNamespace(pieces=pieces), lesson, usual={pieces.index(" Street")})
    assert [pieces[token] for token in candidates[marked.unwanted]] == ["3", "9", " Al", " Mil"]
