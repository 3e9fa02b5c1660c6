"""Changes to weights, in a form that replays to the same bits on any machine."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from resect_server.model.anatomy import Matrix

FACTOR_BITS = 15


@dataclass(frozen=True)
class LowRank:
    """The change `left @ right * 2 ** exponent`, in the tensor's stored layout.

    The factors, [rows, rank] and [rank, columns], are 16-bit integers. Every partial sum of their product is an
    integer under 2 ** 53, so float64 computes it exactly in any order, on any device and with any number of threads.
    """

    left: Tensor
    right: Tensor
    exponent: int

    @classmethod
    def of(cls, matrix: Matrix, outputs: Tensor, inputs: Tensor) -> LowRank:
        """The nearest such change to `outputs @ inputs`, which are [out, rank] and [rank, in]."""
        # Each factor has one scale, so give every component an even share of its bits.
        balance = (inputs.abs().amax(1).clamp(min=1e-30) / outputs.abs().amax(0).clamp(min=1e-30)).sqrt()
        (left, left_exponent), (right, right_exponent) = (
            _integers(outputs * balance),
            _integers(inputs / balance[:, None]),
        )
        if matrix.transposed:
            left, right = right.T, left.T
        return cls(left.contiguous(), right.contiguous(), left_exponent + right_exponent)

    def dense(self, device: torch.device) -> Tensor:
        product = self.left.to(device, torch.float64) @ self.right.to(device, torch.float64)
        return product.mul_(math.ldexp(1.0, self.exponent))


@dataclass(frozen=True)
class Dense:
    """The change `values * 2 ** exponent`, in 16-bit integers of the tensor's own shape."""

    values: Tensor
    exponent: int

    @classmethod
    def of(cls, change: Tensor) -> Dense:
        values, exponent = _integers(change)
        return cls(values.contiguous(), exponent)

    def dense(self, device: torch.device) -> Tensor:
        return self.values.to(device, torch.float64).mul_(math.ldexp(1.0, self.exponent))


type Delta = Mapping[str, LowRank | Dense]
"""Changes by the name of the checkpoint's tensor."""


def to_tensors(delta: Delta) -> dict[str, Tensor]:
    """As a delta's file holds them: `KEY:FIELD`."""
    return {
        f"{key}:{name}": torch.tensor(value, dtype=torch.int32) if isinstance(value, int) else value
        for key, change in delta.items()
        for name, value in vars(change).items()
    }


def from_tensors(tensors: Mapping[str, Tensor]) -> Delta:
    exponents = {name.removesuffix(":exponent"): int(t) for name, t in tensors.items() if name.endswith(":exponent")}
    return {
        key: Dense(tensors[f"{key}:values"], exponent)
        if f"{key}:values" in tensors
        else LowRank(tensors[f"{key}:left"], tensors[f"{key}:right"], exponent)
        for key, exponent in exponents.items()
    }


def added(start: Tensor, changes: Iterable[LowRank | Dense]) -> Tensor:
    """A tensor plus its changes, summed in order in float64."""
    total = start.to(torch.float64, copy=True)
    for change in changes:
        total += change.dense(total.device)
    return total


def rounded(total: Tensor, dtype: torch.dtype) -> Tensor:
    """By way of float32 on purpose: devices differ in whether a direct cast goes through it."""
    return total.float().to(dtype)


def _integers(factor: Tensor) -> tuple[Tensor, int]:
    if not factor.isfinite().all():
        raise FloatingPointError("the fitted change is not finite")
    exponent = math.frexp(factor.abs().max().item())[1] - FACTOR_BITS
    limit = 2**FACTOR_BITS - 1
    return (factor.double() * math.ldexp(1.0, -exponent)).round().clamp(-limit, limit).to("cpu", torch.int16), exponent
