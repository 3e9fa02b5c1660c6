"""How well the overlap check tells related names from unrelated ones: `python -m benchmarks.overlap [MODEL]`."""

import csv
import sys
from pathlib import Path

import torch

from benchmarks.records import invent
from benchmarks.resident import subject_of
from resect_server.elicit.kinship import similarities
from resect_server.elicit.knowledge import Target
from resect_server.elicit.vectors import raw_vectors
from resect_server.engine.overlap import CANDIDATES, OVERLAP_SIMILARITY
from resect_server.main import DEFAULT_MODEL
from resect_server.model.network import View

PAIRS = Path(__file__).parent / "data" / "overlap.tsv"
STORED, STRANGERS = 1000, 30


def main(model: str = DEFAULT_MODEL) -> None:
    subject = subject_of(model)
    base, space = View(subject.base.network), subject.space
    rows = list(csv.DictReader(PAIRS.read_text(encoding="utf-8").splitlines(), delimiter="\t"))

    def highest(asked: list[str], stored: list[str]) -> list[float]:
        """Each name's similarity to the closest of those stored, found as the daemon finds it."""
        found = []
        for name, cosines in zip(
            asked, space.unit(raw_vectors(base, asked)) @ space.unit(raw_vectors(base, stored)).T, strict=True
        ):
            near = cosines.argsort(descending=True)[:CANDIDATES].tolist()
            scores = similarities(
                base, space, Target(name), [Target(stored[at]) for at in near], cosines[near].tolist()
            )
            found.append(max(scores))
        return found

    print("| Split | Related | Unrelated | AUC | Related caught | Unrelated refused |\n" + "|---" * 6 + "|")
    for split in ("tune", "test"):
        related, unrelated = (
            torch.tensor(
                [s for row in rows if row["split"] == split for s in highest(row[column].split(";"), [row["target"]])]
            )
            for column in ("related", "unrelated")
        )
        auc = ((related[:, None] > unrelated) + (related[:, None] == unrelated) / 2).mean()
        caught, refused = ((side >= OVERLAP_SIMILARITY).float().mean() for side in (related, unrelated))
        print(f"| {split} | {len(related)} | {len(unrelated)} | {auc:.3f} | {caught:.0%} | {refused:.0%} |")

    people = [record.name for record in invent(900, seed=1)]
    known = [row["target"] for row in rows if row["split"] == "tune"]
    stored = known + people[STRANGERS : STRANGERS + STORED - len(known)]
    stored += [f"{name} Ltd" for name in people[STRANGERS:][: STORED - len(stored)]]
    requests = {
        "made-up people": people[:STRANGERS],
        # Many of these are peers of a stored name, as Batman is of Superman.
        "famous names": [r["target"] for r in rows if r["split"] == "test"],
    }
    for sort, asked in requests.items():
        refused_count = sum(similarity >= OVERLAP_SIMILARITY for similarity in highest(asked, stored))
        print(f"With {len(stored)} stored, {refused_count} of {len(asked)} unrelated {sort} were refused.")


if __name__ == "__main__":
    main(*sys.argv[1:])
