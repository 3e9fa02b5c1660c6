"""Stopwatch and table for the speed benchmarks."""

import time
from collections.abc import Callable
from statistics import median


def seconds(work: Callable[[], object], times: int = 1) -> float:
    """The median."""
    found = []
    for _ in range(times):
        started = time.perf_counter()
        work()
        found.append(time.perf_counter() - started)
    return median(found)


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|", flush=True)


def line(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:.3g}" for cell in cells), "|", flush=True)


def row(work: str, ours: float, baseline: str = "", theirs: float = 0.0) -> None:
    line(work, ours, *((baseline, theirs, f"{theirs / ours:.2g}x") if baseline else ("", "", "")))
