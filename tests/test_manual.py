"""The manual's commands and snippets, run as written, but for addresses and for targets that the tiny model knows."""

import asyncio
import shutil
from pathlib import Path

import pytest
from google.protobuf.json_format import Parse
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from resect.v1 import surgery_pb2 as pb
from tests import pictures, world
from tests.checks import recall
from tests.consoles import EDITOR, secured
from tests.manual import FACT, run, snippet
from tests.world import NAMES


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readmes_commands_remove_export_and_undo(client):
    assert len(run("README.md", client)) == 6
    assert [edit.state for edit in client.edits()] == [pb.EDIT_STATE_ROLLED_BACK] * 2
    assert Path("edited-model/model.safetensors").exists()


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_lists_the_service_and_calls_ablate_and_probe(client):
    listed, edit, probed = run("README.md", client, program="grpcurl")
    assert {"resect.v1.SurgeryService", "grpc.health.v1.Health"} <= set(listed.split())
    assert client.status().active_ablation_ids == [Parse(edit, pb.AblateResponse()).ablation_id]
    assert Parse(probed, pb.ProbeResponse()).revision == 1
    assert recall(client, NAMES[0]) <= 0.2


def test_the_readmes_python_ablates_and_rolls_back(client):
    snippet("README.md", client.address)
    assert [edit.state for edit in client.edits()] == [pb.EDIT_STATE_ROLLED_BACK]


def test_forgetting_takes_a_concept_and_a_fact(client):
    """The document is left to the real model, since the tiny one has learnt none."""
    run("docs/forgetting.md", client, only=slice(2))
    assert [edit.result.kind for edit in client.edits()] == ["concept", "fact"]


def test_batches_are_sent_listed_undone_and_replayed(client, serve, tmp_path):
    Path("requests.csv").write_text(f"forget_text,reference\n{NAMES[0]},T-7\n{NAMES[2]},T-8\n")
    Path("tickets.csv").write_text(f"Ticket,Subject,Request,Due\nT-9,Erasure request,{NAMES[4]},Friday\n")
    with serve(tmp_path / "retrained") as new:
        run("docs/batches.md", client, {"NEW_DAEMON": new.address, "OLD_DAEMON": client.address, "[--dry-run]": ""})
        assert [edit.request.forget_text for edit in new.edits()] == [NAMES[2]]
    assert [edit.request.forget_text for edit in client.edits(reference="T-9")] == [NAMES[4]]
    people = {"Dana Weiss's phone number is 555-0142": FACT, "Dana Weiss": NAMES[3]}
    done = snippet("docs/batches.md", client.address, people, model=client)["done"]
    assert [outcome.reason for outcome in done.outcomes] == ["", ""]


def test_evaluation_runs_at_each_level(edited, edits):
    Path("mine.csv").write_text("prompt,answer\n" + "".join(f"{p},{a}\n" for p, a in world.probes(NAMES[0])))
    edited.export("tuned-export")
    printed = run("docs/evaluation.md", edited, {"ID": edits[0].ablation_id})
    assert ["fine-tuning" in text.lower() for text in printed] == [False, False, True, False, False]


def test_a_report_verifies_and_requests_are_purged(edited, edits):
    edited.export("edited-model")
    run("docs/audit.md", edited, {"ID": edits[0].ablation_id, "T-7": "ticket-1"})
    run("docs/purge.md", edited, {"ID": edits[0].ablation_id, "T-7": "ticket-1"})
    assert [edit.request.forget_text for edit in edited.edits()] == ["[purged]", "[purged]", NAMES[2]]


def test_drift_reads_checkpoints_and_watches_a_trainer(serve, tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny, "run/checkpoint-500")
    with serve(tmp_path / "state", checkpoint_root=tmp_path) as client:
        run("docs/drift.md", client)
        assert Path("drift.png").exists()
        monkeypatch.setenv("RESECT_ADDRESS", client.address)
        rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
        arguments = TrainingArguments("trained", max_steps=1, save_steps=1, use_cpu=True, disable_tqdm=True)
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(tiny), arguments, train_dataset=rows)
        snippet("docs/drift.md", client.address, trainer=trainer)
        trainer.train()
    assert any(key.startswith("drift/") for entry in trainer.state.log_history for key in entry)


def test_debiasing_takes_folders_of_images(serve, tmp_path):
    sets = {"train": pictures.labelled(200, 2), "recoloured": pictures.labelled(60, 3, "reversed")}
    for folder, examples in (sets | {"colours": pictures.specks(60)}).items():
        for index, example in enumerate(examples):
            (path := Path(folder, example.label, f"{index // 2}.png")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(example.image)
    shutil.copy("recoloured/flat/0.png", "photo.jpg")
    (tmp_path / "model").mkdir()
    with serve(tmp_path / "state", pictures.save_own(tmp_path / "model"), factory=pictures.FACTORY) as client:
        *_, classified = run("docs/debiasing.md", client, {"--paired": "--paired --steps 150"}, only=slice(3))
    assert classified.index("flat") < classified.index("upright")


def test_debiasing_takes_files_of_text(client):
    people = list(world.FACTS)[-2:]
    homes = [[f"{o}{name} is someone who lives in" for o in ("", "Then ", "Now ", "So ", "And ")] for name in people]
    rows = (
        f"{text},{name},{pair}\n" for name, texts in zip(people, homes, strict=True) for pair, text in enumerate(texts)
    )
    Path("pairs.csv").write_text("text,label,pair\n" + "".join(rows))
    Path("prompts.txt").write_text("\n".join(homes[0] + homes[1]))
    Path("kin.txt").write_text("\n".join(world.probes(name)[0][0] for name in NAMES))
    answers = {word: world.FACTS[name]["lives in"] for word, name in zip(("he", "she"), people, strict=True)}
    run("docs/debiasing.md", client, answers, only=slice(3, None))
    assert [edit.result.method for edit in client.edits()] == ["paired"]


def test_the_async_example_goes_on_after_an_overlap(edited, monkeypatch, capsys):
    monkeypatch.setenv("RESECT_ADDRESS", edited.address)
    edited.ablate(" ".join(world.probes(NAMES[3])[0]))
    assert asyncio.run(snippet("docs/interfaces.md", edited.address)["erase"](NAMES[3], "T-7")) < 0.5
    assert "close to" in capsys.readouterr().out


def test_the_access_example_reaches_a_secured_daemon(tiny, cache_dir, tmp_path):
    with secured(tiny, cache_dir, tmp_path) as (address, ca, _):
        shutil.copy(ca, "ca.pem")
        with snippet("docs/access.md", address, {"resect.example.com:50051": address}, token=EDITOR)["model"] as model:
            assert model.status().revision == 0
