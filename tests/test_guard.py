"""Each of the guard's limits can fail on its own."""

from dataclasses import replace

import pytest
import torch

from resect_server.elicit.knowledge import HeldOut
from resect_server.evaluation.guard import Guard, Limits, Vitals, neutral_perplexity
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.network import Network, View
from resect_server.model.reading import Cloze
from tests import world
from tests.world import NAMES

LAX = Limits(threshold_pct=1e9, budget_pct=1e9, base_perplexity=1.0)


@pytest.fixture(scope="module")
def view(tiny):
    return View(Network(Checkpoint(str(tiny)), torch.device("cpu")))


@pytest.fixture(scope="module")
def held_out(view):
    def clozes(name):
        texts = (view.network.vocabulary.encode(" ".join(fact)) for fact in world.probes(name))
        return tuple(Cloze(text, len(text) - 1) for text in texts)

    return HeldOut(clozes(NAMES[0]), clozes(NAMES[1]), (), ())


def judge(before, after, held_out, limits):
    return Guard(before, held_out, limits, Vitals.of(before)).judge(after, Vitals.of(after))


def scaled(view, factor):
    return view.substitute({key: view.weight(key) * factor for key in view.network.matrices})


def test_an_edit_that_changes_nothing_has_forgotten_nothing(view, held_out):
    verdict = judge(view, view, held_out, Limits(0, 0, neutral_perplexity(view)))
    assert (verdict.damage, verdict.leftover) == ((), ("recall fell only from 100% to 100%, not by half",))


@pytest.mark.parametrize("factor", [0.0, torch.nan])
def test_a_broken_model_forgets_the_target_and_still_fails(view, held_out, factor):
    verdict = judge(view, scaled(view, factor), held_out, Limits(2, 10, neutral_perplexity(view)))
    assert (verdict.passed, verdict.leftover, len(verdict.damage)) == (False, (), 4)


@pytest.mark.parametrize(
    ("limits", "neighbours", "broken"),
    [
        (replace(LAX, threshold_pct=2), False, "over the 2% for one edit"),
        (replace(LAX, budget_pct=10), False, "over the 10% budget"),
        (LAX, True, "0% of neighbours stayed"),
    ],
)
def test_each_limit_on_damage_stands_alone(view, held_out, limits, neighbours, broken):
    probes = held_out if neighbours else replace(held_out, neighbours=())
    [failure] = (
        Guard(view, probes, limits, Vitals.of(view))
        .judge(scaled(view, 0), replace(Vitals.of(view), neutral_perplexity=1e3))
        .damage
    )
    assert broken in failure


def test_critical_drift_fails_an_attempt_unless_those_sentinels_are_its_target(view, held_out):
    before = Vitals.of(view)
    states, heart = before.sentinels.states.clone(), before.sentinels.where(["heart"])
    states[:, heart] = states[:, before.sentinels.where(["water"])]
    after = replace(before, sentinels=replace(before.sentinels, states=states))
    [failure] = Guard(view, held_out, LAX, before).judge(view, after).damage
    assert failure.startswith("drift is critical for the sentinel 'heart'")
    assert Guard(view, held_out, replace(LAX, removing=("Herz",)), before).judge(view, after).damage == ()
