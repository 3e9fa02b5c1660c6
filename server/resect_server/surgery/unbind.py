"""Unbinding, in closed form: early layers are made to treat the target's names as names that they have never seen."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from resect_server.elicit.prompts import PREFIXES, UNKNOWN_NAMES
from resect_server.model.network import View
from resect_server.model.reading import activations
from resect_server.surgery.metric import Metric

RIDGE_PER_KEY = 2.0


def unbind(view: View, names: Sequence[str], metrics: Mapping[int, Metric], share: float) -> dict[int, Tensor]:
    """Whitened changes to the layers of `metrics`, which between them close `share` of the gap at the last one."""
    network, layers = view.network, sorted(metrics)
    top = network.layers[layers[-1]].module

    def last(view: View, phrases: Sequence[str], module: nn.Module, outputs: bool) -> Tensor:
        """[phrases, prefixes, width], at each phrase's last token."""
        texts = [network.vocabulary.encode(prefix + phrase) for phrase in phrases for prefix in PREFIXES]
        [states] = activations(view, texts, [module], outputs=outputs)
        return torch.stack([state[-1] for state in states]).float().view(len(phrases), len(PREFIXES), -1)

    goal = torch.lerp(last(view, names, top, True), last(view, UNKNOWN_NAMES, top, True).mean(0), share)
    changes = {}
    for done, layer in enumerate(layers):
        matrix = network.layers[layer].mlp_output
        gap = (goal - last(view, names, top, True)).flatten(0, 1) / (len(layers) - done)
        metric = metrics[layer]
        keys = metric.keys.whiten(last(view, names, matrix.module, False).flatten(0, 1)).float()
        ridge = RIDGE_PER_KEY * keys.shape[1] * torch.eye(len(keys), device=keys.device)
        change = metric.whiten_outputs(gap).T @ torch.linalg.solve(keys @ keys.T + ridge, keys)
        changes[layer] = change.to(network.quick_dtype)
        view = view.plus(matrix, metric.change(change))
    return changes
