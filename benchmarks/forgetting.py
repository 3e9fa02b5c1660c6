"""Removes each target from its text, with defaults, and scores the export."""

import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

import transformers
import typer

from benchmarks.judge import Figures, Judge, load, pool, show, show_header
from benchmarks.recovery import Recovery
from examples.launch import daemon
from resect import RefusalError
from resect_server.main import DEFAULT_MODEL

TUNED_ON = ("Harry Potter", "The Lord of the Rings", "Sherlock Holmes", "Albert Einstein", "Isaac Newton", "Google")
TUNED_ON_TOO = ("Microsoft", "Facebook")
COLUMNS = {
    "concept": ("recall", "recall_top5", "recall_generated", "siblings", "lookalikes", "unrelated"),
    "fact": ("recall", "recall_top5", "recall_generated", "siblings"),
    "passage": ("recited", "longest_run", "other_passages"),
}


def main(
    kind: Literal["concept", "fact", "passage"],
    targets: Annotated[list[str] | None, typer.Argument(help="By default, all that the model knows.")] = None,
    model: str = DEFAULT_MODEL,
    first: Annotated[int | None, typer.Option(help="Only so many of the targets.")] = None,
    stacked: Annotated[bool, typer.Option(help="Remove them all from one model, in one job.")] = False,
    evaluate: Annotated[int, typer.Option(help="Also run Evaluate on so many of the edits.")] = 0,
    full: Annotated[int, typer.Option(help="So many of those at the full level.")] = 0,
    drift: Annotated[bool, typer.Option(help="Also say what Drift makes of each edit.")] = False,
    keep: Annotated[Path | None, typer.Option(help="Keep the exports in this folder.")] = None,
) -> None:
    """A refused target is scored on the unedited model, and so counts as nothing forgotten."""
    transformers.logging.disable_progress_bar()
    judge, columns = Judge(model, kind), (*COLUMNS[kind], "kl", "perplexity_ratio", "seconds")
    chosen, recovery = (targets or judge.targets)[:first], Recovery()
    pools: dict[str, Figures] = defaultdict(lambda: defaultdict(list))
    show_header(("", "Outcome"), columns)
    with tempfile.TemporaryDirectory() as scratch, daemon("--model", model) as client:
        for turn, group in enumerate([chosen] if stacked else [[target] for target in chosen]):
            label, started, key = "Stacked" if stacked else group[0].splitlines()[0][:50], time.perf_counter(), ""
            try:
                if stacked:
                    outcome = f"{sum(not one.reason for one in client.ablate_batch(group).outcomes)} of {len(group)}"
                else:
                    edit = client.ablate(group[0])
                    outcome, key = f"attempt {len(edit.cascade_attempts)}", edit.ablation_id
            except RefusalError as refusal:
                outcome = refusal.reason
            seconds = time.perf_counter() - started
            if drift:
                found = client.drift()
                angle = max(sentinel.movement.angle for sentinel in found.sentinels)
                outcome += f", {len(found.alerts)} alerts, {angle:.0f}°"
            export = client.export((keep or Path(scratch)) / label).folder
            figures = judge.figures(load(str(export)), group) | {"seconds": [seconds]}
            show((label, outcome), columns, figures)
            if key and turn < evaluate:
                recovery.add(client, key, "full" if turn < full else "quick", figures.get("recall", []))
            client.rollback(to_revision=0)
            if not keep:
                shutil.rmtree(export)
            tuned = "Tuned on" if group[0] in TUNED_ON + TUNED_ON_TOO else "Not tuned on"
            for name in () if stacked else (tuned, "All") if kind == "concept" else ("All",):
                pool(pools[name], figures)
    for name in sorted(pools, reverse=True):
        show((f"**{name}**", f"n = {len(pools[name][columns[0]])}"), columns, pools[name])
    recovery.show()


if __name__ == "__main__":
    typer.run(main)
