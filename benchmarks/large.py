"""Ablate, Probe and Rollback on a GPU, through the SDK, on random weights in the shapes of large models.

Such a model has nothing to forget. So the guard measures as usual but is made to pass, and an Ablate is one attempt.
"""

import gc
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import structlog
import torch
import transformers
import typer
from transformers import AutoModelForCausalLM

from benchmarks import baselines
from benchmarks.shapes import SHAPES, build
from benchmarks.timing import heading, line, row, seconds
from resect import Client
from resect_server.daemon import serving
from resect_server.engine.resident import Settings
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.devices import choose_devices
from resect_server.model.network import View

CONCEPTS = ("Charles Darwin", "Marie Curie", "Mount Everest")
PROMPT, NEW_TOKENS = "The capital of the largest country in the world is", 32
NPO_TOKENS = 30
# Float32 weights, gradients and two moments, and a 16-bit reference, over 16-bit weights.
NPO_MEMORY = 9


def main(
    shapes: Annotated[list[str], typer.Argument(help=f"Some of {', '.join(SHAPES)}, or real models to compare with.")],
    device: str = "auto",
) -> None:
    transformers.logging.disable_progress_bar()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    first = choose_devices(device)[0]
    for shape in shapes:
        heading(shape, "Seconds", "Baseline", "Seconds", "Speed-up")
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            model = str(build(shape, folder / "model", first)) if shape in SHAPES else shape
            checkpoint = Checkpoint(model)
            theirs = _baselines(checkpoint, first)
            _ours(Settings(model, folder / "state", folder / "cache", device=device), checkpoint.weight_bytes, theirs)


def _ours(settings: Settings, weight_bytes: int, theirs: dict[str, tuple[str, float]]) -> None:
    passes, run = list[int](), View._pass

    def counted(view: View, ids: torch.Tensor, *rest: Any) -> torch.Tensor:
        passes.append(ids.numel())
        return run(view, ids, *rest)

    with ExitStack() as stack:
        stack.enter_context(patch("resect_server.evaluation.guard.Verdict.passed", True))
        stack.enter_context(patch("resect_server.engine.ablate.require_knowledge"))
        stack.enter_context(patch("resect_server.engine.ablate.at_risk", return_value=[]))
        stack.enter_context(patch.object(View, "_pass", counted))

        _reset_peak()
        started = time.perf_counter()
        client = stack.enter_context(Client(stack.enter_context(serving(settings, "127.0.0.1:0"))))
        row(f"First start, {_peak(weight_bytes)}", time.perf_counter() - started)
        for concept in CONCEPTS:
            passes.clear()
            _reset_peak()
            took = seconds(partial(client.ablate, concept, force_ablate=True))
            row(f"Ablate, {sum(passes):,} tokens, {_peak(weight_bytes)}", took, *theirs.get("ablate", ()))
        delta = max(path.stat().st_size for path in settings.state_dir.rglob("*.safetensors"))
        line(f"An edit on disk: {delta / weight_bytes:.2%} of the checkpoint", "", "", "", "")
        row("Probe", seconds(partial(client.probe, PROMPT, max_new_tokens=NEW_TOKENS), 3), *theirs["probe"])
        for which, key in zip(("the newest edit", "the next"), client.status().active_ablation_ids[::-1], strict=False):
            row(f"Rollback of {which}", seconds(partial(client.rollback, key)), *theirs["rollback"])


def _baselines(checkpoint: Checkpoint, device: torch.device) -> dict[str, tuple[str, float]]:
    def load(dtype: torch.dtype) -> Any:
        return checkpoint.load_model(AutoModelForCausalLM, dtype=dtype, device_map=device)

    found = {"rollback": ("Reloading", seconds(partial(load, checkpoint.dtype)))}
    ids = torch.randint(1, 1000, (64, NPO_TOKENS))
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    generate = partial(load(checkpoint.dtype).generate, ids[:1, :10].to(device), do_sample=False, pad_token_id=0)
    found["probe"] = "`generate`", seconds(partial(generate, **lengths), 3)
    del generate
    if device.type != "cuda" or NPO_MEMORY * checkpoint.weight_bytes < torch.cuda.mem_get_info(device)[1]:
        _reset_peak()
        texts = [tuple(text) for text in ids.tolist()]
        took = seconds(partial(baselines.npo, load(torch.float32), baselines.Texts(texts, texts), 1e-5))
        found["ablate"] = f"NPO's 30 steps, {_peak(checkpoint.weight_bytes)}", took
    return found


def _reset_peak() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


def _peak(weight_bytes: int) -> str:
    """The most that the first GPU's tensors took, over the weights."""
    return f"peak {torch.cuda.max_memory_allocated() / weight_bytes:.2f}x" if torch.cuda.is_available() else "on a CPU"


if __name__ == "__main__":
    typer.run(main)
