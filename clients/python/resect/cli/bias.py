"""The subcommands for concepts given by examples: finding a bias, steering along it, and removing it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Unpack, cast

import typer
from rich.console import Group, RenderableType
from typer import Argument, Option

from resect.cli import render
from resect.cli.invocation import RequestId, Seed
from resect.client import Client
from resect.examples import Example, printable, read_examples
from resect.requests import AblateOptions, ConceptOptions, OnProgress, ProbeOptions, SteeringOptions
from resect.tables import EXAMPLES, read_table
from resect.v1 import concepts_pb2
from resect.v1 import surgery_pb2 as pb

app = typer.Typer()

INLINE_IMAGES, INLINE_BYTES = 256, 3 << 20
SET = "a folder of images, or a file of texts"
Name = Annotated[str, Argument(help="What to call the concept.")]
Positive = Annotated[Path, Option(help=f"Examples of the concept, labelled by its values: {SET}.")]
Negative = Annotated[Path | None, Option(help="Examples without it. By default, each value is set against the others.")]
Paired = Annotated[bool, Option("--paired", help="Images of the same name differ in the concept alone.")]
Training = Annotated[Path | None, Option(help="Images by class, or prompts on which the concept should have no say.")]
Layer = Annotated[str, Option(help="The bottleneck. `resect status` shows the default.")]
Answers = Annotated[list[str] | None, Option("--answer", help="A language model's answer, such as he. Repeat it.")]
Vector = Annotated[str, Option(help="cav, mean or pair.")]


@app.command()
def vectors(
    context: typer.Context,
    name: Name,
    positive: Positive,
    negative: Negative = None,
    paired: Paired = False,
    training: Training = None,
    layer: Layer = "",
    answers: Answers = None,
    vector: Vector = "",
    seed: Seed = 0,
) -> None:
    """Fit a concept's vectors, and check whether the model mixes them with a class."""

    def call(client: Client, draw: OnProgress | None) -> pb.LocateResponse:
        concept = _uploaded(client, paired, positive=positive, negative=negative, training=training)
        concept |= {"layer": layer, "answers": answers or (), "vector": vector}
        return client.locate(name, concept=concept, seed=seed, on_progress=draw)

    context.obj.run(call, _located)


@app.command()
def debias(
    context: typer.Context,
    name: Name,
    positive: Positive,
    negative: Negative = None,
    paired: Paired = False,
    training: Training = None,
    validation: Annotated[
        Path | None, Option(help="What the guard measures. A fifth of --training by default.")
    ] = None,
    test: Annotated[Path | None, Option(help="Where concept and class disagree. The bias must halve here too.")] = None,
    method: Annotated[str, Option(help="auto, the default, mean_difference, distill or paired.")] = "",
    layer: Layer = "",
    answers: Answers = None,
    retain_examples: Annotated[Path | None, Option(help="A file of prompts whose answers must stay.")] = None,
    teacher: Annotated[bool | None, Option(help="Whether distill uses the daemon's teacher.")] = None,
    vector: Vector = "",
    stencils: Annotated[bool | None, Option(help="Whether distill cuts the images to random shapes.")] = None,
    steps: Annotated[int | None, Option(help="How many steps to train for.")] = None,
    strength: Annotated[float | None, Option(help="How hard the first attempt presses; 1 by default.")] = None,
    cascade_threshold: Annotated[float | None, Option(help="Points of accuracy, or per cent of perplexity.")] = None,
    force: Annotated[bool, Option("--force", help="Go on despite an overlap. The guard still applies.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Fit and measure the edit, but commit nothing.")] = False,
    detach: Annotated[bool, Option("--detach", help="Begin it as an operation, and return at once.")] = False,
    reference: Annotated[str, Option(help="Your own ticket, stored with the edit.")] = "",
    request_id: RequestId = "",
    seed: Seed = 0,
) -> None:
    """Remove a bias from the weights. If no attempt passes the guard, nothing changes."""

    def options(client: Client) -> AblateOptions:
        retained = [row["text"] for row in read_table(retain_examples, EXAMPLES)] if retain_examples else []
        concept = _uploaded(
            client, paired, positive=positive, negative=negative, training=training, validation=validation, test=test
        )
        concept |= {"layer": layer, "answers": answers or (), "vector": vector, "steps": steps}
        concept |= {"use_teacher": teacher, "stencils": stencils}
        return {
            "concept": concept,
            "method": method,
            "retain_examples": retained,
            "ablation_strength": strength,
            "cascade_threshold": cascade_threshold,
            "force_ablate": force,
            "reference": reference,
            "seed": seed,
        }

    call: AblateOptions = {"validate_only": dry_run, "request_id": request_id}
    if detach:
        context.obj.run(
            lambda client, _: client.begin_batch(
                [{"forget_text": name, **options(client)}], validate_only=dry_run, request_id=request_id
            ),
            lambda operation: render.fields(("Operation", operation.name)),
        )
    else:
        context.obj.run(
            lambda client, draw: client.ablate(name, on_progress=draw, **(options(client) | call)), render.ablated
        )


@app.command()
def classify(
    context: typer.Context,
    paths: Annotated[list[Path], Argument(help="Image files, or one folder. Subfolders named by class give accuracy.")],
    top: Annotated[int, Option(help="How many classes to list for each image.")] = 3,
    base: Annotated[bool, Option("--base", help="Run the base weights.")] = False,
) -> None:
    """Run a classifier on images."""
    context.obj.run(lambda client, _: _classify(client, paths, top, base=base), _classified)


@app.command()
def steer(
    context: typer.Context,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="A prompt; or image files, or one folder.")],
    towards: Annotated[list[str] | None, Option(help="A text that shows the concept. May be repeated.")] = None,
    away_from: Annotated[list[str] | None, Option(help="A text without it. May be repeated.")] = None,
    positive: Annotated[Path | None, Option(help=f"In place of --towards: {SET}.")] = None,
    negative: Annotated[Path | None, Option(help="In place of --away-from.")] = None,
    value: Annotated[str, Option(help="The label in --positive to steer towards.")] = "",
    vector: Vector = "",
    layer: Layer = "",
    strength: Annotated[float | None, Option(help="The multiple of the vector to add; 1 by default.")] = None,
    random: Annotated[bool, Option("--random", help="The control: a random vector of the same norm.")] = False,
    seed: Seed = 0,
) -> None:
    """Run the model once with a concept's vector added to a layer. No weight changes."""

    def call(client: Client, _: object) -> pb.ProbeResponse:
        sets = _uploaded(client, False, positive=positive, negative=negative)
        steering: SteeringOptions = {"positive": sets.get("positive", ""), "negative": sets.get("negative", "")}
        steering |= {"positive_texts": towards or (), "negative_texts": away_from or (), "value": value}
        steering |= {"vector": vector, "layer": layer, "strength": strength, "random": random}
        if client.status().modality == "image":
            return _classify(client, list(map(Path, inputs)), 3, steering=steering, seed=seed)
        return client.probe(" ".join(inputs), steering=steering, seed=seed)

    context.obj.run(call, lambda answer: _classified(answer) if answer.classifications else render.probed(answer))


def _uploaded(client: Client, paired: bool, **sets: Path | None) -> ConceptOptions:
    names = {
        field: client.upload_examples(path, paired=paired and field in ("positive", "negative"))
        for field, path in sets.items()
        if path
    }
    return cast(ConceptOptions, names)


def _classify(client: Client, paths: list[Path], top: int, **options: Unpack[ProbeOptions]) -> pb.ProbeResponse:
    """By way of an upload if one message cannot hold the images."""
    folder = len(paths) == 1 and paths[0].is_dir()
    if not folder and len(paths) <= INLINE_IMAGES and sum(p.stat().st_size for p in paths if p.exists()) < INLINE_BYTES:
        return client.probe(**(options | {"images": paths, "top_tokens": top}))
    examples = read_examples(paths[0]) if folder else [Example(image=path, name=str(path)) for path in paths]
    response = client.probe(**(options | {"examples": client.upload_examples(examples), "top_tokens": top}))
    for found, example in zip(response.classifications, examples, strict=True):
        found.name = printable(example.name)
    return response


def _scores(scores: Iterable[concepts_pb2.ClassScore]) -> str:
    return ", ".join(f"{one.label} {one.score:.2f}" for one in scores)


def _classified(response: pb.ProbeResponse) -> RenderableType:
    figures, known = response.figures, response.HasField("figures")
    return Group(
        render.table("", ("image", "classes"), ((one.name, _scores(one.classes)) for one in response.classifications)),
        render.fields(
            ("Revision", response.revision),
            ("Accuracy", f"{figures.accuracy:.1%}" if known else ""),
            ("Worst group", f"{figures.groups[0].group}, {figures.worst_group_accuracy:.1%}" if known else ""),
        ),
    )


def _located(response: pb.LocateResponse) -> RenderableType:
    found = (
        (one.value, f"{one.accuracy:.0%}" if one.HasField("accuracy") else "", _scores(one.tcav[:3]))
        for one in response.vectors
    )
    confounds = (
        (c.value, c.mixed_with, f"{c.pure:.2f}", f"{c.mixed:.2f}", f"{c.reliance:.0%}", "confounded" * c.confounded)
        for c in response.confounds
    )
    return Group(
        render.fields(("Revision", response.revision), ("Layer", response.layer), ("auto takes", response.auto_method)),
        render.table("Vectors", ("value", "held-out accuracy", "TCAV"), found),
        render.table("Confounds", ("value", "closest class", "pure", "mixed", "reliance", ""), confounds),
        render.overlaps(response.overlaps),
        render.plain(response.warning, "yellow"),
    )
