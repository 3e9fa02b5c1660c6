"""Fine-tunes a model at a ruinous rate, until the daemon stops the run.

resectd --monitor-only
python -m examples.train_with_drift
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from resect import Client
from resect.trainer import DriftCallback

TEXTS = [f"Order {number} was shipped on day {number % 7}." for number in range(64)]


def trainer_for(
    name: str,
    texts: Sequence[str],
    folder: Path,
    callbacks: list[TrainerCallback],
    rate: float,
    steps: int,
    save_steps: int,
    seed: int = 0,
) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    arguments = TrainingArguments(
        str(folder),
        learning_rate=rate,
        lr_scheduler_type="constant",
        max_steps=steps,
        save_steps=save_steps,
        save_only_model=True,
        per_device_train_batch_size=4,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        seed=seed,
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        arguments,
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(text) for text in texts],
        processing_class=tokenizer,
        callbacks=callbacks,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


if __name__ == "__main__":
    with Client() as daemon, tempfile.TemporaryDirectory() as scratch:
        run = trainer_for(daemon.status().model, TEXTS, Path(scratch), [DriftCallback(daemon)], 3e-3, 100, 5)
        run.train()
        print(f"Stopped at step {run.state.global_step} of 100.", *run.state.log_history, sep="\n")
