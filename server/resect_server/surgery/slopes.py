"""Each text's own error and gradient, from one backward pass. Texts do not attend to each other, so they separate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from resect_server.elicit.knowledge import Lesson
from resect_server.model.network import View
from resect_server.model.packing import batches
from resect_server.model.reading import Watch
from resect_server.surgery.metric import Metric

NEGLIGIBLE = 1e-4
EXCLUDED = -1e4


@dataclass(frozen=True)
class Demand:
    """What a step wants of one text.

    With a `margin`, that its unwanted tokens fall so many log-odds below the rest. Without, that it read as recorded.
    It asks for no change where a `spared` token stands.
    """

    lesson: Lesson
    margin: float | None = None
    weight: float = 1.0
    spared: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Slopes:
    """errors: for each demand, the sum of its tokens' errors, [demands]. For text to keep that is twice the KL.
    owners: the demand that each token belongs to, [tokens].
    keys, gradients: for each layer, whitened, [tokens, in] and [tokens, out]. Their outer products add up to the
    gradients of the errors.
    """

    errors: Tensor
    owners: Tensor
    keys: Mapping[int, Tensor]
    gradients: Mapping[int, Tensor]

    def kernel(self) -> Tensor:
        """[demands, demands], the inner products of the errors' gradients."""
        tokens, demands = len(self.owners), len(self.errors)
        products = self.errors.new_zeros(tokens, tokens)
        for layer, keys in self.keys.items():
            products += (keys @ keys.T).mul_(self.gradients[layer] @ self.gradients[layer].T)
        rows = products.new_zeros(demands, tokens).index_add_(0, self.owners, products)
        return products.new_zeros(demands, demands).index_add_(1, self.owners, rows)

    def combined(self, amounts: Tensor) -> dict[int, Tensor]:
        """For each layer, [out, in]: the sum of each demand's gradient times its amount."""
        scales = amounts[self.owners, None]
        return {i: (self.gradients[i] * scales).to(keys.dtype).T @ keys for i, keys in self.keys.items()}


def slopes_of(
    view: View,
    metrics: Mapping[int, Metric],
    demands: Sequence[Demand],
    penalty: Callable[[Tensor], Tensor],
) -> Slopes:
    """`penalty` turns log-odds above the margin into a token's error."""
    network = view.network
    errors = torch.zeros(len(demands), device=network.device)
    keys: dict[int, list[Tensor]] = {layer: [] for layer in metrics}
    gradients: dict[int, list[Tensor]] = {layer: [] for layer in metrics}
    owners, texts = [], [demand.lesson.tokens for demand in demands]
    for batch in batches(texts, network.device, network.backward_tokens, shared=False):
        watch = Watch(network, metrics)
        each = _errors(view, [demands[row] for row in batch.rows], view.run(batch, watch.taps)[0], penalty)
        sums = each.new_zeros(len(batch.rows)).index_add(0, batch.owners, each.detach())
        errors[batch.rows] = sums * (sums > NEGLIGIBLE)
        free = [token not in demands[row].spared for row in batch.rows for token in demands[row].lesson.tokens]
        # Position 0 is an attention sink: its keys are vast, and say nothing of the text.
        used = (
            (sums > NEGLIGIBLE)[batch.owners] & (batch.positions[0] > 0) & batch.ids.new_tensor(free, dtype=torch.bool)
        )
        owners.append(torch.tensor(batch.rows, device=network.device)[batch.owners[used]])
        for layer, (given, slopes) in watch.slopes(each.sum()).items():
            keys[layer].append(given[used])
            gradients[layer].append(slopes[used])
    return Slopes(
        errors,
        torch.cat(owners),
        {layer: metric.keys.whiten(torch.cat(keys.pop(layer))) for layer, metric in metrics.items()},
        {layer: metric.gradients.whiten(torch.cat(gradients.pop(layer))) for layer, metric in metrics.items()},
    )


def _errors(view: View, demands: Sequence[Demand], hidden: Tensor, penalty: Callable[[Tensor], Tensor]) -> Tensor:
    """[tokens], from the demands' final states end to end."""
    lessons = Lesson.join([demand.lesson for demand in demands], hidden.device)
    margins = [torch.nan if d.margin is None else d.margin for d in demands for _ in d.lesson.tokens]
    margin = torch.tensor(margins, device=hidden.device)
    logits = view.network.candidate_logits(hidden, lessons.candidates)
    rest = logits.masked_fill(lessons.unwanted, EXCLUDED)
    odds = logits.masked_fill(~lessons.unwanted, EXCLUDED).logsumexp(1) - rest.logsumexp(1)
    before = lessons.logits.masked_fill(lessons.unwanted, EXCLUDED).log_softmax(-1)
    drift = (before.exp() * (before - rest.log_softmax(-1))).sum(1)
    return torch.where(margin.isnan(), 2 * drift, penalty(odds + margin.nan_to_num()))
