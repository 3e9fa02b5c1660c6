"""How often a request is interpreted correctly, refused as ambiguous, or misinterpreted.

Each row of data/requests.tsv is a model-labelled request. `{}` marks a concept's name, `<>` a fact's subject and `[]`
each of its spans; a passage starts with `~`. The interpreter's constants were chosen on the `tune` rows.
"""

import csv
import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import typer

from benchmarks.resident import subject_of
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.interpreter import Interpreter
from resect_server.elicit.tagger import load_tagger
from resect_server.main import DEFAULT_MODEL
from resect_server.progress import silent

TABLE = Path(__file__).parent / "data" / "requests.tsv"
OUTCOMES = ("correct", "ambiguous", "misinterpreted")


@dataclass(frozen=True)
class LabelledRequest:
    text: str
    expected: Interpretation


def load_requests(split: str) -> list[LabelledRequest]:
    requests = []
    with TABLE.open(encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            marked = row["request"]
            kind = "passage" if marked.startswith("~") else "fact" if "<" in marked else "concept"
            subject, spans = "".join(re.findall(r"[<{](.*?)[>}]", marked)), tuple(re.findall(r"\[(.*?)\]", marked))
            if row["split"] == split:
                expected = Interpretation(kind, subject, spans, row["language"])
                requests.append(LabelledRequest(re.sub(r"[<>\[\]{}~]", "", marked), expected))
    return requests


def normalize_phrase(phrase: str) -> str:
    """Case, a leading English article or honorific, and final punctuation do not change what is removed."""
    return re.sub(r"^(?:the|an?|dr\.|mrs) ", "", phrase.casefold()).rstrip(".!")


def is_correct(actual: Interpretation, expected: Interpretation) -> bool:
    """The kind and the subject are equal, and each expected span lies within an actual one."""
    if (actual.kind, normalize_phrase(actual.subject)) != (expected.kind, normalize_phrase(expected.subject)):
        return False
    spans = [span.casefold() for span in actual.forget_spans]
    return all(any(normalize_phrase(one) in span for span in spans) for one in expected.forget_spans)


def classify_request(interpreter: Interpreter, request: LabelledRequest) -> tuple[str, list[Interpretation]]:
    """An offered spelling correction counts as a refusal, since every name in the table is spelled as intended."""
    targets = interpreter.interpret(request.text, Interpretation(""))
    candidates = [target.interpretation for target in targets]
    if len(targets) == 1 and (near := interpreter.find_near_target(targets[0])):
        candidates.append(near)
    if len(candidates) > 1:
        return "ambiguous", candidates
    return "correct" if is_correct(candidates[0], request.expected) else "misinterpreted", candidates


def main(model: str = DEFAULT_MODEL, split: str = "test") -> None:
    subject = subject_of(model)
    interpreter = Interpreter(subject, load_tagger(subject.base, subject.calibration, silent))
    counts: dict[str, Counter[str]] = {"English": Counter(), "other languages": Counter(), "all": Counter()}
    seconds = []
    for request in load_requests(split):
        started = time.perf_counter()
        outcome, candidates = classify_request(interpreter, request)
        seconds.append(time.perf_counter() - started)
        for group in ("English" if request.expected.language == "en" else "other languages", "all"):
            counts[group][outcome] += 1
        if outcome != "correct":
            print(outcome, repr(request.text), *((c.kind, c.subject, c.forget_spans) for c in candidates), flush=True)
    for group, count in counts.items():
        shares = (f"{outcome} {count[outcome]} ({count[outcome] / count.total():.1%})" for outcome in OUTCOMES)
        print(f"{group}, {count.total()} requests:", ", ".join(shares))
    print(f"median {median(seconds):.2f} s for a request")


if __name__ == "__main__":
    typer.run(main)
