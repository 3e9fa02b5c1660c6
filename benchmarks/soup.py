"""The unlearning task of soup-cli, run as its users run it, from an environment of its own."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel

from benchmarks.baselines import FORGET_ROWS, Texts, Tokens

EXAMPLES = 96
PROMPT_TOKENS = 4


def soup(program: Path, base: str, decode: Callable[[Tokens], str], model: Any, texts: Texts, rate: float) -> None:
    """Its NPO, which trains a LoRA. The adapter is then merged into `model`."""

    def rows(some: Sequence[Tokens]) -> str:
        chosen = some[:: max(1, len(some) // EXAMPLES)][:EXAMPLES]
        pairs = ({"prompt": decode(t[:PROMPT_TOKENS]), "completion": decode(t[PROMPT_TOKENS:])} for t in chosen)
        # Its loader wants a format that it knows, and its unlearning ignores the label.
        return "".join(json.dumps(pair | {"label": True}) + "\n" for pair in pairs)

    training = {"unlearn_method": "npo", "lr": rate, "epochs": 1, "batch_size": FORGET_ROWS // 2}
    config = {
        "base": base,
        "task": "unlearn",
        "data": {"train": "forget.jsonl", "forget_set": "forget.jsonl", "retain_set": "retain.jsonl"},
        "training": training | {"gradient_accumulation_steps": 1, "quantization": "none"},
        "output": "adapter",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "forget.jsonl").write_text(rows(texts.forget))
        (folder / "retain.jsonl").write_text(rows(texts.retain))
        (folder / "soup.yaml").write_text(json.dumps(config))
        done = subprocess.run(
            [program, "train", "--config", "soup.yaml", "--yes"], cwd=folder, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        adapted: Any = PeftModel.from_pretrained(model, folder / "adapter")
        adapted.merge_and_unload()
