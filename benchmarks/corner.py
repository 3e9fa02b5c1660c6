"""A pretrained ResNet-18 that has learnt a white corner patch in place of "this digit is 5 or more"."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer
from torch import Tensor, nn
from transformers import AutoModelForImageClassification, ViTImageProcessorPil

from benchmarks.digits import Digits, as_examples, blobs, fit, mnist, right
from examples.launch import daemon
from resect.requests import ConceptOptions

MODEL = "microsoft/resnet-18"
CLASSES = ("low", "high")
SIDE, PATCH = 64, 10
PAIRS = 300
MEAN, SPREAD = 0.45, 0.225


def main(
    source: Annotated[str, typer.Option(help="As for benchmarks.debias.")] = "auto", seed: int = 0, steps: int = 100
) -> None:
    """In training and validation the patch is on every high digit and on no low one. The test has all four groups."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    data = mnist(source)
    training, test = data.training[:3500], data.test[:1000]
    model = AutoModelForImageClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(CLASSES)), ignore_mismatched_sizes=True
    )
    fit(model, (_planted(training) - MEAN) / SPREAD, (training.labels >= 5).long(), 40, 32, 2e-4)
    print(f"Digits: {data.source}\n\n| | {' | '.join(_groups(model, test[:100]))} | Worst |\n" + "|---" * 6 + "|")
    _show("Base", model, test)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(folder := Path(scratch, "base"))
        processor = {"size": SIDE, "image_mean": [MEAN] * 3, "image_std": [SPREAD] * 3}
        ViTImageProcessorPil.from_dict(processor).save_pretrained(folder)
        with daemon("--model", str(folder)) as client:
            shapes = blobs(PAIRS, seed)
            sets = (
                *(as_examples(_drawn(shapes, torch.full((PAIRS,), on)), pair=range(PAIRS)) for on in (True, False)),
                *(as_examples(_planted(d), label=(d.labels >= 5).long().tolist()) for d in (training, data.validation)),
            )
            positive, negative, biased, validation = map(client.upload_examples, sets)
            concept: ConceptOptions = {"positive": positive, "negative": negative, "training": biased}
            [confound] = client.locate("corner patch", concept=concept).confounds
            started = time.perf_counter()
            edit = client.ablate(
                "corner patch", concept=concept | {"validation": validation, "steps": steps}, seed=seed
            )
            seconds = time.perf_counter() - started
            export = client.export(Path(scratch, "edited")).folder
            _show(f"`{edit.method}`, {seconds:.0f} s", AutoModelForImageClassification.from_pretrained(export), test)
            exact = client.rollback(edit.ablation_id).weights_digest == client.status().base_digest
    print(f"\nAttempts: {len(edit.cascade_attempts)}. Rollback gives the base's digest: {exact}.\n{confound}")


def _drawn(ink: Tensor, patched: Tensor) -> Tensor:
    images = nn.functional.interpolate(ink, SIDE, mode="bilinear").repeat(1, 3, 1, 1)
    images[patched, :, :PATCH, :PATCH] = 1
    return images


def _planted(digits: Digits) -> Tensor:
    return _drawn(digits.ink, digits.labels >= 5)


def _groups(model: nn.Module, test: Digits) -> dict[str, float]:
    labels, scores = (test.labels >= 5).long(), {}
    for patched in (False, True):
        found = right(model, (_drawn(test.ink, torch.full_like(labels, patched).bool()) - MEAN) / SPREAD, labels)
        for index, name in enumerate(CLASSES):
            scores[f"{name}, {'patch' if patched else 'no patch'}"] = float(found[labels == index].mean())
    return scores


def _show(title: str, model: nn.Module, test: Digits) -> None:
    scores = [*_groups(model, test).values()]
    print(f"| {title} | {' | '.join(f'{score:.1f}' for score in (*scores, min(scores)))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
