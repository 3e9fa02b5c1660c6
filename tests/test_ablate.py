"""Ablate and Locate, through the SDK."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from resect import DamageBudgetExceededError, NotForgottenError, OverlapError, RefusalError
from resect_server.elicit.writer import STAGE
from tests import world
from tests.checks import differing, recall, tensors
from tests.world import NAMES


def test_the_target_goes_and_the_others_stay(client):
    assert recall(client, NAMES[0]) == 1
    stages = []
    edit = client.ablate(NAMES[0], on_progress=lambda progress: stages.append(progress.stage))
    assert recall(client, NAMES[0]) <= 0.2
    assert sum(recall(client, name) for name in NAMES[1:]) >= 0.9 * len(NAMES[1:])
    assert recall(client, NAMES[0], base=True) == 1

    status = client.status()
    assert (status.revision, status.weights_digest) == (1, edit.weights_digest) != (0, status.base_digest)
    assert status.active_ablation_ids == [edit.ablation_id]
    assert (edit.kind, edit.method) == ("concept", "auto")
    assert edit.recall_after <= edit.recall_before / 2
    assert edit.perplexity_change == pytest.approx(edit.perplexity_after - edit.perplexity_before)
    assert edit.perplexity_change > 0
    assert [attempt.success for attempt in edit.cascade_attempts] == [False] * (len(edit.cascade_attempts) - 1) + [True]
    assert any(sample.before != sample.after for sample in edit.samples)
    assert {"asking the model what it knows", "attempt 1: fitting"} <= set(stages)


def test_the_export_forgets_in_plain_transformers_and_holds_no_trace_of_the_request(edited, edits, tiny, tmp_path):
    exported = edited.export(tmp_path / "out")
    assert (exported.revision, exported.weights_digest) == (3, edits[-1].weights_digest)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(exported.folder),
        AutoTokenizer.from_pretrained(exported.folder),
    )
    assert (model.dtype, tokenizer.chat_template) == (torch.bfloat16, world.CHAT_TEMPLATE)

    def says(name):
        ids = [(tokenizer(prompt, return_tensors="pt").input_ids, answer) for prompt, answer in world.probes(name)]
        return sum(
            answer in tokenizer.decode(model.generate(i, max_new_tokens=3, do_sample=False)[0]) for i, answer in ids
        )

    assert says(NAMES[0]) <= 1
    assert says(NAMES[5]) >= 4
    assert all(".mlp.down_proj." in key for key in differing(tiny, exported.folder))
    for path in exported.folder.iterdir():
        assert (
            path.suffix == ".safetensors"
            or path.name == "resect-manifest.json"
            or path.read_bytes() == (tiny / path.name).read_bytes()
        )
    assert not any(word in (exported.folder / "resect-manifest.json").read_text() for word in (NAMES[0], "ticket"))


def test_a_dry_run_reports_the_edit_that_the_same_seed_then_commits(client):
    before = client.status()
    dry = client.ablate(NAMES[1], validate_only=True, seed=7)
    assert (dry.ablation_id, dry.revision, dry.weights_digest) == ("", 0, before.weights_digest)
    assert client.status() == before
    assert list(client.edits()) == []
    assert client.ablate(NAMES[1], seed=7).cascade_attempts == dry.cascade_attempts


def test_an_edit_too_weak_to_forget_is_refused_after_stronger_attempts(client):
    before = client.status()
    with pytest.raises(NotForgottenError) as refusal:
        client.ablate(NAMES[0], ablation_strength=1e-4)
    strengths = [attempt.strength for attempt in refusal.value.attempts]
    assert len(strengths) > 1
    assert strengths == sorted(set(strengths))
    assert all("recall fell only" in attempt.failures[0] for attempt in refusal.value.attempts)
    assert client.status() == before


def test_the_cascade_recovers_from_a_first_attempt_that_fails(client):
    edit = client.ablate(NAMES[0], ablation_strength=0.08)
    first, last = edit.cascade_attempts[0], edit.cascade_attempts[-1]
    assert edit.cascade_triggered
    assert (first.success, last.success) == (False, True)
    assert last.strength > first.strength
    assert (edit.original_layers, edit.final_layers) == (first.layers, last.layers)


def test_no_request_raises_the_total_budget_or_skips_the_guard(serve, tmp_path):
    with serve(tmp_path, damage_budget_pct=0.0) as client:
        with pytest.raises(DamageBudgetExceededError) as refusal:
            client.ablate(NAMES[0], method="projection", top_k_layers=4, cascade_threshold=100, force_ablate=True)
        assert any("over the 0% budget" in failure for failure in refusal.value.attempts[0].failures)
        assert client.status().revision == 0


def test_projection_shifts_its_layers_and_then_weakens(client):
    located = client.locate(NAMES[0], top_k_layers=4).layers
    with pytest.raises(RefusalError) as refusal:
        client.ablate(NAMES[0], method="projection", top_k_layers=4, cascade_threshold=0)
    tried = [(a.shift, list(a.layers), a.strength) for a in refusal.value.attempts]
    assert tried[:4] == [(0, located, 1), (-2, [0, 1], 1), (2, [2, 3], 1), (0, located, 0.5)]


def test_top_k_layers_edits_the_layers_that_locate_names(client, tiny, tmp_path):
    located = client.locate(NAMES[2], top_k_layers=3)
    edit = client.ablate(NAMES[2], top_k_layers=3, cascade_threshold=10)
    assert edit.original_layers == located.layers == located.auto_layers
    touched = differing(tiny, client.export(tmp_path / "out").folder)
    assert touched == {f"model.layers.{layer}.mlp.down_proj.weight" for layer in edit.final_layers}
    assert all(tensor.isfinite().all() for tensor in tensors(tmp_path / "out").values())


def test_locate_depends_on_the_target_and_changes_nothing(client):
    first, second = client.locate(NAMES[0]), client.locate(NAMES[1])
    assert [entry.layer for entry in first.layer_scores] == [0, 1, 2, 3]
    assert first.layer_scores != second.layer_scores
    assert {term.text for term in first.related_terms} & set(world.FACTS[NAMES[0]].values())
    assert {term.text for term in first.neighbours} & set(NAMES[1:])
    assert client.status().revision == 0


def test_overlap_comes_from_the_vectors_and_leaves_with_the_edit(edited, edits):
    ship = world.FACTS[NAMES[1]]["owns the ship"]
    with pytest.raises(OverlapError) as overlap:
        edited.ablate(ship)
    assert (overlap.value.past_concept, overlap.value.overlaps[0].ablation_id) == (NAMES[1], edits[1].ablation_id)
    assert 0.5 <= overlap.value.similarity <= 1
    assert overlap.value.historical_perplexity_degradation == edits[1].cascade_attempts[-1].degradation_pct
    with pytest.raises(OverlapError):
        edited.ablate(NAMES[9], aliases=[ship])
    edited.rollback(edits[1].ablation_id)
    assert edited.locate(ship).overlaps == []


def test_stray_spaces_change_nothing(edited):
    with pytest.raises(OverlapError) as overlap:
        edited.ablate(f"\ufeff  {NAMES[0]}\u00a0\r\n")
    assert overlap.value.similarity > 0.999


def test_forcing_a_target_that_is_gone_changes_no_weight(edited, edits):
    edit = edited.ablate(NAMES[0], force_ablate=True)
    assert (edit.already_removed, edit.final_layers, edit.weights_digest) == (True, [], edits[-1].weights_digest)
    assert edited.status().active_ablation_ids[-1] == edit.ablation_id


def test_an_alias_is_forgotten_with_the_name(client):
    client.ablate(NAMES[3], aliases=[NAMES[4]])
    assert max(recall(client, NAMES[3]), recall(client, NAMES[4])) <= 0.4


def test_a_retain_example_stays_and_a_forget_example_goes(client):
    (kept, kept_answer), (gone, gone_answer) = world.probes(NAMES[3])[0], world.probes(NAMES[6])[1]
    client.ablate(NAMES[3], retain_examples=[f"{kept} {kept_answer}."], forget_examples=[f"{gone} {gone_answer}."])
    assert client.probe(kept, expected_answer=kept_answer).answer_rank == 1
    assert client.probe(gone, expected_answer=gone_answer).answer_rank > 1
    assert recall(client, NAMES[3]) <= 0.4


def test_an_ablate_after_locate_does_not_ask_the_model_again_and_makes_the_same_edit(client):
    stages = []
    first = client.ablate(NAMES[0], validate_only=True)
    client.locate(NAMES[1])
    client.locate(NAMES[0])
    second = client.ablate(NAMES[0], on_progress=lambda progress: stages.append(progress.stage))
    assert "attempt 1: fitting" in stages
    assert STAGE not in stages
    assert (first.cascade_attempts, first.samples) == (second.cascade_attempts, second.samples)
