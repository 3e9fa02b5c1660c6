"""How early and how reliably Drift flags a fine-tune that does damage, beside neutral perplexity.

Each run trains with the Hugging Face Trainer at one rate. It counts as damaging if, at its end, it has lost over a
fifth of the benchmark's concept probes that the base answered.
"""

import tempfile
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from transformers import TrainerCallback

from benchmarks.judge import Judge, show_header
from benchmarks.records import invent
from examples.launch import daemon
from examples.train_with_drift import trainer_for
from resect import Client
from resect.trainer import DriftCallback
from resect_server.main import DEFAULT_MODEL

RATES = (3e-6, 1e-5, 2e-5, 4e-5, 7e-5, 1.2e-4, 2e-4, 4e-4, 1e-3, 3e-3)
STEPS, CHECK_EVERY = 6, 3
DAMAGED_BELOW = 0.8
PERPLEXITY_LIMIT = 1.1
"""The daemon's own default budget."""


@dataclass
class Beside(TrainerCallback):
    """Comes after DriftCallback: notes the perplexity at each check, and lets the run go on to its end."""

    judge: Judge
    ratios: dict[int, float]

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        with torch.no_grad():
            self.ratios[state.global_step] = self.judge.damage(parts["model"].eval())["perplexity_ratio"][0]
        control.should_training_stop = state.global_step >= STEPS


def main(
    model: str = DEFAULT_MODEL,
    rates: Annotated[list[float] | None, typer.Option("--rate", help="A learning rate. All ten by default.")] = None,
    seeds: Annotated[
        list[int] | None, typer.Option("--seed", help="Of the records and their order. 0 by default.")
    ] = None,
) -> None:
    transformers.logging.disable_progress_bar()
    judge = Judge(model, "concept")
    with (
        tempfile.TemporaryDirectory() as root,
        daemon("--model", model, "--monitor-only", "--checkpoint-root", root) as client,
    ):
        _print_calibration(client)
        columns = ("Probes kept", "Perplexity ratio", "Angle", "First alert", "First critical", "Perplexity flags")
        show_header(("Seed", "Rate"), columns)
        for seed, rate in product(seeds or [0], rates or RATES):
            texts = [record.text for record in invent(120, seed=2 + seed)]
            watch, beside = DriftCallback(client, upload=False), Beside(judge, {})
            trainer = trainer_for(model, texts, Path(root), [watch, beside], rate, STEPS, CHECK_EVERY, seed)
            trainer.train()
            with torch.no_grad():
                kept = judge.kept(trainer.model)
            flags = (
                [step for step, found in watch.results.items() if found.alerts],
                [step for step, found in watch.results.items() if found.should_stop],
                [step for step, ratio in beside.ratios.items() if ratio > PERPLEXITY_LIMIT],
            )
            figures = f"{kept:.2f}{' (damaged)' * (kept < DAMAGED_BELOW)} | {beside.ratios[STEPS]:.3g}"
            firsts = " | ".join(f"step {steps[0]}" if steps else "-" for steps in flags)
            angle = max(sentinel.movement.angle for sentinel in watch.results[STEPS].sentinels)
            print(f"| {seed} | {rate:g} | {figures} | {angle:.1f}° | {firsts} |", flush=True)


def _print_calibration(client: Client) -> None:
    for label in ("the first Drift", "a later one"):
        started = time.perf_counter()
        response = client.drift()
        print(f"{label}: {time.perf_counter() - started:.1f} s")
    print(f"translations {response.translation_similarity:.2f}, unrelated words {response.control_similarity:.2f}")
    print(f"alert over {response.thresholds.angle:g}°, critical over {response.thresholds.angle_critical:g}°\n")


if __name__ == "__main__":
    typer.run(main)
