"""What a model's MLPs usually see and how much their outputs matter: measured once per model, then cached."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from resect_server.errors import StartError
from resect_server.model.moments import Moment, empty_moment
from resect_server.model.network import Network, View
from resect_server.model.openers import OPENERS, REQUESTS
from resect_server.model.packing import batches
from resect_server.model.reading import LOGIT_ROWS, Watch
from resect_server.model.sampling import Written, generate, sampler
from resect_server.model.vocabulary import Tokens
from resect_server.progress import Report

RECIPE = 2
"""Part of the cache's file name. Raise it when this module or the openers would give other figures."""

SAMPLES_PER_OPENER = 6
SAMPLE_TOKENS = 36
WRITING_ROUNDS = 2


@dataclass(frozen=True)
class Calibration:
    """Statistics of the base model on text that it wrote itself. The tensors stay on the CPU.

    key_moments: for each layer, the second moment of the MLP output matrix's inputs, as `moment_from` reads it.
    gradient_moments: that of the gradients at its outputs, under labels drawn from the model, [width, width].
    token_rates: the mean probability of each token, [vocabulary].
    path: its file in the cache.
    """

    texts: list[Tokens]
    key_moments: list[Tensor]
    gradient_moments: list[Tensor]
    token_rates: Tensor
    path: Path

    def path_for(self, name: str, *recipe: object) -> Path:
        """The cache's file for something derived from this. `recipe` is all else that it depends on."""
        return self.path.with_stem(f"{self.path.stem}-{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}")


def calibration_for(base: View, cache: Path, report: Report) -> Calibration:
    path = cache / f"calibration-{RECIPE}-{base.network.checkpoint.digest[:32]}.safetensors"
    stored = cached(path, lambda: _measure(base.roughly(), _write_background(base.roughly(), report), report))
    depth = range(len(base.network.layers))
    return Calibration(
        [tuple(text.tolist()) for text in stored["tokens"].split(stored["lengths"].tolist())],
        [stored[f"keys.{layer}"] for layer in depth],
        [stored[f"gradients.{layer}"] for layer in depth],
        stored["token_rates"],
        path,
    )


def cached(path: Path, measure: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Measures only if no daemon has yet."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            partial = path.with_suffix(".partial")
            save_file(measure(), partial)
            partial.replace(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise StartError(f"the cached calibration {path} is damaged: delete it and start again") from error


def without_stops(network: Network) -> Tensor:
    """A sampler's bias that keeps a text going."""
    bias = torch.zeros(network.vocabulary.size, device=network.device)
    bias[sorted(network.vocabulary.special_ids)] = -torch.inf
    return bias


def _write_background(base: View, report: Report) -> list[Tokens]:
    vocabulary = base.network.vocabulary
    pick = sampler(0.9, torch.Generator().manual_seed(0), without_stops(base.network))
    prompts = [vocabulary.encode(opener) for opener in OPENERS] * (SAMPLES_PER_OPENER // WRITING_ROUNDS)
    texts: list[Written] = []
    for done in range(WRITING_ROUNDS):
        report("writing background text", done / WRITING_ROUNDS)
        texts += generate(base, prompts, SAMPLE_TOKENS, pick)
    if vocabulary.has_chat:
        chats = [vocabulary.encode_request(request) for request in REQUESTS]
        texts += generate(base, chats * 2, min(max(map(len, chats)) + SAMPLE_TOKENS, base.network.context), pick)
    report("writing background text", 1.0)
    return [text.tokens for text in texts]


def _measure(base: View, texts: list[Tokens], report: Report) -> dict[str, Tensor]:
    network = base.network
    generator = torch.Generator().manual_seed(0)
    matrices = [layer.mlp_output for layer in network.layers]
    keys = [empty_moment(m.shape[1], m.device) for m in matrices]
    gradients = [Moment(torch.zeros(m.shape[0], m.shape[0], device=m.device)) for m in matrices]
    rates = torch.zeros(network.vocabulary.size, device=network.device)
    total, done = sum(map(len, texts)), 0
    for batch in batches(texts, network.device, network.backward_tokens, shared=False):
        report("calibrating", done / total)
        watch = Watch(network, range(len(network.layers)))
        hidden = base.run(batch, watch.taps)[0]
        slopes = []
        for states in hidden.detach().split(LOGIT_ROWS):
            log_probs = base.logits(states.requires_grad_()).log_softmax(-1)
            probabilities = log_probs.detach().exp()
            rates += probabilities.sum(0) / total
            draws = torch.rand(len(states), 1, generator=generator).to(network.device)
            labels = torch.searchsorted(probabilities.cumsum(-1), draws).clamp(max=network.vocabulary.size - 1)
            slopes += torch.autograd.grad(log_probs.gather(1, labels).sum(), states)
        for layer, (given, slope) in watch.slopes((hidden * torch.cat(slopes)).sum()).items():
            keys[layer].add(given.float(), 1 / total)
            gradients[layer].add(slope.float(), 1 / total)
        done += len(hidden)
    report("calibrating", 1.0)
    return {
        **{f"keys.{layer}": moment.stored().cpu() for layer, moment in enumerate(keys)},
        **{f"gradients.{layer}": moment.stored().cpu() for layer, moment in enumerate(gradients)},
        "token_rates": rates.cpu(),
        "tokens": torch.tensor([token for text in texts for token in text]),
        "lengths": torch.tensor([len(text) for text in texts]),
    }
