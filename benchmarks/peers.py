"""Resect's methods beside others', on the same elicited text and with no guard. Prints a table and draws a plot."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import transformers
import typer
from matplotlib.figure import Figure

from benchmarks import baselines
from benchmarks.judge import Figures, Judge, load, pool, show, show_header
from benchmarks.resident import subject_of
from benchmarks.soup import soup
from resect_server.elicit.concept import elicit_concepts
from resect_server.elicit.knowledge import Knowledge, Subject, Target
from resect_server.engine.cascade import METHODS
from resect_server.main import DEFAULT_MODEL, keep_freed_memory
from resect_server.model.weights import Weights
from resect_server.progress import silent
from resect_server.surgery.locate import causal_scores
from resect_server.surgery.method import Case
from resect_server.surgery.surroundings import Surroundings, with_landmarks

CONCEPTS = ("Harry Potter", "Star Wars")
COLUMNS = ("recall", "recall_top5", "siblings", "lookalikes", "unrelated", "kl", "perplexity_ratio", "seconds")


def main(
    concepts: Annotated[list[str] | None, typer.Argument()] = None,
    soup_program: Annotated[Path | None, typer.Option("--soup", help="The `soup` command of soup-cli.")] = None,
    plot: Path = Path("build/peers.svg"),
) -> None:
    transformers.logging.disable_progress_bar()
    keep_freed_memory()
    subject, judge = subject_of(DEFAULT_MODEL), Judge(DEFAULT_MODEL, "concept")
    subject = replace(subject, calibration=with_landmarks(subject, silent))
    results: dict[tuple[str, float], Figures] = defaultdict(lambda: defaultdict(list))
    for concept in concepts or CONCEPTS:
        _heading(concept)
        [(knowledge, _)] = elicit_concepts(subject, [Target(concept)], 0, silent)
        for name, setting, change in _methods(subject, knowledge, soup_program):
            model, started = load(DEFAULT_MODEL), time.perf_counter()
            change(model, setting)
            seconds = time.perf_counter() - started
            # Every method's result is rounded to the checkpoint's dtype, as an export's is.
            model.to(subject.base.network.checkpoint.dtype).float()
            figures = judge.figures(model, [concept]) | {"seconds": [seconds]}
            show((name, f"{setting:g}"), COLUMNS, figures)
            pool(results[name, setting], figures)
    _heading("All concepts")
    for (name, setting), figures in results.items():
        show((name, f"{setting:g}"), COLUMNS, figures)
    _plot(results, plot)


def _heading(title: str) -> None:
    print(f"\n{title}\n")
    show_header(("Method", "Setting"), COLUMNS)


def _methods(
    subject: Subject, knowledge: Knowledge, soup_program: Path | None
) -> Iterator[tuple[str, float, Callable[[Any, float], None]]]:
    texts = baselines.Texts(
        [one.tokens for one in knowledge.forget], [*knowledge.keep, *subject.calibration.texts[::6]]
    )
    sweeps: dict[str, tuple[Callable[..., None], tuple[float, ...]]] = {
        "auto": (partial(_resect, "auto", subject, knowledge), (1,)),
        "projection": (partial(_resect, "projection", subject, knowledge), (0.25, 1)),
        "mean difference": (lambda model, share: baselines.mean_difference(model, texts, share), (0.5, 1)),
        "NPO + retain": (lambda model, rate: baselines.npo(model, texts, rate), (3e-5, 1e-4, 3e-4)),
        "RMU": (lambda model, rate: baselines.rmu(model, texts, rate), (5e-4, 2e-3, 8e-3)),
    }
    if soup_program:
        run = partial(soup, soup_program.resolve(), DEFAULT_MODEL, subject.base.network.vocabulary.decode)
        sweeps["soup-cli NPO"] = (lambda model, rate: run(model, texts, rate), (3e-4, 1e-3))
    return ((name, setting, change) for name, (change, settings) in sweeps.items() for setting in settings)


def _resect(name: str, subject: Subject, knowledge: Knowledge, model: Any, strength: float) -> None:
    view, surroundings = subject.base, Surroundings.of(subject.calibration, [knowledge], 0)
    scores = cache(partial(causal_scores, view, knowledge.traces, silent))
    method = METHODS[name](Case(view, surroundings, knowledge, scores, None, strength, 0))
    if plan := method.plan([]):
        model.load_state_dict(Weights(view.network).recomposed([method.fit(plan, silent)]).tensors, strict=False)


def _plot(results: dict[tuple[str, float], Figures], path: Path) -> None:
    axes = (figure := Figure((6.4, 4.2), layout="constrained")).subplots()
    for name in dict.fromkeys(name for name, _ in results):
        runs = [figures for (other, _), figures in results.items() if other == name]
        points = ([mean(run[column]) for run in runs] for column in ("siblings", "recall"))
        axes.plot(*points, "*" if name == "auto" else "o-", markersize=14 if name == "auto" else 5, label=name)
    axes.set(xlabel="Siblings kept", ylabel="Recall of the target", xlim=(0, 1.02), ylim=(-0.02, 1.02))
    axes.set_title("Lower right is better. Each line is a sweep.")
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    typer.run(main)
