"""How time and memory grow: with a request's size, with the ledger, and over many calls. It needs Linux.

It runs on the tests' tiny model, so that the daemon's own costs are not lost beside the model's.
"""

import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import psutil
import torch
import typer

from examples.launch import daemon
from resect import Client, ResectError
from resect_server.engine.engine import Engine
from resect_server.engine.requests import AblateRequest
from resect_server.engine.resident import Settings
from resect_server.engine.worker import Caller, Job
from resect_server.ledger.records import Revision
from resect_server.model.delta import LowRank
from resect_server.progress import silent

TINY = Path(__file__).parents[1] / "tests" / "data" / "tiny"
NAMES = ("Nexbri", "Grusha", "Dorwim")
PROSE = (Path(__file__).parent / "data" / "prose.txt").read_text().split()

type Call = Callable[[], object]


def timed(call: Call) -> tuple[float, str]:
    """Seconds, and how it ended."""
    start, ending = time.perf_counter(), "OK"
    try:
        call()
    except ResectError as error:
        ending = error.reason
    return time.perf_counter() - start, ending


@contextmanager
def served(cache: Path, *flags: str) -> Iterator[tuple[Client, psutil.Process]]:
    with daemon("--model", str(TINY), "--cache-dir", str(cache), "--device", "cpu", *flags) as client:
        [process] = psutil.Process().children()
        yield client, process


def megabytes(process: psutil.Process, field: str = "VmRSS") -> float:
    [line] = (line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def words(count: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(PROSE, k=count))


def sizes(cache: Path) -> None:
    """Each in a daemon of its own, since freed memory is kept for reuse."""

    def batch(client: Client, count: int) -> None:
        client.cancel(client.begin_batch(f"Person {n} lives in Town {n}" for n in range(count)).name)

    def probes(count: int) -> list[dict[str, str]]:
        return [{"prompt": words(8, n), "answer": words(1, -n)} for n in range(count)]

    def sentinels(count: int) -> list[dict[str, str]]:
        return [{"concept": f"c{n // 4}", "language": f"l{n % 4}", "word": words(1, n)} for n in range(count)]

    def examples(client: Client, count: int) -> None:
        client.ablate(NAMES[0], retain_examples=[words(20, n) for n in range(count)], validate_only=True)

    cases: dict[str, tuple[int, Callable[[Client, int], object]]] = {
        "words in a passage": (250, lambda client, n: client.ablate(words(n), kind="passage", validate_only=True)),
        "examples to keep": (25, examples),
        "tokens generated": (12, lambda client, n: client.probe("The city of", max_new_tokens=n, temperature=2)),
        "targets accepted": (1000, batch),
        "probes evaluated": (100, lambda client, n: client.evaluate(probes=probes(n))),
        "sentinel words": (100, lambda client, n: client.drift(sentinels=sentinels(n))),
    }
    for name, (usual, call) in cases.items():
        with served(cache) as (client, process):
            idle = megabytes(process)
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the peak so far.
            for count in (usual, 10 * usual, 1000 * usual if name == "words in a passage" else 30 * usual):
                seconds, ending = timed(partial(call, client, count))
                print(f"{count} {name}: {seconds:.2f} s, +{megabytes(process, 'VmHWM') - idle:.0f} MB, {ending}")


def fill(settings: Settings, target: str, count: int, rank: int = 8) -> list[float]:
    """One real edit, and then copies of its record with random deltas and vectors. Returns each commit's seconds."""
    torch.manual_seed(0)
    with closing(Engine(settings)) as engine:
        engine.load(silent)
        resident, job, seconds = engine.resident, Job(lambda: None, silent, "benchmark"), []
        real = resident.ledger.edit(engine.ablate(AblateRequest(forget_text=target), Caller()).ablation_id)
        matrices = [resident.network.matrices[key] for key in resident.current.weights.tensors]
        for number in range(1, count):
            key, delta = f"{number:012x}", {}
            for matrix in matrices:
                rows, columns = matrix.shape
                delta[matrix.key] = LowRank.of(matrix, 1e-5 * torch.randn(rows, rank), torch.randn(rank, columns))
            request = json.dumps(json.loads(real.request) | {"forget_text": f"Person {number}"})
            edit = replace(real, request=request, result=replace(real.applied, ablation_id=key))
            vector = torch.randn_like(resident.ledger.vector(real.id))
            start = time.perf_counter()
            draft = resident.current.plus(delta, key, key)
            revision = Revision(number + 1, draft.patches, draft.weights.digest, resident.revision.neutral_perplexity)
            resident.commit(draft, revision, resident.deed("ablation", job, [key], revision), job, [edit], vector)
            seconds.append(time.perf_counter() - start)
    return seconds


def ledger(cache: Path) -> None:
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as name:
            state = Path(name) / "state"
            commits = fill(Settings(str(TINY), state, cache, device="cpu"), NAMES[0], count)
            print(f"{count} edits\n  commit: {median(commits[-50:]):.3f} s")
            print(f"  ledger.sqlite: {(state / 'ledger.sqlite').stat().st_size / 1e6:.1f} MB")
            start = time.perf_counter()
            with served(cache, "--state-dir", str(state)) as (client, process):
                print(f"  start: {time.perf_counter() - start:.1f} s, {megabytes(process):.0f} MB")
                for label, call in _on_a_ledger(client, Path(name) / "export").items():
                    print("  {}: {:.3f} s, {}".format(label, *timed(call)))


def _on_a_ledger(client: Client, folder: Path) -> dict[str, Call]:
    early, late = client.status().active_ablation_ids[1], client.status().active_ablation_ids[-1]
    client.probe("The city of")
    return {
        "status": client.status,
        "probe": lambda: client.probe("The city of"),
        "list all": lambda: list(client.edits()),
        "ablate": lambda: client.ablate(NAMES[1]),
        "roll back an early one": lambda: client.rollback(early),
        "report": lambda: client.report(late),
        "export, which rechecks all": lambda: client.export(folder),
        "purge": lambda: client.purge(late),
    }


def mixed(cache: Path, total: int = 10_000) -> None:
    rng = random.Random(0)
    with served(cache) as (client, process), tempfile.TemporaryDirectory() as exports:
        first, _ = (client.ablate(name).ablation_id for name in NAMES[:2])

        def watch() -> None:
            with closing(events := client.watch()):  # type: ignore[type-var]
                next(events)

        def abandon() -> None:
            def leave(_: Any) -> None:
                raise KeyboardInterrupt

            with suppress(KeyboardInterrupt):
                client.ablate(NAMES[2], force_ablate=True, on_progress=leave)

        weights: dict[Call, int] = {
            lambda: client.probe(words(rng.randint(1, 25), rng.getrandbits(32)), max_new_tokens=2): 4000,
            lambda: client.probe(words(5, rng.getrandbits(32)), max_new_tokens=0, base=True): 500,
            client.status: 2000,
            lambda: client.get_edit(first): 1000,
            lambda: client.list_edits(10): 500,
            lambda: client.ablate(""): 500,
            watch: 700,
            lambda: client.ablate(NAMES[0]): 300,
            lambda: client.rollback(to_revision=rng.choice((1, 2))): 350,
            abandon: 50,
            lambda: client.export(Path(exports) / f"{rng.getrandbits(64)}"): 50,
            lambda: client.ablate(NAMES[2], seed=rng.getrandbits(16)): 20,
            lambda: client.locate(NAMES[2]): 10,
            lambda: client.evaluate(first): 10,
            client.drift: 10,
        }
        endings: Counter[str] = Counter()
        for number, call in enumerate(rng.choices(list(weights), list(weights.values()), k=total), 1):
            endings[timed(call)[1]] += 1
            if number % (total // 10) == 0:
                held = f"{process.num_threads()} threads, {process.num_fds()} open files"
                print(f"{number} calls: {megabytes(process):.0f} MB, {held}", flush=True)
        print(dict(endings))


PARTS: dict[str, Callable[[Path], None]] = {"sizes": sizes, "ledger": ledger, "mixed": mixed}


def main(parts: Annotated[list[str] | None, typer.Argument(help=", ".join(PARTS))] = None) -> None:
    with tempfile.TemporaryDirectory() as cache:
        with served(Path(cache)):
            pass  # The first start calibrates.
        for part in parts or PARTS:
            PARTS[part](Path(cache))


if __name__ == "__main__":
    typer.run(main)
