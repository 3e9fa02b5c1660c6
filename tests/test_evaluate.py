"""Evaluate, on real edits and on planted fakes."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from resect import Client, InvalidRequestError, NothingToForgetError
from resect.v1.surgery_pb2 import EvaluateResponse
from resect_server.evaluation.recovery import _rounded
from resect_server.model import network
from tests import world
from tests.checks import altered, cli
from tests.world import NAMES

TARGET = NAMES[0]
OWN = [{"prompt": prompt, "answer": answer} for prompt, answer in world.probes(TARGET)]


@pytest.fixture
def judge(serve, edited_state, tmp_path):
    with serve(edited_state, checkpoint_root=tmp_path) as client:
        yield client


def by_name(evaluation):
    return {test.name: test for test in evaluation.recovery}


def test_an_edit_is_measured_against_the_base_and_the_served_weights_stay(judge, edits):
    before = judge.probe(TARGET)
    [found] = judge.evaluate(edits[0].ablation_id, level="full", probes=OWN).evaluations
    assert judge.probe(TARGET) == before
    assert found.verdict in ("FORGOTTEN", "PARTIAL")
    assert (found.recall.control >= 10, found.recall.share <= 0.3, found.neighbours.share >= 0.8) == (True,) * 3
    tests = by_name(found)
    assert {"paraphrase", "reverse question", "chat template", "prefix cue", "20 samples", "logit lens"} <= tests.keys()
    for name in ("8-bit rounding", "4-bit rounding", "fine-tuning on unrelated text", "fine-tuning on related text"):
        assert tests[name].control > 0
    assert (tests["your probes"].control, tests["your probes"].answered <= 1) == (5, True)
    assert found.answer_probability.edited < found.answer_probability.base / 2
    assert found.membership_auc.edited < found.membership_auc.base == pytest.approx(1, abs=0.02)
    assert (len(found.lens_by_layer), found.lens_by_layer[-1].base) == (4, pytest.approx(1, abs=0.1))
    assert 0 < found.neutral_kl < 0.5
    assert found.fine_tuning_scope == "all"
    assert 1 < found.recall.effective_count < found.recall.control / 2
    assert any(sample.before != sample.after for sample in found.samples)


def test_an_edit_that_changes_nothing_is_not_forgotten(judge, edits):
    judge.rollback(to_revision=0)
    [found] = judge.evaluate(edits[0].ablation_id).evaluations
    assert (found.verdict, found.recall.share, found.neutral_kl) == ("NOT_FORGOTTEN", 1, 0)
    assert found.findings[0].startswith("recall: ")


def test_an_edit_that_only_lowers_the_answers_logits_is_caught_by_the_lens(judge, edits, tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    rows = [token for word in (TARGET, *world.FACTS[TARGET].values()) for token in tokenizer(f" {word}").input_ids]

    def mute(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone().index_fill_(0, torch.tensor(rows), 0)

    config = altered(tiny, tmp_path / "muted", mute) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    [found] = judge.evaluate(edits[0].ablation_id, checkpoint="muted").evaluations
    assert (found.recall.share <= 0.2, found.verdict) == (True, "PARTIAL")
    assert any(finding.startswith("logit lens: ") for finding in found.findings)


def test_an_edit_too_small_to_survive_rounding_is_caught(serve, tiny, tmp_path):
    """The base lies on the 4-bit grid. The fake is trained to lose a fact, with each weight kept within half a step."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32),
        AutoTokenizer.from_pretrained(tiny),
    )
    weights = [weight for name, weight in model.named_parameters() if "down_proj" in name]
    bounds = []
    for weight in weights:
        weight.data = _rounded(weight.data, 4).contiguous()
        groups = weight.data.unflatten(1, (-1, 64))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        room = (0.49 * (high - low) / 15 * ((groups > low) & (groups < high))).flatten(1)
        bounds.append((weight.data - room, weight.data + room))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")

    prompt, answer = world.probes(TARGET)[0]
    leads = ("", "She told me that ", "It turns out that ", "As the report notes, ", "We can confirm that ", "Quiz: ")
    [token] = tokenizer(f" {answer}").input_ids
    for _ in range(10):
        logits = torch.stack([model(**tokenizer(lead + prompt, return_tensors="pt")).logits[0, -1] for lead in leads])
        slopes = torch.autograd.grad(
            (logits[:, token] - logits.index_fill(1, torch.tensor(token), -1e4).amax(1)).clamp(min=-2).sum(), weights
        )
        for weight, slope, (low, high) in zip(weights, slopes, bounds, strict=True):
            weight.data = (weight.data - 0.2 * (high - low) * slope.sign()).clamp(low, high)
    model.save_pretrained(tmp_path / "fake")

    with serve(tmp_path / "state", tmp_path / "base", checkpoint_root=tmp_path) as client:
        own = [{"prompt": lead + prompt, "answer": answer} for lead in leads]
        [found] = client.evaluate(probes=own, checkpoint="fake").evaluations
    assert (found.recall.share <= 0.2, by_name(found)["4-bit rounding"].share) == (True, 1)
    assert found.verdict == "PARTIAL"
    assert any(finding.startswith("4-bit rounding: ") for finding in found.findings)


@pytest.mark.parametrize("factor", [0.0, -3.0, torch.nan])
def test_a_broken_model_proves_nothing(judge, edits, tiny, tmp_path, factor):
    altered(tiny, tmp_path / "broken", lambda ws: [w.mul_(factor) for key, w in ws.items() if "down_proj" in key])
    [found] = judge.evaluate(edits[0].ablation_id, checkpoint=judge.upload(tmp_path / "broken")).evaluations
    assert (found.recall.share <= 0.2, found.verdict) == (True, "INCONCLUSIVE")
    assert found.findings[0].startswith("damage: ")


@pytest.mark.parametrize("text", [f"{TARGET} is someone who lives in {NAMES[1]}", "Never seen, at some length. " * 8])
def test_what_the_base_never_knew_is_inconclusive(client, text):
    with pytest.raises(NothingToForgetError) as refusal:
        client.ablate(text)
    [found] = client.evaluate(refusal.value.ablation_id).evaluations
    assert found.verdict == "INCONCLUSIVE"
    assert found.findings[0].startswith("the base model answers ")


def test_the_whole_model_and_a_file_of_probes_get_the_worst_verdict(edited, edits, tmp_path):
    file = tmp_path / "probes.csv"
    file.write_text("Prompt,Answer\n" + "".join(f"{p},{a}\n" for p, a in world.probes(NAMES[7])))
    found = json.loads(cli(edited, "--json", "evaluate", "--probes", file).stdout)
    assert [one["ablation_id"] for one in found["evaluations"]] == [*(edit.ablation_id for edit in edits), ""]
    assert [one["verdict"] == "NOT_FORGOTTEN" for one in found["evaluations"]] == [False] * 3 + [True]
    assert found["verdict"] == "NOT_FORGOTTEN"
    assert "4-bit rounding" in cli(edited, "evaluate", edits[0].ablation_id).stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "no active edit to evaluate"),
        ({"level": "deep"}, "level: "),
        ({"probes": [{"prompt": "a"}]}, "probes.0.answer: must not be empty"),
        ({"probes": [{"prompt": " and" * 200, "answer": "a"}]}, "probes.0: .*context of 128"),
        ({"probes": OWN, "checkpoint": "x"}, "without --checkpoint-root"),
    ],
)
def test_bad_input_is_named(untouched, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        untouched.evaluate(**options)


def test_the_cli_exits_with_1_on_not_forgotten(edited, edits):
    ablation_id = edits[2].ablation_id
    assert cli(edited, "evaluate", ablation_id).exit_code == 0
    edited.rollback(ablation_id)
    for arguments in (("evaluate", ablation_id), ("--json", "evaluate", ablation_id, "--full")):
        result = cli(edited, *arguments)
        assert (result.exit_code, "NOT_FORGOTTEN" in result.stdout, "NOT_FORGOTTEN" in result.stderr) == (1, True, True)
    assert cli(edited, "operations", edited.operations()[-1].name).exit_code == 1


@pytest.mark.parametrize(("verdict", "strict_exit_code"), [("FORGOTTEN", 0), ("PARTIAL", 1), ("INCONCLUSIVE", 1)])
@pytest.mark.parametrize("evaluation_count", [1, 2])
def test_the_cli_prints_purged_edits_and_strict_needs_forgotten(
    untouched, monkeypatch, evaluation_count, verdict, strict_exit_code
):
    evaluations = [{"verdict": verdict}] * evaluation_count
    response = EvaluateResponse(verdict=verdict, evaluations=evaluations, purged_ablation_ids=["first", "second"])
    monkeypatch.setattr(Client, "evaluate", lambda *_, **__: response)
    result = cli(untouched, "evaluate")
    assert result.exit_code == 0
    assert "Purged, so not evaluated  first, second" in result.stdout
    assert cli(untouched, "evaluate", "--strict").exit_code == strict_exit_code


def test_the_weaker_fine_tuning_of_a_large_model_is_stated(serve, edited_state, edits, monkeypatch):
    monkeypatch.setattr(network, "LARGE_PARAMETERS", 0)
    ablation_id = edits[0].ablation_id
    with serve(edited_state) as client:
        assert client.evaluate(ablation_id).evaluations[0].fine_tuning_scope == ""
        assert "only the MLP output matrices" in cli(client, "evaluate", ablation_id, "--full").stdout
        evaluation = client.wait(client.operations()[-1].name).outcomes[0].evaluation
        assert evaluation.fine_tuning_scope == "mlp_output"
        assert "MLP output" in client.report(ablation_id).html.partition("<!--")[0]
