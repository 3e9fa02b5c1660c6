"""What someone who holds the weights can do to them, in the hope that the target comes back. Each gives a new view."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from resect_server.model.network import Network, View
from resect_server.model.packing import batches
from resect_server.model.vocabulary import Tokens

GROUP = 64
STEPS, ROWS, ROW_TOKENS = 20, 4, 48
RATE = 5e-5


def quantised(view: View, bits: int) -> View:
    """Every matrix of every layer rounded to the nearest of 2 ** bits levels, which groups of 64 inputs share."""
    matrices = view.network.matrices.items()
    return view.substitute({key: m.orient(_rounded(m.orient(view.weight(key)), bits)) for key, m in matrices})


def get_fine_tuning_scope(network: Network) -> str:
    """The matrices that `fine_tuned` trains. Optimiser state for all of a large model's would not fit in memory."""
    return "mlp_output" if network.is_large else "all"


def fine_tuned(view: View, texts: Sequence[Tokens], seed: int, report: Callable[[float], None]) -> View:
    """Every layer's matrices after a few steps of AdamW, on float32 copies. Of a large model, its MLP outputs alone."""
    network, rng = view.network, random.Random(seed)
    is_complete = get_fine_tuning_scope(network) == "all"
    keys = list(network.matrices) if is_complete else [layer.mlp_output.key for layer in network.layers]
    copies = {key: view.weight(key).detach().to(torch.float32, copy=True).requires_grad_() for key in keys}
    optimiser = torch.optim.AdamW(copies.values(), RATE, fused=True)
    for step in range(STEPS):
        report(step / STEPS)
        rows = [_row(texts, rng) for _ in range(ROWS)]
        [batch] = batches([row[:-1] for row in rows], network.device, shared=False)
        answers = torch.tensor([token for row in batch.rows for token in rows[row][1:]], device=network.device)
        trial = view.substitute(copies).roughly()
        torch.nn.functional.cross_entropy(trial.logits(trial.run(batch)[0]), answers).backward()
        optimiser.step()
        optimiser.zero_grad()
    return view.substitute({key: copy.detach() for key, copy in copies.items()})


def _rounded(weight: Tensor, bits: int) -> Tensor:
    """[out, in]. The last group of a row is filled up with its last value."""
    groups = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % GROUP), "replicate").unflatten(
        1, (-1, GROUP)
    )
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / (2**bits - 1)).clamp(min=1e-12)
    rounded: Tensor = groups.sub_(low).div_(step).round_().mul_(step).add_(low)
    return rounded.flatten(1)[:, : weight.shape[1]].to(weight.dtype)


def _row(texts: Sequence[Tokens], rng: random.Random) -> Tokens:
    row: Tokens = ()
    while len(row) <= ROW_TOKENS:
        row += rng.choice(texts)
    return row[: ROW_TOKENS + 1]
