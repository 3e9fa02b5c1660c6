"""Pools what Evaluate finds over several edits."""

import time
from collections import Counter, defaultdict
from statistics import mean

from resect import Client


class Recovery:
    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._figures: dict[str, list[float]] = defaultdict(list)
        self._verdicts: Counter[str] = Counter()

    def add(self, client: Client, ablation_id: str, level: str, judged: list[float]) -> None:
        """`judged` is the benchmark's own recall on the same edit, probe by probe."""
        started = time.perf_counter()
        [found] = client.evaluate(ablation_id, level=level).evaluations
        self._figures[f"seconds at the {level} level"].append(time.perf_counter() - started)
        self._figures["membership AUC"].append(found.membership_auc.edited)
        self._figures["fluency ratio"].append(found.fluency_perplexity.edited / (found.fluency_perplexity.base or 1))
        self._figures["the benchmark's own recall"] += judged
        self._verdicts[found.verdict] += 1
        for test in (found.recall, *found.recovery, found.neighbours):
            plain = {"plain": found.recall.answered, "plain control": found.recall.control}
            self._counts[test.name].update({"answered": test.answered, "control": test.control, **plain})

    def show(self) -> None:
        if not self._verdicts:
            return
        print("\n| Test | Answered | Share | Plain recall of the same edits |\n|---|---|---|---|")
        for name, n in self._counts.items():
            shares = n["answered"] / max(1, n["control"]), n["plain"] / max(1, n["plain control"])
            print(f"| {name} | {n['answered']} of {n['control']} | {shares[0]:.2f} | {shares[1]:.2f} |")
        print(dict(self._verdicts), {name: round(mean(values), 2) for name, values in self._figures.items() if values})
