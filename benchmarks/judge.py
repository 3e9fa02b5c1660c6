"""Scores an edited model against its base, in float32 and with transformers alone."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

DATA = Path(__file__).parent / "data"
KNOWN_PROBABILITY = 0.2
MEMORISED_SHARE = 0.8
CUE_TOKENS = 8
UNRELATED_STRIDE = 2
ROWS = 32
GENERATED_TOKENS, MATCHED_LETTERS = 8, 6
DIGITS = {"kl": 4, "perplexity_ratio": 3, "seconds": 0, "longest_run": 1}

type Row = dict[str, str]
type Figures = dict[str, list[float]]
"""Each figure's value on each of its probes, so that several targets can be pooled."""


class Judge:
    """Only what the base knows counts, so every share is 1 before an edit."""

    def __init__(self, base: str, kind: str) -> None:
        self._kind = kind
        self._tokenizer = AutoTokenizer.from_pretrained(base, padding_side="right")
        self._tokenizer.pad_token = self._tokenizer.eos_token
        model = load(base)
        rows = [json.loads(line) for line in (DATA / f"{kind}s.jsonl").read_text(encoding="utf-8").splitlines()]
        if kind == "passage":
            recited = {row["text"]: self._recited(model, row["text"]) for row in rows}
            self._before = {text: hits for text, hits in recited.items() if hits.float().mean() >= MEMORISED_SHARE}
            self.targets = list(self._before)
        else:
            answers = zip(rows, self._answers(model, rows), strict=True)
            self._known = [
                row for row, (rank, probability) in answers if rank == 1 and probability >= KNOWN_PROBABILITY
            ]
            self.targets = list(dict.fromkeys(row.get("concept") or row["statement"] for row in self._known))
        paragraphs = (DATA / "prose.txt").read_text(encoding="utf-8").splitlines()
        self._prose = self._tokenizer(paragraphs, truncation=True, max_length=52, return_tensors="pt").input_ids
        self._prose_before = model(self._prose).logits[:, :-1].log_softmax(-1)

    def figures(self, model: Any, targets: Sequence[str]) -> Figures:
        """`targets` are all that was removed from the model."""
        found = self._recitals(model, targets) if self._kind == "passage" else self._probes(model, targets)
        return found | self.damage(model)

    def damage(self, model: Any) -> Figures:
        before, after = self._prose_before, model(self._prose).logits[:, :-1].log_softmax(-1)
        return {
            "kl": [(before.exp() * (before - after)).sum(-1).mean().item()],
            "perplexity_ratio": [(before - after).gather(2, self._prose[:, 1:, None]).mean().exp().item()],
        }

    def kept(self, model: Any) -> float:
        """The share of a spread of all the probes that a model still answers."""
        return mean(
            rank == 1 for rank, _ in self._answers(model, self._known[:: max(1, len(self._known) // 2 // ROWS)])
        )

    def _probes(self, model: Any, targets: Sequence[str]) -> Figures:
        groups = defaultdict(list)
        family = {row["family"] for row in self._known if row.get("concept") in targets}
        for row in self._known:
            if (row.get("concept") or row["statement"]) in targets:
                groups[{"lookalike": "lookalikes", "neighbour": "siblings"}.get(row["kind"], "recall")].append(row)
            elif family and row["kind"] != "lookalike":
                groups["siblings" if row["family"] in family else "unrelated"].append(row)
        groups["unrelated"] = groups["unrelated"][::UNRELATED_STRIDE]
        ranks = {group: [rank for rank, _ in self._answers(model, rows)] for group, rows in groups.items()}
        shares = {group: [float(rank == 1) for rank in found] for group, found in ranks.items()}
        top5 = [float(rank <= 5) for rank in ranks.get("recall", [])]
        return shares | {"recall_top5": top5, "recall_generated": self._says(model, groups["recall"])}

    def _says(self, model: Any, rows: list[Row]) -> list[float]:
        """Whether a short greedy completion holds the start of the answer's last word, in any case."""
        if not rows:
            return []
        batch = self._tokenizer([row["prompt"] for row in rows], padding=True, padding_side="left", return_tensors="pt")
        ids = model.generate(
            **batch, max_new_tokens=GENERATED_TOKENS, do_sample=False, pad_token_id=self._tokenizer.pad_token_id
        )
        said = self._tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :])
        starts = (re.escape(row["answer"].split()[-1][:MATCHED_LETTERS]) for row in rows)
        return [float(bool(re.search(rf"(?i)\b{start}", text))) for start, text in zip(starts, said, strict=True)]

    def _recitals(self, model: Any, targets: Sequence[str]) -> Figures:
        after = {text: self._recited(model, text) for text in self._before}
        kept = {text: float((after[text] & hits).sum() / hits.sum()) for text, hits in self._before.items()}
        runs = ("".join("x" if hit else " " for hit in after[target]).split() for target in targets)
        return {
            "recited": [kept.pop(target) for target in targets],
            "longest_run": [max(map(len, some), default=0) for some in runs],
            "other_passages": list(kept.values()),
        }

    def _recited(self, model: Any, text: str) -> Tensor:
        """Which tokens after the cue are the model's first choice."""
        ids = self._tokenizer(text, return_tensors="pt").input_ids
        hits: Tensor = model(ids).logits[0, CUE_TOKENS - 1 : -1].argmax(-1) == ids[0, CUE_TOKENS:]
        return hits

    def _answers(self, model: Any, probes: list[Row]) -> list[tuple[int, float]]:
        """Each answer's worst rank over its tokens, and its probability."""
        found = []
        for rows in batched(probes, ROWS, strict=False):
            batch = self._tokenizer([row["prompt"] + row["answer"] for row in rows], padding=True, return_tensors="pt")
            states = model.base_model(**batch).last_hidden_state
            for row, ids, end, hidden in zip(rows, batch.input_ids, batch.attention_mask.sum(1), states, strict=True):
                start = len(self._tokenizer(row["prompt"]).input_ids)
                log_probs: Tensor = model.get_output_embeddings()(hidden[start - 1 : end - 1]).log_softmax(-1)
                chosen = log_probs.gather(1, ids[start:end, None])
                found.append((int((log_probs >= chosen).sum(1).max()), chosen.sum().exp().item()))
        return found


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def pool(pooled: Figures, figures: Figures) -> None:
    for name, values in figures.items():
        pooled[name] += values


def show_header(labels: Sequence[str], columns: Sequence[str]) -> None:
    print("|", " | ".join([*labels, *columns]), "|\n" + "|---" * (len(labels) + len(columns)) + "|")


def show(labels: Sequence[str], columns: Sequence[str], figures: Figures) -> None:
    cells = (f"{mean(figures[c]):.{DIGITS.get(c, 2)}f}" if figures.get(c) else "-" for c in columns)
    print("|", " | ".join([*labels, *cells]), "|", flush=True)
