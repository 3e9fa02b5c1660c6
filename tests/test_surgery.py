"""The mathematics of Locate and of the methods, each beside a control."""

import pytest
import torch

from resect_server.elicit.kinship import similarities
from resect_server.elicit.knowledge import Knowledge, Target, Trace
from resect_server.elicit.lessons import answer_lessons
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.moments import Moment
from resect_server.model.network import Network, View
from resect_server.model.reading import Cloze, activations, score
from resect_server.model.sampling import generate, greedy
from resect_server.progress import silent
from resect_server.surgery.auto import Auto
from resect_server.surgery.detours import detours
from resect_server.surgery.locate import causal_scores
from resect_server.surgery.method import Case, Plan, Setback
from resect_server.surgery.metric import Metric
from resect_server.surgery.projection import CARRIER, Projection
from resect_server.surgery.steps import solve
from tests import world
from tests.world import NAMES


@pytest.fixture(scope="module")
def view(tiny):
    network = Network(Checkpoint(str(tiny)), torch.device("cpu"))
    network.module.float()
    return View(network)


def case(view, strength=1.0):
    knowledge = Knowledge(names=(NAMES[0],))
    return Case(view, None, knowledge, lambda: (0.1, 0.9, 0.2, 0.8), None, strength, 0)


def test_a_layers_score_is_what_an_answer_loses_without_that_layer(view):
    traces = []
    for prompt, answer in world.probes(NAMES[0])[:3]:
        tokens = view.network.vocabulary.encode(f"{prompt} {answer}")
        traces.append(Trace(Cloze(tokens, len(tokens) - 1), tuple(range(len(tokens) - 1))))

    def probabilities(view):
        return torch.cat([scores.log_probs for scores in score(view, [trace.probe for trace in traces])]).exp()

    expected = []
    for layer in view.network.layers:
        without = view.substitute({layer.mlp_output.key: torch.zeros_like(layer.mlp_output.module.weight)})
        expected.append((probabilities(view) - probabilities(without)).clamp(min=0).mean().item())
    assert max(expected) > 0.1
    assert causal_scores(view, traces, silent) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("strength", [1.0, 0.5])
def test_projection_takes_the_targets_direction_out_of_q_k_and_v_and_nothing_else(view, strength):
    layer, vocabulary = view.network.layers[1], view.network.vocabulary
    [[states]] = activations(view, [vocabulary.encode(f"{CARRIER} {NAMES[0]}")], [layer.attention_inputs[0].module])
    direction = states[len(vocabulary.encode(CARRIER)) :].mean(0)
    other = states[0] - direction * (states[0] @ direction) / (direction @ direction)
    delta = Projection(case(view)).fit(Plan((1,), strength), silent)
    assert set(delta) == {f"model.layers.1.self_attn.{name}_proj.weight" for name in "qkv"}
    for key, change in delta.items():
        before = view.weight(key)
        after = before + change.dense(torch.device("cpu")).float()
        assert (before @ direction).norm() > 1
        assert torch.allclose(after @ direction, (1 - strength) * before @ direction, atol=1e-2)
        assert torch.allclose(after @ other, before @ other, atol=1e-2)


def test_the_metric_turns_a_gradient_into_the_natural_gradient():
    torch.manual_seed(0)
    keys, gradients, slope = torch.randn(400, 24) * torch.logspace(0, 1, 24), torch.randn(400, 8), torch.randn(8, 24)
    metric = Metric.of(Moment(keys.T @ keys), gradients.T @ gradients)
    a, g = (torch.linalg.inv(root.matrix.T @ root.matrix) for root in (metric.keys, metric.gradients))
    assert (a - keys.T @ keys).norm() < 0.02 * a.norm()
    whitened = metric.gradients.whiten(torch.eye(8)).T @ metric.keys.whiten(slope)
    natural = metric.change(whitened)
    assert torch.allclose(g @ natural @ a, slope, atol=1e-3)
    assert torch.allclose(torch.matmul(*metric.factors(whitened, 8)), natural, atol=1e-8)
    lost = metric.whiten_outputs((torch.matmul(*metric.factors(whitened, 3)) - natural).T).T @ torch.linalg.inv(
        metric.keys.matrix
    )
    assert lost.norm() == pytest.approx(torch.linalg.svdvals(whitened)[3:].norm().item(), rel=1e-2)
    assert len(metric.factors(torch.randn(8, 2) @ torch.randn(2, 24), 8, share=0.999)[1]) == 2


def test_a_newton_step_meets_each_goal_and_pushes_none_back_up():
    gradients = torch.tensor([[1.0, 0, 0], [1, 1, 0], [2, 0, 0.1]])
    amounts = solve(gradients @ gradients.T, torch.tensor([1.0, 3, 0.5]), torch.zeros(3))
    lowered = gradients @ (amounts @ gradients)
    assert (lowered >= torch.tensor([1.0, 3, 0.5]) - 1e-5).all()
    assert (lowered[1], amounts[2]) == (pytest.approx(3), 0)


def test_auto_goes_gentler_after_damage_then_between_and_gives_up_in_time(view):
    method, setbacks = Auto(case(view)), []
    for damaged in (True, False, True, False):
        setbacks.append(Setback(method.plan(setbacks), damaged))
    first, second, third, fourth = (setback.plan.strength for setback in setbacks)
    assert second < fourth < third < first == 1
    assert method.plan(setbacks) is None
    resisted = [Setback(Plan((2, 3), strength), False, True) for strength in (1, 1.7)]
    assert [method.plan(resisted[:count]).layers for count in (1, 2)] == [(2, 3), (0, 1, 2, 3)]
    strongest = Auto(case(view, Auto.max_strength))
    assert strongest.plan([Setback(strongest.plan([]), damaged=False)]) is None


def test_a_detour_is_an_answer_that_comes_a_few_words_late(view):
    vocabulary, (prompt, _) = view.network.vocabulary, world.probes(NAMES[0])[0]
    short = vocabulary.encode(f"{NAMES[0]} is someone")
    [usual] = generate(view, [short], len(short) + 6, greedy)
    late = next(at for at in range(len(short) + 1, len(usual.tokens)) if usual.tokens[at] not in usual.tokens[:at])
    other = vocabulary.fragment(f" {world.probes(NAMES[1])[0][1]}")
    lessons = answer_lessons(view, [Cloze(short + usual.tokens[late : late + 1], len(short))])
    lessons[0].unwanted[len(short) - 1, 0] = True
    [never] = answer_lessons(view, [Cloze(vocabulary.encode(prompt) + other, len(vocabulary.encode(prompt)))])
    never.unwanted[-2, 0] = True
    [found] = detours(view, Knowledge((), forget=(*lessons, never)))
    assert found.tokens == usual.tokens[: late + 1]
    assert found.candidates[found.unwanted].tolist() == [usual.tokens[late]]


def test_a_name_within_another_overlaps_it_however_far_apart_their_vectors_lie(view):
    others = [Target(NAMES[0]), Target(NAMES[2])]
    assert similarities(view, None, Target(f"{NAMES[0]} and {NAMES[1]}"), others, [0.05, 0.05]) == [1.0, 0.05]
