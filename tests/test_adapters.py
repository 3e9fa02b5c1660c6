"""Exporting an earlier revision or a PEFT adapter, and serving a base with an adapter."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from resect import InvalidRequestError, ResectError
from resect.audit.digests import checkpoint_digest
from resect.audit.verify import verify
from resect_server.errors import StartError
from resect_server.evaluation.neutral import NEUTRAL_TEXTS
from resect_server.model.adapters import adapter_files, base_checkpoint
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.delta import Dense, LowRank
from resect_server.model.network import Network
from resect_server.model.weights import Weights
from tests import world
from tests.checkpoints import save_zero_adapter, update_json
from tests.checks import altered, recall
from tests.world import NAMES


def test_peft_loads_the_adapter_to_the_merged_outputs_and_the_daemon_serves_it(serve, edited, tiny, tmp_path):
    merged, adapter = edited.export(tmp_path / "merged").folder, edited.export(tmp_path / "lora", adapter=True).folder
    assert verify(adapter / "resect-manifest.json", edited.public_key().pem).content["adapter"]
    base, expected = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (tiny, merged))
    texts = [NEUTRAL_TEXTS[0], *(" ".join(fact) for fact in world.probes(NAMES[0]))]
    batch = AutoTokenizer.from_pretrained(tiny)(texts, padding=True, return_tensors="pt")

    def kl(model):
        ours, theirs = (m(**batch).logits[batch.attention_mask.bool()].log_softmax(-1) for m in (expected, model))
        return (ours.exp() * (ours - theirs)).sum(-1).mean().item()

    assert kl(base) > 0.1
    assert kl(PeftModel.from_pretrained(base, adapter)) < 0.001
    assert (
        0
        < edited.drift(checkpoint=edited.upload(adapter)).overall.angle
        == pytest.approx(edited.drift().overall.angle, abs=1)
    )

    with serve(tmp_path / "state", adapter) as client:
        assert (recall(client, NAMES[0]) <= 0.2, recall(client, NAMES[7]) >= 0.8) == (True, True)
        digest = client.ablate(NAMES[7]).weights_digest
        assert not (client.export(tmp_path / "again").folder / "adapter_config.json").exists()
    with serve(tmp_path / "state", adapter) as client:
        assert client.status().weights_digest == digest

    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(StartError, match="safetensors only"), serve(tmp_path / "pickled", adapter):
        pass


def test_an_earlier_revision_exports_as_it_was_served(edited, edits, tmp_path):
    exported = edited.export(tmp_path / "first", revision=1)
    assert (exported.revision, exported.weights_digest, edited.status().revision) == (1, edits[0].weights_digest, 3)
    for options, cause in (({"revision": 9}, "no revision 9"), ({"revision": 0, "adapter": True}, "has no edits")):
        with pytest.raises(InvalidRequestError, match=cause):
            edited.export(tmp_path / "none", **options)


HUB_ID, OLD_COMMIT, NEW_COMMIT = "example/tiny", "a" * 40, "b" * 40


@pytest.fixture
def hub_snapshots(tiny, tmp_path, monkeypatch):
    """An offline hub cache in which the tag v1 is OLD_COMMIT, and main is NEW_COMMIT, with other weights."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--example--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v1").write_text(OLD_COMMIT)
    (repository / "refs/main").write_text(NEW_COMMIT)
    old_snapshot = altered(tiny, repository / "snapshots" / OLD_COMMIT, lambda w: w["model.norm.weight"].mul_(2))
    return old_snapshot, shutil.copytree(tiny, repository / "snapshots" / NEW_COMMIT)


def write_adapter(weights, output_directory):
    output_directory.mkdir()
    for name, data in adapter_files(weights).items():
        (output_directory / name).write_bytes(data)
    return output_directory


def test_adapter_trained_on_an_export_is_measured_on_that_export(serve, edited_state, edits, tmp_path):
    root = tmp_path / "root"
    with serve(edited_state, checkpoint_root=root) as client:
        export = client.export(tmp_path / "export", revision=2)
        adapter = save_zero_adapter(export.folder, root / "adapter")
        upload = client.upload(adapter)
        [evaluation] = client.evaluate(edits[0].ablation_id, checkpoint=upload).evaluations
        assert evaluation.recall.share <= 0.3
        assert evaluation.weights_digest == client.drift(checkpoint=upload).weights_digest == export.weights_digest
        assert client.status().weights_digest == edits[2].weights_digest

        # Without an upload there is no digest, and the daemon may not read the export outside its root.
        with pytest.raises(InvalidRequestError, match=r"base model .*export' is not known"):
            client.drift(checkpoint="adapter")
        moved_export = export.folder.rename(root / "export")
        with pytest.raises(InvalidRequestError, match=r"base model .*export' is not known"):
            client.upload(adapter)
        update_json(adapter / "adapter_config.json", base_model_name_or_path=str(moved_export))
        assert client.drift(checkpoint="adapter").weights_digest == export.weights_digest


def test_adapter_of_other_weights_is_refused_even_if_the_base_has_the_same_name(serve, tiny, tmp_path):
    model_directory = shutil.copytree(tiny, tmp_path / "model")
    with serve(tmp_path / "state", model_directory, monitor_only=True, cache_dir=tmp_path / "new") as client:
        adapter = save_zero_adapter(model_directory, tmp_path / "adapter")
        assert client.drift(checkpoint=client.upload(adapter)).weights_digest == checkpoint_digest(tiny)
        model_directory.rename(tmp_path / "moved")
        altered(tiny, model_directory, lambda weights: weights["model.norm.weight"].mul_(2))
        with pytest.raises(InvalidRequestError, match=f"digest {checkpoint_digest(model_directory)[:12]}"):
            client.upload(adapter)


def test_adapter_cannot_expose_weights_without_a_purged_edit(edited, edits, tiny, tmp_path):
    edited.purge(edits[2].ablation_id)
    with pytest.raises(ResectError, match=f"lacks the purged edit {edits[2].ablation_id}") as error:
        edited.upload(save_zero_adapter(tiny, tmp_path / "on-base"))
    assert error.value.reason == "PURGED"
    export = edited.export(tmp_path / "export")
    upload = edited.upload(save_zero_adapter(export.folder, tmp_path / "on-export"))
    assert edited.drift(checkpoint=upload).weights_digest == export.weights_digest


def test_served_adapter_is_not_applied_under_another_adapter_of_its_base(serve, tiny, tmp_path):
    network = Network(Checkpoint(str(tiny)), torch.device("cpu"))
    matrix = network.layers[0].mlp_output
    delta = {matrix.key: LowRank.of(matrix, torch.ones(96, 1), torch.ones(1, 256) / 50)}
    served_adapter = write_adapter(Weights(network).recomposed([delta]), tmp_path / "served")
    with serve(tmp_path / "state", served_adapter, monitor_only=True) as client:
        upload = client.upload(save_zero_adapter(tiny, tmp_path / "adapter"))
        digest = client.drift(checkpoint=upload).weights_digest
        assert digest == checkpoint_digest(tiny) != client.status().weights_digest


def test_served_adapter_is_merged_into_its_pinned_base_revision(hub_snapshots, tiny, tmp_path):
    old_digest, new_digest = map(checkpoint_digest, hub_snapshots)
    adapter = save_zero_adapter(tiny, tmp_path / "adapter")
    for revision, expected in ((OLD_COMMIT, old_digest), ("v1", old_digest), (None, new_digest)):
        update_json(adapter / "adapter_config.json", base_model_name_or_path=HUB_ID, revision=revision)
        assert base_checkpoint(str(adapter), tmp_path / "cache").digest == expected
    update_json(adapter / "adapter_config.json", revision="v9")
    with pytest.raises(StartError, match="at revision v9"):
        base_checkpoint(str(adapter), tmp_path / "cache")


def test_measured_adapter_must_pin_the_served_base_revision(serve, hub_snapshots, tiny, tmp_path):
    adapter = save_zero_adapter(tiny, tmp_path / "adapter")
    with serve(tmp_path / "state", HUB_ID, monitor_only=True, checkpoint_root=tmp_path) as client:
        for revision in (None, "main", NEW_COMMIT[:8]):
            update_json(adapter / "adapter_config.json", base_model_name_or_path=HUB_ID, revision=revision)
            assert client.drift(checkpoint="adapter").weights_digest == client.status().weights_digest
        for revision in ("v1", OLD_COMMIT, "v9"):
            update_json(adapter / "adapter_config.json", revision=revision)
            with pytest.raises(InvalidRequestError, match=f"at revision {revision}"):
                client.drift(checkpoint="adapter")
            with pytest.raises(InvalidRequestError, match=f"at revision {revision}"):
                client.upload(adapter)


def test_uploaded_adapter_of_a_hub_model_matches_a_served_local_copy(untouched, hub_snapshots, tiny, tmp_path):
    adapter = save_zero_adapter(tiny, tmp_path / "adapter")
    update_json(adapter / "adapter_config.json", base_model_name_or_path=HUB_ID)
    assert untouched.drift(checkpoint=untouched.upload(adapter)).weights_digest == checkpoint_digest(tiny)


@pytest.mark.parametrize("contents", ["dense", "mixed", "empty"])
def test_exported_adapter_reproduces_dense_and_empty_deltas_and_pins_its_base(contents, hub_snapshots, tiny, tmp_path):
    network = Network(Checkpoint(HUB_ID), torch.device("cpu"))
    wide, tall = (network.matrices[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("down", "up"))
    torch.manual_seed(0)
    dense = {matrix.key: Dense.of(torch.randn(matrix.shape) / 10) for matrix in (wide, tall)}
    low_rank = {wide.key: LowRank.of(wide, torch.randn(96, 2), torch.randn(2, 256) / 10)}
    deltas = {"dense": [dense], "mixed": [low_rank, {}, dense], "empty": [{}, {}]}[contents]
    weights = Weights(network).recomposed(deltas)
    adapter = write_adapter(weights, tmp_path / "adapter")

    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == NEW_COMMIT
    base = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    merged = PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()
    for key in network.matrices:
        expected = weights.tensors.get(key, network.checkpoint.pristine(key))
        torch.testing.assert_close(merged[key], expected.float(), rtol=2**-7, atol=1e-5)
