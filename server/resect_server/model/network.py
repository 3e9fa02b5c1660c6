"""The resident model, and views of it with some tensors substituted."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, PreTrainedModel

from resect_server.errors import StartError
from resect_server.model.anatomy import Matrix, dissect, final_steps
from resect_server.model.attention import ATTENTION, packed
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.devices import compute_dtype, is_quick_at_bfloat16, spread
from resect_server.model.packing import BATCH_TOKENS, Batch, batches
from resect_server.model.vocabulary import Vocabulary

LOGIT_TOLERANCE = 0.1
LARGE_PARAMETERS = 10**9
# What one batch's cache or saved activations may take: a share of a large model's weights, and else so many bytes.
ROOM_SHARE, SMALL_ROOM = 0.2, 4 << 30

type Tap = Callable[[Tensor, Tensor], Tensor | None]
"""Sees a module's input and output, each [rows, tokens, width], and may return another output."""


class EnoughLayers(Exception):
    """Raised by a tap to end a pass that needs no later layer."""


class Network:
    """A causal language model on its devices. All that goes into it or comes out is on the first, `device`.

    One that is `like` another is a variant of it, to be measured beside it: it must have its shapes, computes in its
    dtype, and uses its tokenizer.
    """

    def __init__(self, checkpoint: Checkpoint, *devices: torch.device, like: Network | None = None) -> None:
        self.checkpoint, self.devices = checkpoint, devices
        self.device = device = devices[0]
        self.quick_dtype = torch.bfloat16 if is_quick_at_bfloat16(device) else torch.float32
        dtype = compute_dtype((like.checkpoint if like else checkpoint).dtype, device)
        try:
            self.module = _load(checkpoint, torch.device("cpu") if devices[1:] else device, dtype)
            self.layers = dissect(self.module, checkpoint.hashes)
            if devices[1:]:
                spread(self.module, [layer.module for layer in self.layers], devices)
            tokenizer = None if like else AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise StartError(f"cannot load {checkpoint.name} as a causal language model: {error}") from error
        if like and (strange := _shapes(self.module) ^ _shapes(like.module)):
            raise StartError(f"{checkpoint.name} is not the resident model's shape: they differ in {min(strange)[0]}")
        self.matrices = {matrix.key: matrix for layer in self.layers for matrix in layer.matrices}
        self.context: int = self.module.config.max_position_embeddings
        self.head: nn.Linear = self.module.get_output_embeddings()
        self.finish = nn.Sequential(*final_steps(self.module))
        """From any layer's output to final hidden states."""
        parameters = self.module.num_parameters()
        self.is_large = parameters >= LARGE_PARAMETERS
        self._room = int(ROOM_SHARE * parameters * dtype.itemsize) if self.is_large else SMALL_ROOM
        if like:
            self.vocabulary: Vocabulary = like.vocabulary
        else:
            stop = self.module.generation_config.eos_token_id
            self.vocabulary = Vocabulary(tokenizer, self.head.out_features, self.context, stop)  # type: ignore[arg-type]
            self._check_logits()

    @property
    def backward_tokens(self) -> int:
        """How many tokens a batch may hold if gradients are taken through it."""
        width, keys = self.layers[0].mlp_output.shape
        saved = (4 * keys + 12 * width) * len(self.layers) * self.module.dtype.itemsize
        return min(BATCH_TOKENS, self._room // saved)

    @property
    def cached_tokens(self) -> int:
        """How many tokens, over all rows, a key-value cache may hold."""
        config, (width, _) = self.module.config, self.layers[0].mlp_output.shape
        shared = config.num_attention_heads // (getattr(config, "num_key_value_heads", 0) or config.num_attention_heads)
        return int(self._room * shared // (2 * width * len(self.layers) * self.module.dtype.itemsize))

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., width] final hidden states to [..., vocabulary] float32 logits."""
        return self._capped(self.head(hidden).float())

    def candidate_logits(self, hidden: Tensor, candidates: Tensor) -> Tensor:
        """The logits of only some tokens, [n, candidates], from [n, width] states, at next to no cost."""
        logits = (self.head.weight[candidates].float() @ hidden.float()[:, :, None])[:, :, 0]
        return self._capped(logits if self.head.bias is None else logits + self.head.bias[candidates])

    def _capped(self, logits: Tensor) -> Tensor:
        cap = getattr(self.module.config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits

    def install(self, tensors: Mapping[str, Tensor]) -> None:
        """Make these the resident values. Only a commit does."""
        for key, tensor in tensors.items():
            self.matrices[key].module.weight.data = self.matrices[key].placed(tensor)

    def _check_logits(self) -> None:
        """That a packed pass and `logits` give what the model itself does."""
        texts = [self.vocabulary.encode(text) for text in ("The sky is blue.", "The sea is deep and cold.")]
        [batch] = batches(texts, self.device)
        found = self.logits(batch.by_text(View(self).run(batch))[batch.rows.index(0)])
        expected = self.module(torch.tensor(texts[:1], device=self.device)).logits[0].float()
        if (found - expected).norm() > LOGIT_TOLERANCE * expected.norm():
            family = self.module.config.model_type
            raise StartError(f"unsupported model: {family} computes its logits in a way that Resect does not know")


@dataclass(frozen=True)
class View:
    """The network with `tensors` standing in for its own, for one pass at a time.

    `pause` is called before each pass, while the resident weights are in place, so that readers can go in between.
    A `rough` view of float32 weights multiplies in bfloat16 where that is quicker. It suits searching, not measuring.
    Its `taps` take part in every pass.
    """

    network: Network
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    pause: Callable[[], None] = lambda: None
    rough: bool = False
    taps: Sequence[tuple[nn.Module, Tap]] = ()

    def roughly(self) -> View:
        return replace(self, rough=self.network.module.dtype == torch.float32 != self.network.quick_dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._precision():
            return self.network.logits(hidden)

    def substitute(self, tensors: Mapping[str, Tensor]) -> View:
        placed = {key: self.network.matrices[key].placed(tensor) for key, tensor in tensors.items()}
        return replace(self, tensors={**self.tensors, **placed})

    def weight(self, key: str) -> Tensor:
        """A matrix as this view sees it, in its stored layout and on its own device."""
        return self.tensors.get(key, self.network.matrices[key].module.weight)

    def oriented(self, matrix: Matrix) -> Tensor:
        """The same as [out, in], on the first device."""
        return matrix.orient(self.weight(matrix.key)).to(self.network.device)

    def plus(self, matrix: Matrix, change: Tensor) -> View:
        """With an [out, in] change to one matrix."""
        return self.substitute({matrix.key: matrix.orient(self.oriented(matrix) + change)})

    def run(self, batch: Batch, taps: Sequence[tuple[nn.Module, Tap]] = ()) -> Tensor:
        """The [1, tokens, width] final hidden states."""
        return self._pass(batch.ids, batch, taps, {"position_ids": batch.positions, "use_cache": False})

    def step(self, ids: Tensor, cache: Cache) -> Tensor:
        """The [rows, tokens, width] final hidden states of [rows, tokens] ids, which go on from the cache."""
        return self._pass(ids, None, (), {"use_cache": True, "cache": cache})

    def _pass(
        self, ids: Tensor, batch: Batch | None, taps: Sequence[tuple[nn.Module, Tap]], options: dict[str, Any]
    ) -> Tensor:
        self.pause()
        parameters = {self.network.matrices[key].parameter: tensor for key, tensor in self.tensors.items()}
        with ExitStack() as hooks, self._precision():
            hooks.callback(packed.reset, packed.set(batch))
            for module, tap in (*self.taps, *taps):
                hooks.enter_context(module.register_forward_hook(_hook(tap, ids)))
            base = self.network.module.base_model
            hidden: Tensor = torch.func.functional_call(base, parameters, (ids,), options, tie_weights=False)[0]
        return hidden.to(self.network.module.dtype)

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.network.device.type, torch.bfloat16, enabled=self.rough)


def _hook(tap: Tap, ids: Tensor) -> Callable[[nn.Module, tuple[Any, ...], Any], Tensor | None]:
    def hook(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor | None:
        # OPT flattens rows and tokens around its MLP.
        changed = tap(*(side.view(*ids.shape, -1).to(ids.device) for side in (inputs[0], output)))
        return None if changed is None else changed.view(output.shape).to(output.device)

    return hook


def _shapes(model: PreTrainedModel) -> set[tuple[str, torch.Size]]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {(name, parameter.shape) for name, parameter in parameters}


def _load(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    config = checkpoint.load_config()
    if getattr(config, "quantization_config", None):
        raise StartError("unsupported model: its weights are quantised. Edit the full-precision model, then quantise")
    loaded = checkpoint.load_model(AutoModelForCausalLM, dtype=dtype, device_map=device, output_loading_info=True)
    model: PreTrainedModel = loaded[0]
    if missing := loaded[1]["missing_keys"]:
        raise StartError(f"{checkpoint.name} lacks weights, among them {min(missing)}")
    model.set_attn_implementation(ATTENTION)
    model.eval().requires_grad_(False)
    return model
