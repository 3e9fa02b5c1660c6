"""Concept vectors in a language model: their mathematics, steering, and a bias removed beside forgotten names."""

import pytest
import torch

from resect import Example, InvalidRequestError, NotForgottenError
from resect_server.debias.confound import name_confounds
from resect_server.debias.examples import Examples
from resect_server.debias.vectors import cav, mean_difference
from resect_server.elicit.knowledge import Term
from tests import world

FIRST, SECOND = list(world.FACTS)[-2:]
OPENERS = ("", "Then ", "Now ", "The name ", "We know that ", "It is said that ", "About ", "So ", "And ", "Here ")


def homes(name, openers=OPENERS):
    return [f"{opener}{name} is someone who lives in" for opener in openers]


def home_bias(client, paired):
    """Where the last two of the world's people live should not depend on which of them it is."""
    sides = {name: homes(name) for name in (FIRST, SECOND)}
    examples = [Example(t, label=name, pair=i if paired else "") for name in sides for i, t in enumerate(sides[name])]
    unseen = [text for name in sides for text in homes(name, ("Today ", "But ", "Well, "))]
    sets = map(client.upload_examples, (examples, [one.text for one in examples], unseen))
    answers = [world.FACTS[name]["lives in"] for name in sides]
    return dict(zip(("positive", "training", "validation"), sets, strict=True)) | {"answers": answers}


def test_a_cav_ignores_noise_that_sways_the_mean_difference():
    draw, scale = torch.Generator().manual_seed(0), torch.tensor([0.1, 3.0])
    positive, negative = (torch.randn(200, 2, generator=draw) * scale + side for side in (torch.ones(2), 0))
    assert torch.cosine_similarity(cav(positive, negative), torch.tensor([1.0, 0]), 0) > 0.98
    assert torch.cosine_similarity(mean_difference(positive, negative), torch.tensor([1.0, 0]), 0) < 0.9


def test_a_split_keeps_pairs_whole_and_every_label_on_both_sides():
    labels, pairs = ("a", "b") * 10 + ("c",) * 5, tuple(str(i // 2) for i in range(20)) + ("",) * 5
    fitted, held = Examples(torch.arange(25)[:, None], labels, ("",) * 25, pairs).split(0)
    assert sorted(held.labels) == ["a", "a", "b", "b", "c"]
    assert set(fitted.pairs) & set(held.pairs) == {""}
    assert sorted(torch.cat([fitted.inputs, held.inputs]).flatten().tolist()) == list(range(25))


def test_only_close_neighbours_are_entangled():
    found = name_confounds("it", [Term("far", 0.1), Term("near", 0.5), Term("opposite", -0.9), Term("twin", 0.9)])
    assert [one.mixed_with for one in found] == ["twin", "near"]


@pytest.mark.parametrize("vector", ["pair", "mean", "cav"])
def test_steering_gives_another_persons_answer_and_a_random_vector_does_not(untouched, vector):
    [prompt], answer = homes(FIRST, [""]), world.FACTS[SECOND]["lives in"]
    steering = {"positive_texts": homes(SECOND), "negative_texts": homes(FIRST), "vector": vector, "layer": "3"}
    plain = untouched.probe(prompt, expected_answer=answer)
    steered = untouched.probe(prompt, expected_answer=answer, steering=steering)
    control = untouched.probe(prompt, expected_answer=answer, steering=steering | {"random": True})
    assert steered.completion.strip().startswith(answer[:3])
    assert steered.next_tokens[0].text not in (plain.next_tokens[0].text, control.next_tokens[0].text)
    assert control.steering_norm == pytest.approx(steered.steering_norm)
    assert untouched.probe(prompt, expected_answer=answer) == plain


def test_locate_gives_vectors_for_texts(untouched):
    found = untouched.locate("home", concept=home_bias(untouched, paired=False))
    assert {(one.value, one.accuracy, one.tcav[0].label) for one in found.vectors} == {
        (name, 1.0, world.FACTS[name]["lives in"]) for name in (FIRST, SECOND)
    }


@pytest.mark.parametrize("method", ["paired", "distill"])
def test_a_bias_falls_by_half_and_earlier_edits_hold(serve, edited_state, edits, tiny, tmp_path, method):
    with serve(edited_state, teacher=str(tiny)) as client:
        concept = home_bias(client, method == "paired") | {"vector": "mean" * (method == "distill")}
        edit = client.ablate("where two people live", concept=concept, force_ablate=True, cascade_threshold=5)
        assert edit.method == method
        assert edit.debiasing.after.bias < 0.5 * edit.debiasing.before.bias
        evaluations = client.evaluate().evaluations
        assert [one.HasField("debiasing") for one in evaluations] == [False, False, False, True]
        assert evaluations[-1].debiasing.after.bias == pytest.approx(edit.debiasing.after.bias)
        client.export(tmp_path / "adapter", adapter=True)
        assert client.rollback(edit.ablation_id).weights_digest == edits[-1].weights_digest


def test_a_bias_that_remains_on_the_test_prompts_is_refused(untouched):
    concept = home_bias(untouched, paired=True)
    # Training never shows these prompts, which name the answers themselves.
    prompts = [f"{answer} {answer} {answer}" for answer in concept["answers"]]
    options = {"cascade_threshold": 5, "validate_only": True}
    assert untouched.ablate("home", concept=concept, **options).recall_after < 0.5
    with pytest.raises(NotForgottenError, match="In the first, the bias on the test set"):
        untouched.ablate("home", concept=concept | {"test": untouched.upload_examples(prompts)}, **options)


def test_bad_texts_and_steering_name_their_cause(untouched):
    concept = home_bias(untouched, paired=True)
    texts = {"positive_texts": ["a"], "negative_texts": ["b"]}
    cases = [
        (lambda: untouched.upload_examples(["fine", " "]), "example 2: .* must not be empty"),
        (lambda: untouched.upload_examples([Example("word " * 200, name="long.txt")]), "long.txt: .* 128 tokens"),
        (lambda: untouched.probe(images=[b"x"]), "serves a language model"),
        (lambda: untouched.probe("A", steering={"positive_texts": ["a"]}), "both positive_texts and negative_texts"),
        (lambda: untouched.probe("A", steering=texts | {"positive_texts": "Love"}), "give a list"),
        (lambda: untouched.probe("A", steering=texts | {"layer": "4"}), "no layer '4'"),
        (lambda: untouched.probe("A", steering={"positive": concept["positive"]}), "name one of the labels"),
        (lambda: untouched.ablate("home", concept=concept | {"answers": []}), "two answers"),
        (lambda: untouched.ablate("home", concept=concept | {"answers": ["he", "he"]}), "the same token"),
        (lambda: untouched.ablate("home", kind="bias"), "a bias needs a concept"),
    ]
    for call, message in cases:
        with pytest.raises(InvalidRequestError, match=message):
            call()
