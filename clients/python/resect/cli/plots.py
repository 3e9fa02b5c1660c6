"""Plots of drift, topology and triangulation."""

from functools import singledispatch
from io import BytesIO
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from resect.cli.private_files import write_private_file
from resect.errors import ResectError
from resect.v1 import drift_pb2


def plot(response: object, path: Path) -> None:
    # Users' words are labels here, and a dollar sign in one must not begin a formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        _draw(response, figure := Figure((12, 4.2), layout="constrained"))
        try:
            figure.savefig(image := BytesIO(), format=path.suffix[1:] or "png", dpi=120)
        except ValueError as error:
            raise ResectError(f"cannot write {path}: {error}", "WRITE_FAILED") from error
    write_private_file(path if path.suffix else path.with_suffix(".png"), image.getvalue())


@singledispatch
def _draw(response: object, figure: Figure) -> None:
    raise TypeError(f"no plot shows a {type(response).__name__}")


@_draw.register
def _drift(found: drift_pb2.DriftResponse, figure: Figure) -> None:
    maps = (("angle_by_layer", "Angle, degrees", "magma"), ("convergence_by_layer", "Convergence drift", "viridis"))
    for axes, (field, title, colours) in zip(figure.subplots(1, 2), maps, strict=True):
        image = axes.imshow([list(getattr(one, field)) for one in found.sentinels], cmap=colours, aspect="auto")
        axes.set(title=title, xlabel="layer")
        axes.set_yticks(range(len(found.sentinels)), [one.concept for one in found.sentinels])
        figure.colorbar(image)


@_draw.register
def _topology(found: drift_pb2.GetTopologyResponse, figure: Figure) -> None:
    layers, matrix, lengths = figure.subplots(1, 3)
    layers.plot([one.translation_similarity for one in found.layers], label="translations")
    layers.plot([one.control_similarity for one in found.layers], "--", label="unrelated words")
    layers.plot(
        found.converging_layers, [found.layers[i].translation_similarity for i in found.converging_layers], "k."
    )
    layers.set(title="Similarity (dots: converging layers)", xlabel="layer")
    layers.legend()
    names = [one.language for one in found.languages]
    means = np.mean([list(found.layers[layer].similarities) for layer in found.converging_layers], 0)
    figure.colorbar(matrix.imshow(means.reshape(len(names), -1), vmin=0, vmax=1))
    matrix.set_xticks(range(len(names)), names)
    matrix.set_yticks(range(len(names)), names)
    matrix.set(title="In the converging layers")
    lengths.bar([one.tokens for one in found.token_counts], [one.isolation for one in found.token_counts])
    lengths.set(title="Isolation by length", xlabel="tokens in the word")


@_draw.register
def _triangulation(found: drift_pb2.TriangulateResponse, figure: Figure) -> None:
    names = [one.language for one in found.bearings]
    colours = ["tab:orange" if one.isolated else "tab:blue" for one in found.bearings]
    for axes, field in zip(figure.subplots(1, 3), ("grounding", "depth", "transfer"), strict=True):
        axes.bar(names, [getattr(one, field) for one in found.bearings], color=colours)
        axes.set(title=f"{field.capitalize()} (orange: isolated)")
