"""DriftCallback, in real Trainer runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from examples.train_with_drift import TEXTS, trainer_for
from resect import Client, UnavailableError
from resect.trainer import DriftCallback
from tests.processes import free_port

TWO_RANKS = """
import json, os, sys
from pathlib import Path
from examples.train_with_drift import TEXTS, trainer_for
from resect import Client
from resect.trainer import DriftCallback
watch, folder = DriftCallback(Client()), Path(sys.argv[2])
trainer = trainer_for(sys.argv[1], TEXTS, folder, [watch], 0.1, 12, 3)
trainer.train()
seen = [trainer.args.world_size, trainer.state.global_step, len(watch.results)]
(folder / os.environ["RANK"]).write_text(json.dumps(seen))
"""


@pytest.mark.parametrize(("rate", "last_step"), [(0.1, 3), (1e-5, 6)])
def test_a_ruinous_run_is_stopped_and_a_gentle_one_is_not(client, tiny, tmp_path, rate, last_step):
    trainer = trainer_for(str(tiny), TEXTS, tmp_path / "run", [DriftCallback(client, capture_as="run")], rate, 6, 3)
    trainer.train()
    assert trainer.state.global_step == last_step
    first = trainer.state.log_history[0]
    assert (first["step"], first["drift/should_stop"]) == (3, last_step == 3)
    assert next((one.name, one.overall.angle) for one in client.captures()) == ("run/3", first["drift/angle"])


def test_a_daemon_that_is_gone_is_an_error_at_the_start_and_later(serve, tiny, tmp_path):
    with Client(f"127.0.0.1:{free_port()}") as nobody, pytest.raises(UnavailableError, match="drift was not checked"):
        trainer_for(str(tiny), TEXTS, tmp_path / "run", [DriftCallback(nobody)], 1e-5, 6, 3).train()
    with serve(tmp_path / "state") as client:
        survivor = Client(client.address)
    watch = DriftCallback(survivor)
    watch.on_train_begin = lambda *_, **__: None
    with survivor, pytest.raises(UnavailableError, match="drift was not checked"):
        trainer_for(str(tiny), TEXTS, tmp_path / "run", [watch], 1e-5, 6, 3).train()


def test_of_two_processes_the_first_checks_and_both_stop(untouched, tiny, tmp_path):
    env = os.environ | {"RESECT_ADDRESS": untouched.address, "ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", TWO_RANKS, tiny, tmp_path]
    ranks = [
        subprocess.Popen(command, cwd=Path(__file__).parents[1], env=env | {"RANK": r, "LOCAL_RANK": r}) for r in "01"
    ]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert [json.loads((tmp_path / rank).read_text()) for rank in "01"] == [[2, 3, 1], [2, 3, 0]]


@pytest.mark.parametrize("upload", [True, False])
def test_lora_run_on_an_export_is_measured_on_that_export(serve, edited_state, tmp_path, upload):
    with serve(edited_state, checkpoint_root=tmp_path / "run") as client:
        export = client.export(tmp_path / "export")
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(export.folder), LoraConfig(task_type="CAUSAL_LM"))
        arguments = TrainingArguments(tmp_path / "run", learning_rate=0.0, max_steps=1, save_steps=1, use_cpu=True)
        callback = DriftCallback(client, upload=upload)
        rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
        Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
    assert callback.results[1].weights_digest == export.weights_digest
