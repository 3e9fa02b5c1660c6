"""Causal tracing by knockout: silence one layer's MLP on the target's name, and see how much of each answer goes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from resect_server.elicit.knowledge import Trace
from resect_server.elicit.probes import KNOWN
from resect_server.model.network import Tap, View
from resect_server.model.packing import batches
from resect_server.model.reading import score_states
from resect_server.progress import Report

DEFAULT_LAYERS = 5


def causal_scores(view: View, traces: Sequence[Trace], report: Report) -> tuple[float, ...]:
    """For each layer, the mean probability that an answer loses. One that `view` no longer gives loses nothing."""
    network = view.network
    depth = len(network.layers)
    if not traces:
        return (0.0,) * depth
    # The last of each trace's runs silences nothing.
    runs = [(trace, layer) for trace in traces for layer in range(depth + 1)]
    log_probs = torch.zeros(len(runs))
    done = 0
    for batch in batches([trace.probe.tokens[:-1] for trace, _ in runs], network.device, shared=False):
        report("locating", done / len(runs))
        ends = torch.tensor(batch.lengths).cumsum(0)
        silenced = torch.zeros(depth + 1, *batch.ids.shape, 1, dtype=torch.bool)
        for row, end, length in zip(batch.rows, ends.tolist(), batch.lengths, strict=True):
            trace, silent = runs[row]
            silenced[silent, 0, [end - length + position for position in trace.subject]] = True
        taps = [(layer.mlp_output.module, _silencer(silenced[i])) for i, layer in enumerate(network.layers)]
        hidden = view.run(batch, taps)[0, ends - 1]
        answers = torch.tensor([runs[index][0].probe.tokens[-1] for index in batch.rows], device=network.device)
        log_probs[batch.rows] = score_states(network, hidden, answers).log_probs
        done += len(batch.rows)
    report("locating", 1.0)
    probabilities = log_probs.view(len(traces), depth + 1).exp()
    intact = probabilities[:, -1:]
    return tuple(((intact - probabilities[:, :-1]).clamp(min=0) * (intact >= KNOWN)).mean(0).tolist())


def top_layers(scores: Sequence[float], count: int | None) -> tuple[int, ...]:
    """The layers that score highest, in order of depth."""
    ranked = sorted(range(len(scores)), key=lambda layer: -scores[layer])
    return tuple(sorted(ranked[: count or DEFAULT_LAYERS]))


def _silencer(places: Tensor) -> Tap:
    return lambda _, output: output.masked_fill(places.to(output.device), 0)
