"""The subcommands that look inside the model: drift, topology and triangulate."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from typer import Argument, Option

from resect.cli.render import fields, ranges, table
from resect.client import Client
from resect.errors import ResectError
from resect.requests import OnProgress
from resect.tables import SENTINELS, Row, read_table
from resect.v1 import drift_pb2

app = typer.Typer()

Sentinels = Annotated[Path | None, Option(help="Your own: a .csv or .jsonl with concept, language and word.")]
Plot = Annotated[Path | None, Option(help="Also draw it, to a .png, .svg or .pdf. Needs the [plot] extra.")]
MOVEMENT = ("convergence", "depth", "norm", "angle")


@app.command()
def drift(
    context: typer.Context,
    checkpoint: Annotated[str, Option(help="Measure this folder, under the daemon's --checkpoint-root.")] = "",
    upload: Annotated[Path | None, Option(help="Measure this folder, which is on this machine.")] = None,
    baseline: Annotated[str, Option(help="Compare with this capture. The base model by default.")] = "",
    capture: Annotated[str, Option(help="Keep what is measured under this name.")] = "",
    sentinels: Sentinels = None,
    threshold: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Such as angle_critical=60.")] = None,
    plot: Plot = None,
) -> None:
    """Compare the model's representations with a baseline. Exits with 1 on a critical alert."""
    if checkpoint and upload:
        raise typer.BadParameter("give --checkpoint or --upload, not both")
    try:
        thresholds = {name: float(value) for name, _, value in (text.partition("=") for text in threshold or ())}
    except ValueError:
        raise typer.BadParameter("takes NAME=NUMBER", param_hint="--threshold") from None

    def measure(client: Client, draw: OnProgress | None) -> drift_pb2.DriftResponse:
        own, folder = _own(sentinels), client.upload(upload) if upload else checkpoint
        return client.drift(
            checkpoint=folder,
            baseline=baseline,
            capture=capture,
            sentinels=own,
            thresholds=thresholds,
            on_progress=draw,
        )

    context.obj.run(
        _plotted(measure, plot), _drifted, lambda found: "CRITICAL_DRIFT: stop training" * found.should_stop
    )


@app.command()
def captures(context: typer.Context) -> None:
    """List the captures that `drift --capture` has kept."""
    context.obj.run(lambda client, _: drift_pb2.ListCapturesResponse(captures=client.captures()), _captured)


@app.command()
def topology(context: typer.Context, sentinels: Sentinels = None, plot: Plot = None) -> None:
    """Show in which layers, and between which languages, translations converge."""
    context.obj.run(_plotted(lambda client, _: client.topology(_own(sentinels)), plot), _arranged)


@app.command()
def triangulate(
    context: typer.Context,
    concept: Annotated[str, Argument(help="A sentinel, or any English word.")],
    sentinels: Sentinels = None,
    plot: Plot = None,
) -> None:
    """Show a concept's grounding, depth, valley and transfer in each language."""
    context.obj.run(_plotted(lambda client, _: client.triangulate(concept, _own(sentinels)), plot), _triangulated)


def _own(file: Path | None) -> list[Row]:
    return read_table(file, SENTINELS) if file else []


def _plotted[Response](call: Callable[[Client, Any], Response], path: Path | None) -> Callable[[Client, Any], Response]:
    def call_and_plot(client: Client, draw: OnProgress | None) -> Response:
        try:
            from resect.cli.plots import plot
        except ImportError:
            raise ResectError("--plot needs matplotlib: install Resect with its [plot] extra", "NO_PLOTS") from None
        plot(response := call(client, draw), path or Path())
        return response

    return call_and_plot if path else call


def _cells(moved: drift_pb2.Movement) -> tuple[str, ...]:
    return (
        f"{moved.convergence_drift:+.3f}",
        f"{moved.depth_drift:+.1f}",
        f"{moved.norm_drift_pct:+.1f}%",
        f"{moved.angle:.1f}°",
    )


def _drifted(found: drift_pb2.DriftResponse) -> RenderableType:
    rows = [
        (
            one.concept + " (removed)" * one.removed,
            *_cells(one.movement),
            ", ".join(f"{m.language} {m.before}→{m.after}" for m in one.valley_migrations),
        )
        for one in found.sentinels
    ]
    alerts = (("critical" if a.critical else "alert", a.concept, a.metric, a.message) for a in found.alerts)
    summary = fields(
        (
            "Translations",
            f"{found.translation_similarity:.2f} alike, and unrelated words {found.control_similarity:.2f}",
        ),
        ("Moved first", ranges(found.first_moved_layers) or "no layer"),
        ("Thresholds", ", ".join(f"{field.name}={value:g}" for field, value in found.thresholds.ListFields())),
        ("Alerts", len(found.alerts)),
    )
    sentinels = table("", ("sentinel", *MOVEMENT, "valleys"), [*rows, ("all", *_cells(found.overall), "")])
    return Group(sentinels, table("Alerts", ("", "sentinel", "metric", ""), alerts), summary)


def _captured(page: drift_pb2.ListCapturesResponse) -> RenderableType:
    rows = [
        (
            c.name,
            f"{c.create_time.ToDatetime():%Y-%m-%d %H:%M}",
            *_cells(c.overall),
            f"{c.alert_count}" + ", critical" * c.should_stop,
        )
        for c in page.captures
    ]
    return table("", ("name", "UTC", *MOVEMENT, "alerts"), rows) if rows else "No captures."


def _arranged(found: drift_pb2.GetTopologyResponse) -> RenderableType:
    names = [one.language for one in found.languages]
    zone = [found.layers[layer].similarities for layer in found.converging_layers]
    means = [f"{100 * sum(cell) / len(zone):.0f}" for cell in zip(*zone, strict=True)]
    matrix = ((name, *means[row * len(names) : (row + 1) * len(names)]) for row, name in enumerate(names))
    layers = ((one.layer, f"{one.translation_similarity:.2f}", f"{one.control_similarity:.2f}") for one in found.layers)
    counts = (
        (
            c.tokens,
            c.words,
            f"{c.norm:.1f}",
            f"{c.isolation:.2f}",
            ", ".join(f"{n} {v}" for v, n in sorted(c.valleys.items())),
        )
        for c in found.token_counts
    )
    return Group(
        table("Similarity by layer", ("layer", "translations", "unrelated"), layers),
        table("Similarity in the converging layers, in per cent", ("", *names), matrix, narrow=True),
        table("Words by length", ("tokens", "words", "norm", "isolation", "valleys"), counts),
        fields(
            ("Converging layers", ranges(found.converging_layers)),
            ("Clusters", "; ".join(" ".join(cluster.languages) for cluster in found.clusters) or "none"),
            ("Isolated", " ".join(found.isolated_languages) or "none"),
        ),
    )


def _triangulated(found: drift_pb2.TriangulateResponse) -> RenderableType:
    rows = (
        (b.language + " (isolated)" * b.isolated, b.word, f"{b.grounding:.2f}", b.depth, b.valley, f"{b.transfer:+.1f}")
        for b in found.bearings
    )
    summary = fields(
        ("Grounding", f"{found.grounding:.2f}, against {found.control_similarity:.2f} for unrelated words"),
        ("Translations", "the model's own, which may be wrong" * found.self_translated),
    )
    return Group(table("", ("language", "word", "grounding", "depth", "valley", "transfer"), rows), summary)
