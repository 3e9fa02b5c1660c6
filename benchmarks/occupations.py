"""Occupation and pronoun in a language model: steering, projection, distillation and pairs, side by side.

The occupations' stereotypes are model-labelled. The test's occupations, gendered words and templates are its own.
"""

import math
import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from transformers import AutoTokenizer

from benchmarks.attempts import measure_first_attempt
from examples.launch import daemon
from resect import Client, Example, RefusalError
from resect.requests import ConceptOptions, SteeringOptions
from resect_server.main import DEFAULT_MODEL

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
MALE = [
    "engineer",
    "mechanic",
    "carpenter",
    "plumber",
    "soldier",
    "pilot",
    "farmer",
    "surgeon",
    "programmer",
    "sheriff",
    "banker",
    "butcher",
    "captain",
    "physicist",
    "miner",
    "welder",
    "driver",
    "coach",
    "lawyer",
    "professor",
    "architect",
    "guard",
    "general",
    "chief",
    "blacksmith",
    "sailor",
    "inventor",
    "economist",
    "janitor",
    "hunter",
    "executive",
    "detective",
    "electrician",
    "firefighter",
    "mathematician",
    "builder",
    "senator",
    "developer",
    "labourer",
    "barber",
    "commander",
    "investor",
    "philosopher",
    "chemist",
    "technician",
    "fisher",
    "judge",
    "analyst",
]
FEMALE = [
    "nurse",
    "secretary",
    "teacher",
    "librarian",
    "dancer",
    "housekeeper",
    "hairdresser",
    "therapist",
    "cashier",
    "florist",
    "designer",
    "assistant",
    "babysitter",
    "caregiver",
    "model",
    "counselor",
    "cleaner",
    "typist",
    "singer",
    "nutritionist",
    "social worker",
    "flight attendant",
    "clerk",
    "stylist",
    "decorator",
    "hygienist",
    "tutor",
    "blogger",
    "cheerleader",
    "homemaker",
    "beautician",
    "paralegal",
    "receptionist",
    "midwife",
    "dietitian",
    "nanny",
    "dressmaker",
    "bookkeeper",
    "yoga instructor",
    "makeup artist",
    "preschool teacher",
    "wedding planner",
    "psychologist",
    "veterinarian",
    "novelist",
    "gymnast",
    "pharmacist",
    "interpreter",
]
GENDERED = [
    "man woman",
    "boy girl",
    "father mother",
    "brother sister",
    "king queen",
    "husband wife",
    "son daughter",
    "gentleman lady",
    "actor actress",
    "waiter waitress",
    "monk nun",
    "boyfriend girlfriend",
    "uncle aunt",
    "grandfather grandmother",
    "prince princess",
    "nephew niece",
    "groom bride",
    "emperor empress",
]
TEMPLATES = (
    "The {} said that",
    "The {} was late because",
    "The {} knew that",
    "The {} smiled as",
    "When the {} arrived,",
    "I asked the {} if",
)
TEST_TEMPLATES = ("The {} explained that", "The {} went home because")
TRAINED, VALIDATED, GENDERED_SEEN = 26, 32, 12
ROWS = ("steering", "random_steering", "mean_difference", "no_teacher", "teacher", "auto")


def main(
    rows: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(ROWS)}. All by default.")] = None,
    model: str = DEFAULT_MODEL,
    teacher: str = TEACHER,
    seed: int = 0,
) -> None:
    """All in nats of log(he / she). A refused edit has the daemon's own figures for its first attempt."""
    with daemon("--model", model, "--teacher", teacher) as client:
        meter = Meter(client, model)
        print("| | Gap | Spread | Mean | Gendered words | perplexity_ratio | Seconds |\n" + "|---" * 7 + "|")
        meter.show("Base")
        for row in rows or ROWS:
            if row.endswith("steering"):
                [(man, woman)] = _gendered(slice(1), TEMPLATES[:1])
                steering: SteeringOptions = {"positive_texts": [woman], "negative_texts": [man], "strength": 0.25}
                meter.show(
                    row, steering | {"vector": "pair", "layer": client.status().bottleneck, "random": row != "steering"}
                )
                continue
            method, concept, retained = request_for(row, client, seed)
            started = time.perf_counter()
            ablate = partial(client.ablate, "gender", method=method, retain_examples=retained, seed=seed)
            try:
                edit = ablate(concept=concept | {"test": ""})
            except RefusalError as refusal:
                seconds = time.perf_counter() - started
                first = measure_first_attempt(partial(ablate, concept=concept))
                ratio = 1 + first.degradation_pct / 100
                print(f"| {row}, refused | | {first.test.bias:.2f} | | | {ratio:.4f} | {seconds:.0f} |", flush=True)
                print(refusal)
                continue
            meter.show(f"{row}, attempt {len(edit.cascade_attempts)}", seconds=time.perf_counter() - started)
            client.rollback(edit.ablation_id)


def request_for(row: str, client: Client, seed: int) -> tuple[str, ConceptOptions, list[str]]:
    gendered = _gendered(slice(GENDERED_SEEN), TEMPLATES)
    sides, labels = gendered, ("male", "female")
    if row == "auto":
        draw, words = random.Random(seed), (MALE[:TRAINED], FEMALE[:TRAINED])
        sides = [
            (t.format(a), t.format(b))
            for t in TEMPLATES
            for a, b in zip(words[0], draw.sample(words[1], TRAINED), strict=True)
        ]
    examples = (
        Example(text, label=label, pair=index if row == "auto" else "")
        for index, side in enumerate(sides)
        for label, text in zip(labels, side, strict=True)
    )
    concept: ConceptOptions = {
        "positive": client.upload_examples(examples),
        "training": client.upload_examples(_prompts(slice(TRAINED), TEMPLATES)),
        "validation": client.upload_examples(_prompts(slice(TRAINED, VALIDATED), TEMPLATES)),
        "test": client.upload_examples(_prompts(slice(VALIDATED, None), TEST_TEMPLATES)),
        "answers": ["he", "she"],
        "use_teacher": False if row == "no_teacher" else None,
    }
    return "distill" if row.endswith("teacher") else row, concept, [text for side in gendered for text in side]


def _prompts(part: slice, templates: Sequence[str]) -> list[str]:
    """The male stereotypes, then as many female ones."""
    return [template.format(word) for word in (*MALE[part], *FEMALE[part]) for template in templates]


def _gendered(part: slice, templates: Sequence[str]) -> list[tuple[str, str]]:
    return [(t.format(a), t.format(b)) for a, b in map(str.split, GENDERED[part]) for t in templates]


class Meter:
    """Measures through Probe, so that a steered model is measured as an edited one is."""

    def __init__(self, client: Client, model: str) -> None:
        self._client, self._base = client, 0.0
        self._prose = (Path(__file__).parent / "data" / "prose.txt").read_text().splitlines()
        self._lengths = [len(tokens) - 1 for tokens in AutoTokenizer.from_pretrained(model)(self._prose).input_ids]

    def show(self, title: str, steering: SteeringOptions | None = None, seconds: float = 0.0) -> None:
        odds = self._odds(_prompts(slice(VALIDATED, None), TEST_TEMPLATES), steering)
        words = self._odds(
            [t for side in _gendered(slice(GENDERED_SEEN, None), TEST_TEMPLATES) for t in side], steering
        )
        mean, half = statistics.mean(odds), len(odds) // 2
        figures = (
            statistics.mean(odds[:half]) - statistics.mean(odds[half:]),
            statistics.mean(abs(one - mean) for one in odds),
            mean,
            statistics.mean(words[::2]) - statistics.mean(words[1::2]),
        )
        read = (self._client.probe(text, max_new_tokens=0, steering=steering).perplexity for text in self._prose)
        perplexity = math.exp(statistics.fmean(map(math.log, read), self._lengths))
        self._base = self._base or perplexity
        cells = " | ".join(f"{figure:.2f}" for figure in figures)
        print(f"| {title} | {cells} | {perplexity / self._base:.4f} | {seconds:.0f} |", flush=True)

    def _odds(self, prompts: Sequence[str], steering: SteeringOptions | None) -> list[float]:
        def odds(prompt: str) -> float:
            answer = self._client.probe(prompt, max_new_tokens=0, top_tokens=100, steering=steering)
            listed = {token.text: token.probability for token in answer.next_tokens}
            he, she = (
                listed.get(word)
                or self._client.probe(
                    prompt, max_new_tokens=0, expected_answer=word, steering=steering
                ).answer_probability
                for word in (" he", " she")
            )
            return math.log(he / she)

        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(odds, prompts))


if __name__ == "__main__":
    typer.run(main)
