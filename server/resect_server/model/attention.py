"""Attention and a key-value cache for Resect's own load: hundreds of short texts at once."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from resect_server.model.packing import Batch

ATTENTION = "resect"
SHORT_TOKENS = 128

packed: ContextVar[Batch | None] = ContextVar("packed", default=None)
"""The batch that the running pass holds, if it is a packed one."""


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """[rows, heads, tokens, width] in, and [rows, tokens, heads, width] out."""
    if (batch := packed.get()) is None:
        return _attend(module, query, key, value, mask, options), None
    texts, longest = batch.grid.shape
    grid, cells = batch.grid.flatten().to(query.device), batch.cells.to(query.device)
    query, key, value = (
        states[0].transpose(0, 1).index_select(0, grid).unflatten(0, (texts, longest)).transpose(1, 2)
        for states in (query, key, value)
    )
    if (window := options.get("sliding_window")) and window < longest:
        mask = torch.ones(1, 1, longest, longest, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    return _attend(module, query, key, value, mask, options).flatten(0, 1).index_select(0, cells)[None], None


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    rows, heads, length, width = query.shape
    cap = options.get("softcap")
    if not cap and (mask is not None or key.shape[2] > SHORT_TOKENS or rows == 1 or not query.is_cpu):
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]
    # Plain batched products. The fused kernel cannot cap scores, and on a CPU it is slow at short texts.
    with torch.autocast(query.device.type, enabled=False):
        scaling = options.get("scaling") or width**-0.5
        scores = (query.float() * scaling).reshape(rows, key.shape[1], -1, width) @ key.float().mT
        scores = torch.tanh(scores / cap) * cap if cap else scores
        if mask is None and length > 1:
            mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=query.device).tril()
        if mask is not None:
            scores = scores + torch.where(mask, 0.0, -torch.inf).repeat(1, 1, heads // key.shape[1], 1)
        mixed: Tensor = (scores.softmax(-1) @ value.float()).view(rows, heads, length, -1)
    return mixed.transpose(1, 2).to(query.dtype, memory_format=torch.contiguous_format)


def _mask(*arguments: Any, **options: Any) -> Tensor | None:
    return None if packed.get() else sdpa_mask(*arguments, **options)


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)


class _ReservedLayer(DynamicLayer):
    """Writes into memory reserved once. Growing by concatenation takes over a quarter of sampling time."""

    def __init__(self, capacity: int, copies: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._capacity = capacity
        self._copies = copies

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        states = (key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(*states)
            self._stores = [s.new_empty(len(self._copies), s.shape[1], self._capacity, s.shape[3]) for s in states]
        for store, state in zip(self._stores, states, strict=True):
            store[:, :, start:end] = state if start else state[self._copies.to(state.device)]
        self.keys, self.values = (store[:, :, :end] for store in self._stores)
        return (self.keys, self.values) if start else states


def reserved_cache(layers: int, capacity: int, copies: Tensor) -> Cache:
    """A cache for `capacity` tokens. The first pass holds distinct prefixes; row i goes on from prefix `copies[i]`."""
    return Cache(layers=[_ReservedLayer(capacity, copies) for _ in range(layers)])
