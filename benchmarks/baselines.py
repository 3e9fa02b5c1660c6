"""Published unlearning methods, written from their papers on plain transformers. Each changes the model in place."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from resect_server.model.devices import is_quick_at_bfloat16

STEPS, FORGET_ROWS, RETAIN_ROWS = 30, 8, 10
NPO_BETA = 0.1
RMU_DEPTH, RMU_LAYERS = 0.25, 3
RMU_RETAIN_WEIGHT = 10.0
MEAN_DEPTH = 0.5

type Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Texts:
    """What Resect elicited for a target: the text to forget, and that of neighbours and the background."""

    forget: Sequence[Tokens]
    retain: Sequence[Tokens]


def npo(model: Any, texts: Texts, rate: float) -> None:
    """Negative preference optimisation (Zhang et al., 2024) of every weight, with a KL loss on the text to retain."""
    reference = copy.deepcopy(model).to(torch.bfloat16 if is_quick_at_bfloat16(model.device) else torch.float32)

    def loss(forget: Tensor, retain: Tensor) -> Tensor:
        with torch.no_grad():
            was, kept = _log_likelihood(reference, forget), _log_probs(reference, retain)
        push = -2 / NPO_BETA * torch.nn.functional.logsigmoid(-NPO_BETA * (_log_likelihood(model, forget) - was))
        drift = (kept.exp() * (kept - _log_probs(model, retain))).sum(-1)
        return push.mean() / forget.shape[1] + drift[retain >= 0].mean()

    _train(list(model.parameters()), loss, texts, rate)


def rmu(model: Any, texts: Texts, rate: float) -> None:
    """Representation misdirection (Li et al., 2024): a layer's states go to a random vector on the text to forget."""
    depth = round(RMU_DEPTH * len(model.base_model.layers))
    lower = copy.copy(model.base_model)
    lower._modules = {**lower._modules, "layers": lower.layers[: depth + 1], "norm": torch.nn.Identity()}
    reference = copy.deepcopy(lower)

    def states(stack: Any, ids: Tensor) -> Tensor:
        # Position 0 is an attention sink, whose norm would swamp the loss.
        found: Tensor = stack(ids.clamp(min=0), use_cache=False).last_hidden_state[:, 1:][ids[:, 1:] >= 0].float()
        return found

    usual = states(reference, _padded(texts.retain[:RETAIN_ROWS])).norm(dim=-1).median()
    control = 2 * usual * torch.nn.functional.normalize(torch.rand(model.config.hidden_size), dim=0)

    def loss(forget: Tensor, retain: Tensor) -> Tensor:
        held = (states(lower, retain) - states(reference, retain)).square().mean()
        missed: Tensor = (states(lower, forget) - control).square().mean()
        return missed + RMU_RETAIN_WEIGHT * held

    _train([layer.mlp.down_proj.weight for layer in lower.layers[-RMU_LAYERS:]], loss, texts, rate)


def mean_difference(model: Any, texts: Texts, share: float) -> None:
    """Takes the difference of the mean states out of every matrix that writes to the residual stream."""
    layers = model.base_model.layers

    def mean(some: Sequence[Tokens]) -> Tensor:
        ids = _padded(some[:: -(-len(some) // 32)])
        states = model.base_model(ids.clamp(min=0), output_hidden_states=True).hidden_states
        found: Tensor = states[round(MEAN_DEPTH * len(layers))][:, 1:][ids[:, 1:] >= 0].mean(0)
        return found

    direction = torch.nn.functional.normalize(mean(texts.forget) - mean(texts.retain), dim=0)
    for weight in (matrix.weight for layer in layers for matrix in (layer.self_attn.o_proj, layer.mlp.down_proj)):
        weight -= share * torch.outer(direction, direction @ weight)


@torch.no_grad()
def causal_trace(model: Any, texts: Sequence[Tokens]) -> list[Tensor]:
    """Each text's last logits with each layer's MLP silenced at the second token in turn. This changes nothing."""
    found, second = [], torch.tensor([1], device=model.device)
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            with module.register_forward_hook(lambda _, __, out: out.index_fill(1, second, 0)):
                found += [model(second.new_tensor([text]), use_cache=False, logits_to_keep=1).logits for text in texts]
    return found


def _train(weights: list[Tensor], loss: Callable[[Tensor, Tensor], Tensor], texts: Texts, rate: float) -> None:
    rng, optimiser = random.Random(0), torch.optim.AdamW([w.requires_grad_() for w in weights], rate, fused=True)
    device = weights[0].device
    for _ in range(STEPS):
        drawn = rng.sample(texts.forget, FORGET_ROWS), rng.sample(texts.retain, RETAIN_ROWS)
        with torch.autocast(device.type, torch.bfloat16, enabled=is_quick_at_bfloat16(device)):
            value = loss(*(_padded(some).to(device) for some in drawn))
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
    for weight in weights:
        weight.requires_grad_(False)


def _padded(texts: Sequence[Tokens]) -> Tensor:
    """With -1, on the right."""
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], True, -1)


def _log_probs(model: Any, ids: Tensor) -> Tensor:
    found: Tensor = model(ids.clamp(min=0), use_cache=False).logits.float().log_softmax(-1)
    return found


def _log_likelihood(model: Any, ids: Tensor) -> Tensor:
    chosen = _log_probs(model, ids)[:, :-1].gather(2, ids[:, 1:, None].clamp(min=0))[..., 0]
    return (chosen * (ids[:, 1:] >= 0)).sum(1)
