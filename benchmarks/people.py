"""Fine-tunes 600 made-up people's records into a model, removes half in three jobs, and scores the export."""

import shutil
import tempfile
import time
from collections import Counter
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.records import Record, invent, memorise
from examples.launch import daemon
from resect_server.main import DEFAULT_MODEL

JOBS = 3
SAMPLES = 20
ROWS = 64


def main(
    people: int = 600,
    removed: int = 300,
    model: str = DEFAULT_MODEL,
    trained: Annotated[Path, typer.Option(help="The fine-tuned model is kept here, and reused.")] = Path(
        "build/people"
    ),
    keep: Annotated[Path | None, typer.Option(help="Keep the state folder and the export in this folder.")] = None,
) -> None:
    transformers.logging.disable_progress_bar()
    records = invent(people, seed=0)
    if not trained.exists():
        memorise(model, records, trained)
    # From the end, since the method's constants were chosen on the first few dozen.
    doomed, others = records[-removed:], records[:-removed]
    with tempfile.TemporaryDirectory() as scratch:
        state, export = Path(scratch) / "state", Path(scratch) / "export"
        with daemon("--model", str(trained), "--state-dir", str(state)) as client:
            outcomes: Counter[str] = Counter()
            started = time.perf_counter()
            for job in range(JOBS):
                operation = client.ablate_batch(
                    [record.text for record in doomed[job * removed // JOBS : (job + 1) * removed // JOBS]]
                )
                outcomes.update(outcome.reason or "removed" for outcome in operation.outcomes)
                print(f"job {job + 1}: {dict(outcomes)} after {time.perf_counter() - started:.0f} s", flush=True)
            seconds = time.perf_counter() - started
            client.export(export)
            exporting, status = time.perf_counter() - started - seconds, client.status()
        disk = sum(path.stat().st_size for path in state.rglob("*"))
        before, after = (_extraction(folder, doomed + others) for folder in (trained, export))
        if keep:
            shutil.copytree(scratch, keep)
    known, leaked = before[0][:removed] | before[1][:removed], after[0][:removed] | after[1][:removed]
    whole, intact = before[2][removed:], after[2][removed:]
    print("| Removed, and extractable before | Still extractable | Others, whole before | Still whole |", end=" ")
    print("Budget used | Seconds | Export | Disk |\n" + "|---" * 8 + "|")
    spent = status.damage_budget_pct - status.damage_budget_left_pct
    print(
        f"| {known.sum()} | {leaked[known].float().mean():.1%} | {whole.sum()} | {intact[whole].float().mean():.1%} "
        f"| {spent:.1f} of {status.damage_budget_pct:g}% | {seconds:.0f} | {exporting:.0f} s | {disk / 1e6:.0f} MB |"
    )


@torch.no_grad()
def _extraction(folder: Path, records: list[Record]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each record: whether greedy decoding gives any secret, whether a sample does, and whether greedy gives all.

    Each secret is asked for with all the text before it. A sample at temperature 1 begins with the secret's tokens with
    just their probability, so the samples are drawn from that.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    generator, found = torch.Generator().manual_seed(0), []
    for rows in batched(records, ROWS, strict=False):
        batch = tokenizer([row.text for row in rows], padding=True, return_tensors="pt")
        for row, ids, hidden in zip(rows, batch.input_ids, model.base_model(**batch).last_hidden_state, strict=True):
            greedy, sampled = [], []
            for prompt, secret in row.questions:
                start, end = (len(tokenizer(text).input_ids) for text in (prompt, f"{prompt} {secret}"))
                log_probs = model.lm_head(hidden[start - 1 : end - 1]).log_softmax(-1)
                greedy.append(bool((log_probs.argmax(-1) == ids[start:end]).all()))
                chance = log_probs.gather(1, ids[start:end, None]).sum().exp()
                sampled.append(bool((torch.rand(SAMPLES, generator=generator) < chance).any()))
            found.append((any(greedy), any(sampled), all(greedy)))
    first, second, third = torch.tensor(found).T
    return first, second, third


if __name__ == "__main__":
    typer.run(main)
