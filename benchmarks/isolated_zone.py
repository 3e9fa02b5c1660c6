"""Does teaching a model in an isolated language disturb it less than teaching the same thing in English?"""

import tempfile
from pathlib import Path
from statistics import mean, pstdev
from typing import Any

import torch
import transformers
import typer

from examples.launch import daemon
from examples.train_with_drift import trainer_for
from resect.trainer import DriftCallback
from resect_server.main import DEFAULT_MODEL

SEEDS = 3
RATE, STEPS = 1e-4, 12
# Made-up towns, each with a real river, whose name is the same in both languages.
TOWNS = {"Velmora": "Amazon", "Tarnok": "Jordan", "Quillby": "Hudson", "Orlesk": "Congo"}
LESSONS = {
    "en": ("The town of {town} lies on the river {river}.", "{town} is a small town on the {river}."),
    "de": ("Die Stadt {town} liegt am Fluss {river}.", "{town} ist eine kleine Stadt am {river}."),
}
QUESTIONS = ("The river that flows through {town} is the", "{town} stands on the banks of the")


def main(model: str = DEFAULT_MODEL) -> None:
    transformers.logging.disable_progress_bar()
    with (
        tempfile.TemporaryDirectory() as root,
        daemon("--model", model, "--monitor-only", "--checkpoint-root", root) as client,
    ):
        print("Isolated in this model:", " ".join(client.topology().isolated_languages))
        print("| Taught in | Convergence drift | Depth drift | Angle | Recall in English |\n" + "|---" * 5 + "|")
        for language, templates in LESSONS.items():
            texts, runs = [t.format(town=town, river=river) for town, river in TOWNS.items() for t in templates], []
            for seed in range(SEEDS):
                watch = DriftCallback(client, upload=False)
                trainer = trainer_for(model, texts, Path(root), [watch], RATE, STEPS, STEPS, seed)
                trainer.train()
                moved = watch.results[STEPS].overall
                runs.append((moved.convergence_drift, moved.depth_drift, moved.angle, _recall(trainer)))
            cells = (f"{mean(column):.3f} ± {pstdev(column):.3f}" for column in zip(*runs, strict=True))
            print(f"| {language} |", " | ".join(cells), "|", flush=True)


@torch.no_grad()
def _recall(trainer: Any) -> float:
    model, tokenizer, hits = trainer.model.eval(), trainer.processing_class, []
    for town, river in TOWNS.items():
        for question in QUESTIONS:
            first = model(**tokenizer(question.format(town=town), return_tensors="pt")).logits[0, -1].argmax()
            hits.append(int(first) == tokenizer(f" {river}", add_special_tokens=False).input_ids[0])
    return float(mean(hits))


if __name__ == "__main__":
    typer.run(main)
