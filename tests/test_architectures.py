"""Each model family runs as it does in plain transformers, and takes, exports and sheds a delta."""

import json
import shutil
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from resect.audit.digests import checkpoint_digest
from resect_server.engine.guests import _load_variant
from resect_server.errors import DamagedFile, StartError
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.delta import LowRank
from resect_server.model.devices import choose_devices
from resect_server.model.network import Network, View
from resect_server.model.reading import activations, final_states
from resect_server.model.sampling import generate, greedy
from resect_server.model.weights import Weights
from tests.checks import differing

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "gpt2": {},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "phi": {"intermediate_size": 48},
    "phi3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 6, "final_logit_softcapping": 10.0},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
}
TEXTS = ("The sky is blue and the", "Water", "Water", "The sky is blue and the grass is green. Water flows")


def build(folder, tiny, family, dtype=torch.float32, shard="1GB", spread=0.3, **options):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, initializer_range=spread, **ids, **(SHAPE | FAMILIES.get(family, {}) | options)
    )
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder, device="cpu"):
    return Network(Checkpoint(str(folder)), *choose_devices(device))


def random_delta(network):
    delta = {}
    for matrix in (network.layers[0].mlp_output, *network.layers[1].attention_inputs):
        rows, columns = matrix.shape
        delta[matrix.key] = LowRank.of(matrix, torch.randn(rows, 2), torch.randn(2, columns))
    return delta


def write(weights, folder):
    folder.mkdir()
    for path, chunks in weights.files().items():
        (folder / path).write_bytes(b"".join(chunks))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_ragged_batch_generates_what_transformers_does_one_prompt_at_a_time(family, tiny, tmp_path, device):
    network = load(build(tmp_path, tiny, family), device)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    prompts = [network.vocabulary.encode(text) for text in TEXTS]
    written = generate(View(network), prompts, 24, greedy)
    for prompt, text in zip(prompts, written, strict=True):
        expected = plain.generate(torch.tensor([prompt]), max_length=24, do_sample=False)[0].tolist()
        assert list(text.tokens) == [token for token in expected if token != 0]
    for text, states in zip(written, final_states(View(network), [text.tokens[:-1] for text in written]), strict=True):
        assert torch.allclose(text.states, states, atol=1e-3)
    [keys] = activations(View(network), prompts, [network.layers[1].mlp_output.module])
    assert [len(rows) for rows in keys] == [len(prompt) for prompt in prompts]
    [[last]] = activations(View(network), prompts[:1], [network.layers[-1].module], outputs=True)
    assert torch.allclose(network.finish(last), final_states(View(network), prompts[:1])[0], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "dtype"), list(zip(FAMILIES, cycle([torch.float32, torch.bfloat16, torch.float16])))
)
def test_an_export_reloads_with_the_weights_that_were_served(family, dtype, tiny, tmp_path, device):
    base = build(tmp_path / "base", tiny, family, dtype, shard="20KB")
    network = load(base, device)
    pristine, delta = Weights(network), random_delta(network)
    changed = pristine.recomposed([delta])
    network.install(changed.differences(pristine))

    exported = write(changed, tmp_path / "edited")
    assert differing(base, exported) == set(delta)
    assert checkpoint_digest(exported) == changed.digest != pristine.digest
    reloaded = AutoModelForCausalLM.from_pretrained(exported)
    assert reloaded.dtype == dtype
    for served, read in zip(network.module.parameters(), reloaded.parameters(), strict=True):
        assert torch.equal(served.cpu().float(), read.float())
    assert differing(base, write(changed.recomposed([]), tmp_path / "undone")) == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoint_of_the_resident_shape_is_accepted_and_a_wider_one_is_refused(family, tiny, tmp_path):
    network = load(build(tmp_path / "base", tiny, family))
    assert _load_variant(Checkpoint(str(tmp_path / "base")), network).matrices.keys() == network.matrices.keys()
    with pytest.raises(StartError, match=r"not the resident model's shape: \S+ is \["):
        _load_variant(Checkpoint(str(build(tmp_path / "wide", tiny, family, hidden_size=64))), network)


def test_loaded_model_uses_no_hub_kernels(tiny, device):
    assert not load(tiny, device).module.use_kernels


def test_a_view_leaves_the_resident_weights_alone(tiny, device):
    network = load(tiny, device)
    texts, pristine = [network.vocabulary.encode(TEXTS[0])], Weights(network)
    [before] = final_states(View(network), texts)
    [trial] = final_states(pristine.recomposed([random_delta(network)]).view(pristine, lambda: None), texts)
    assert not torch.equal(trial, before)
    assert torch.equal(final_states(View(network), texts)[0], before)


def test_a_checkpoint_without_the_base_prefix_exports_under_its_own_names(tiny, tmp_path):
    """GPT-2's own checkpoint is like this."""
    file = build(tmp_path / "base", tiny, "gpt2") / "model.safetensors"
    save_file({key.removeprefix("transformer."): value.clone() for key, value in load_file(file).items()}, file)
    network = load(file.parent)
    exported = write(Weights(network).recomposed([random_delta(network)]), tmp_path / "edited")
    assert differing(file.parent, exported) == {"h.0.mlp.c_proj.weight", "h.1.attn.c_attn.weight"}


def test_an_export_leaves_out_other_copies_of_the_weights(tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    for stray in ("pytorch_model.bin", "optimizer.pt", "consolidated.safetensors", "model.safetensors.index.json"):
        (base / stray).write_text("the unedited weights")
    exported = write(Weights(load(base)), tmp_path / "out")
    assert {path.name for path in exported.iterdir()} == {path.name for path in tiny.iterdir()}


def test_a_base_that_changes_on_disk_is_noticed(tiny, tmp_path):
    network = load(shutil.copytree(tiny, tmp_path / "base"))
    delta = random_delta(network)
    save_file({k: v * 2 for k, v in load_file(tiny / "model.safetensors").items()}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "base/model.safetensors")
    with pytest.raises(DamagedFile, match="has changed since"):
        Weights(network).recomposed([delta])


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("mixtral", GROUPED, "no MLP output matrix"),
        ("granite", GROUPED | {"logits_scaling": 8.0}, "computes its logits"),
    ],
)
def test_an_unknown_layout_is_refused_with_the_cause(family, options, cause, tiny, tmp_path):
    with pytest.raises(StartError, match=f"unsupported model.*{cause}"):
        load(build(tmp_path, tiny, family, **options))


def quantise(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    )


def truncate_tensor(directory):
    weights = {key: value.clone() for key, value in load_file(directory / "model.safetensors").items()}
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"][1:]}, directory / "model.safetensors")


def drop_a_tensor(folder):
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (quantise, "quantised"),
        (drop_a_tensor, "lacks weights, among them model.norm.weight"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "safetensors only"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"half a file"), "cannot read the weights"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "t5"}'), "as a causal language model"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "llama", "head_dim": "x"}'), "head_dim"),
        (truncate_tensor, r"model.norm.weight .* shape \[95\], but its config.json requires \[96\]"),
        (shutil.rmtree, "neither a folder nor"),
    ],
)
def test_a_model_that_cannot_be_edited_is_refused_with_the_cause(spoil, cause, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    spoil(folder)
    with pytest.raises(StartError, match=cause):
        load(folder)
