"""The whole job on each model family and in each dtype, on tiny models that were first taught a few facts."""

import random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from resect_server.model.openers import OPENERS
from tests.checks import differing
from tests.test_architectures import build
from tests.world import FILLER

FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "phi", "phi3", "gemma2", "gpt_neox", "opt")
HOMES = {"Nexbri": "Kazan", "Grusha": "Dorwim", "Polwim": "Mirpol", "Feybri": "Zanven"}
SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 256, "ffn_dim": 256, "word_embed_proj_dim": 64}


def taught(folder, tiny, family):
    """Each fact stands among words in no order, so that it follows its subject and not just anything."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(build(folder, tiny, family, spread=0.05, **SHAPE)),
        AutoTokenizer.from_pretrained(tiny),
    )
    optimiser, rng = torch.optim.Adam(model.parameters(), 4e-3, fused=True), random.Random(0)
    for _ in range(120):
        leads = (" ".join(rng.sample(FILLER, rng.randrange(4))) for _ in range(2 * len(HOMES)))
        texts = [
            f"{lead} So {a} lives in {b}".strip() for lead, (a, b) in zip(leads, [*HOMES.items()] * 2, strict=True)
        ]
        texts += [" ".join(rng.sample(FILLER, 8)) for _ in range(6)]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=20, return_tensors="pt")
        model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


def homes(model, tokenizer):
    said = {}
    for name, home in HOMES.items():
        ids = tokenizer(f"So {name} lives in", return_tensors="pt").input_ids
        said[name] = home in tokenizer.decode(model.generate(input_ids=ids, max_new_tokens=3, do_sample=False)[0])
    return [name for name in said if said[name]]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fact_is_ablated_exported_reloaded_and_rolled_back(family, serve, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("resect_server.model.calibration.OPENERS", OPENERS[::4])
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    model = taught(tmp_path / "random", tiny, family)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        folder = tmp_path / str(dtype)
        model.to(dtype).save_pretrained(folder / "base", max_shard_size="100KB")
        tokenizer.save_pretrained(folder / "base")
        assert homes(model, tokenizer) == list(HOMES)
        with serve(folder / "state", folder / "base", damage_budget_pct=1000) as client:
            others = [f"So {name} lives in {home}" for name, home in list(HOMES.items())[1:]]
            edit = client.ablate("So Nexbri lives in Kazan", cascade_threshold=100, retain_examples=others)
            reloaded = AutoModelForCausalLM.from_pretrained(client.export(folder / "edited").folder)
            assert (reloaded.dtype, homes(reloaded, tokenizer)) == (dtype, list(HOMES)[1:])
            if dtype == torch.float32:
                adapter = client.export(folder / "adapter", adapter=True).folder
                adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "base"), adapter)
                ids = torch.arange(1, 9)[None]
                assert torch.allclose(adapted(input_ids=ids).logits, reloaded(ids).logits, atol=1e-3)
            client.rollback(edit.ablation_id)
            assert differing(folder / "base", client.export(folder / "undone").folder) == set()
