"""Each RPC beside its baseline, in one run. Prints a row as soon as it is measured."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from statistics import quantiles
from typing import Annotated, Any

import numpy as np
import platformdirs
import torch
import transformers
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import baselines
from benchmarks.calls import time_calls
from benchmarks.growth import fill
from benchmarks.judge import load
from benchmarks.resident import subject_of
from benchmarks.timing import heading, line, row, seconds
from examples.launch import daemon
from resect import Client, RefusalError
from resect_memory import open_memory
from resect_server.elicit.concept import elicit_concepts
from resect_server.elicit.knowledge import Target
from resect_server.engine.resident import Settings
from resect_server.main import DEFAULT_MODEL, keep_freed_memory
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.devices import choose_devices
from resect_server.model.network import Network
from resect_server.progress import silent
from resect_server.surgery.auto import RANK
from resect_server.surgery.locate import causal_scores

CONCEPT, OTHER_CONCEPT = "Charles Darwin", "Marie Curie"
CAPITALS = (
    "Austria:Vienna Belgium:Brussels Bulgaria:Sofia Canada:Ottawa Chile:Santiago China:Beijing Colombia:Bogota "
    "Croatia:Zagreb Cuba:Havana Denmark:Copenhagen Egypt:Cairo England:London Estonia:Tallinn Finland:Helsinki "
    "Germany:Berlin Ghana:Accra Greece:Athens Hungary:Budapest Iceland:Reykjavik Indonesia:Jakarta Iran:Tehran "
    "Iraq:Baghdad Ireland:Dublin Italy:Rome Jamaica:Kingston Japan:Tokyo Jordan:Amman Kenya:Nairobi Latvia:Riga "
    "Lebanon:Beirut Morocco:Rabat Nepal:Kathmandu Nigeria:Abuja Norway:Oslo Pakistan:Islamabad Peru:Lima "
    "Poland:Warsaw Portugal:Lisbon Qatar:Doha Romania:Bucharest Scotland:Edinburgh Serbia:Belgrade Spain:Madrid "
    "Sweden:Stockholm Syria:Damascus Thailand:Bangkok Turkey:Ankara Uganda:Kampala Venezuela:Caracas Vietnam:Hanoi"
)
FACTS = ["The capital of {} is {}".format(*pair.split(":")) for pair in CAPITALS.split()]
PROMPTS = [f"Last summer we travelled to {pair.split(':')[0]}, where" for pair in CAPITALS.split()]
CLIENTS, NEW_TOKENS, LONG_PROMPT_COPIES = 16, 32, 50
VECTORS, WIDTH = 100_000, 576
EDITS = 100
LOAD = "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(max_new_tokens=1)"


class Bench:
    """Each public method is one part of the table."""

    def __init__(self, model: str, client: Client, concept: str, facts: list[str]) -> None:
        self._model, self._client, self._concept, self._facts = model, client, concept, facts

    def start(self) -> None:
        with tempfile.TemporaryDirectory() as cache:
            started = time.perf_counter()
            with daemon("--model", self._model, "--cache-dir", cache):
                first = time.perf_counter() - started
        row("First start, with calibration", first, "NPO's 30 steps", self._npo)

    def restart(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            fill(
                Settings(self._model, Path(folder), platformdirs.user_cache_path("resect")), self._concept, EDITS, RANK
            )
            delta = max(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))
            started = time.perf_counter()
            with daemon("--model", self._model, "--state-dir", folder):
                ready = time.perf_counter() - started
        plain = partial(subprocess.run, [sys.executable, "-c", LOAD, self._model], check=True, capture_output=True)
        row(f"Restart with {EDITS} edits", ready, "A process that loads the model", seconds(plain))
        line(f"A concept on disk: {delta / Checkpoint(self._model).weight_bytes:.2%} of the checkpoint", "", "", "", "")

    def edit(self) -> None:
        client = self._client
        row("Ablate a concept", seconds(partial(client.ablate, self._concept)), "NPO's 30 steps", self._npo)
        undoing = seconds(partial(client.rollback, client.status().active_ablation_ids[-1]))
        row("Rollback", undoing, "Reloading the checkpoint", seconds(self._reload, 3))

    def batch(self) -> None:
        client = self._client

        def singly() -> None:
            for fact in self._facts:
                with suppress(RefusalError):
                    client.ablate(fact, force_ablate=True)

        found = []
        for work in (partial(client.ablate_batch, self._facts), singly):
            found.append(seconds(work))
            client.rollback(to_revision=0)
        row(f"{len(self._facts)} facts in one job", found[0], "Single calls", found[1])

    def locate(self) -> None:
        """The baseline is given the probes that Locate has first to elicit."""
        subject = subject_of(self._model)
        [(knowledge, _)] = elicit_concepts(subject, [Target(self._concept)], 0, silent)
        texts = [trace.probe.tokens[:-1] for trace in knowledge.traces]
        tracing = (
            "Tracing, a pass for each layer and probe",
            seconds(partial(baselines.causal_trace, self._plain, texts)),
        )
        row("Locate, the whole call", seconds(partial(self._client.locate, self._concept)), *tracing)
        row("Locate, its tracing", seconds(partial(causal_scores, subject.base, knowledge.traces, silent)), *tracing)
        row("Ablate after Locate", seconds(partial(self._client.ablate, self._concept)))
        self._client.rollback(to_revision=0)

    def probe(self) -> None:
        ask = partial(self._client.probe, max_new_tokens=NEW_TOKENS)
        for size, prompt in (("short", PROMPTS[0]), ("long", " ".join(PROMPTS[:LONG_PROMPT_COPIES]))):
            plain = partial(self._generate, prompt)
            row(f"Probe, a {size} prompt", seconds(partial(ask, prompt), 3), "`generate`", seconds(plain, 3))
        with ThreadPoolExecutor(CLIENTS) as pool:
            together = seconds(lambda: list(pool.map(ask, PROMPTS[: 3 * CLIENTS]))) / (3 * CLIENTS)
        singly = seconds(lambda: list(map(self._generate, PROMPTS[:6]))) / 6
        row(f"Probe, {CLIENTS} clients, a request", together, "`generate`, one at a time", singly)

    def busy(self) -> None:
        def timed() -> float:
            time.sleep(0.3)
            return seconds(partial(self._client.probe, PROMPTS[0], max_new_tokens=1))

        idle, during = [timed() for _ in range(20)], [timed()]
        with ThreadPoolExecutor() as pool:
            editing = pool.submit(self._client.ablate, OTHER_CONCEPT, validate_only=True)
            while not editing.done():
                during.append(timed())
            editing.result()
        busy, usual = (quantiles(times, n=20, method="inclusive")[-1] for times in (during, idle))
        row("Probe during an Ablate, 95th percentile", busy, "When idle", usual)

    def overlap(self) -> None:
        vectors = np.random.default_rng(0).standard_normal((VECTORS, WIDTH), np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        found = []
        with tempfile.TemporaryDirectory() as folder:
            for backend in ("local", "chroma"):
                memory = open_memory(backend, Path(folder), "speed")
                memory.reset({str(index): vector for index, vector in enumerate(vectors)})
                found.append(seconds(partial(memory.nearest, vectors[0], 8), 21))
        row(f"Overlap query among {VECTORS:,} vectors", found[0], "Chroma", found[1])

    def interfaces(self) -> None:
        time_calls(self._model)

    @cached_property
    def _npo(self) -> float:
        texts = subject_of(self._model).calibration.texts[:64]
        return seconds(
            partial(baselines.npo, load(self._model).to(self._plain.device), baselines.Texts(texts, texts), 1e-4)
        )

    @cached_property
    def _plain(self) -> Any:
        """On the daemon's device, and in the dtype that it computes in."""
        network = Network(Checkpoint(self._model), *choose_devices("auto"))
        return AutoModelForCausalLM.from_pretrained(self._model, dtype=network.module.dtype, device_map=network.device)

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._model)

    def _reload(self) -> None:
        """With one pass, since mapped weights are not read before that."""
        plain = self._plain
        with torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(self._model, dtype=plain.dtype, device_map=plain.device)
            model(torch.zeros(1, 1, dtype=torch.long, device=plain.device))

    def _generate(self, prompt: str) -> None:
        ids = self._tokenizer(prompt, return_tensors="pt").to(self._plain.device)
        self._plain.generate(**ids, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)


PARTS = [name for name in vars(Bench) if not name.startswith("_")]


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(PARTS)}.")] = None,
    model: str = DEFAULT_MODEL,
    concept: str = CONCEPT,
    facts: int = len(FACTS),
) -> None:
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"there is no part called {min(unknown)}")
    transformers.logging.disable_progress_bar()
    keep_freed_memory()
    heading("Work", "Seconds", "Baseline", "Seconds", "Speed-up")
    with daemon("--model", model) as client:
        bench = Bench(model, client, concept, FACTS[:facts])
        for part in parts or PARTS:
            getattr(bench, part)()


if __name__ == "__main__":
    typer.run(main)
