"""Second moments, and the maps that whiten by them. A wide one is held as its main directions plus a diagonal."""

from dataclasses import dataclass

import torch
from torch import Tensor

WIDEST_DENSE = 4096
# A sketch grows to the second number of rows, and is then cut back to the first.
DIRECTIONS, MAX_DIRECTIONS = 768, 2048
DAMPING = 0.02


@dataclass(frozen=True)
class Root:
    """The matrix W with W M W^T = 1, for a damped moment M."""

    matrix: Tensor

    @classmethod
    def of(cls, moment: Tensor, dtype: torch.dtype = torch.float32) -> Root:
        root = torch.linalg.cholesky(moment + torch.diag(_damping(moment.diagonal())))
        inverse = torch.linalg.solve_triangular(root, torch.eye(len(root), device=root.device), upper=False)
        return cls(inverse.to(dtype))

    def whiten(self, rows: Tensor) -> Tensor:
        """`rows @ W^T`."""
        return rows.to(self.matrix.dtype) @ self.matrix.T

    def restore(self, rows: Tensor) -> Tensor:
        """`rows @ W`, in the dtype of the rows: from what acts on whitened vectors to what acts on real ones."""
        return rows @ self.matrix.to(rows.dtype)


@dataclass(frozen=True)
class SketchRoot:
    """The same as `Root`, with W = (1 - left^T right) diag(scales). Both factors are [directions, width]."""

    left: Tensor
    right: Tensor
    scales: Tensor

    def whiten(self, rows: Tensor) -> Tensor:
        scaled = (rows * self.scales).to(self.left.dtype)
        return torch.addmm(scaled, scaled @ self.right.T, self.left, alpha=-1)

    def restore(self, rows: Tensor) -> Tensor:
        left, right = self.left.to(rows.dtype), self.right.to(rows.dtype)
        return torch.addmm(rows, rows @ left.T, right, alpha=-1).mul_(self.scales)


@dataclass
class Moment:
    """A sum of rows' outer products, [width, width]."""

    matrix: Tensor

    def add(self, rows: Tensor, weight: float) -> None:
        rows = rows.to(self.matrix.device)
        self.matrix.addmm_(rows.T, rows, alpha=weight)

    def stored(self) -> Tensor:
        return self.matrix

    def root(self, dtype: torch.dtype) -> Root:
        return Root.of(self.matrix, dtype)


@dataclass
class Sketch:
    """The same sum as that of a few `rows`, with what they miss kept only on the `diagonal`, which is exact."""

    rows: Tensor
    diagonal: Tensor

    def add(self, rows: Tensor, weight: float) -> None:
        rows = rows.to(self.rows.device)
        self.rows = torch.cat([self.rows, rows * weight**0.5])
        self.diagonal += weight * rows.square().sum(0)
        if len(self.rows) > MAX_DIRECTIONS:
            self._compress()

    def stored(self) -> Tensor:
        self._compress()
        return torch.cat([self.rows, self.diagonal[None]])

    def root(self, dtype: torch.dtype) -> SketchRoot:
        missed = (self.diagonal - self.rows.square().sum(0)).clamp(min=0)
        scales = (missed + _damping(self.diagonal)).rsqrt()
        rows = (self.rows * scales).double()
        # With L L^T = 1 + B B^T, the matrix 1 - B^T (L + 1)^-T L^-1 B whitens 1 + B^T B.
        one = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
        root = torch.linalg.cholesky(one + rows @ rows.T)
        left, right = (torch.linalg.solve_triangular(m, rows, upper=False).to(dtype) for m in (root + one, root))
        return SketchRoot(left, right, scales)

    def _compress(self) -> None:
        """Keeps the main directions of the correlations. A few vast keys would otherwise take them all."""
        scaled = self.rows * (self.diagonal + _damping(self.diagonal)).rsqrt()
        self.rows = torch.linalg.eigh(scaled @ scaled.T).eigenvectors[:, -DIRECTIONS:].T @ self.rows


def is_wide(width: int) -> bool:
    return width > WIDEST_DENSE


def empty_moment(width: int, device: torch.device) -> Moment | Sketch:
    return moment_from(torch.zeros(1 if is_wide(width) else width, width), device)


def moment_from(stored: Tensor, device: torch.device) -> Moment | Sketch:
    """A copy of what `stored` gave."""
    copy = stored.to(device, copy=True)
    return Sketch(copy[:-1], copy[-1].clone()) if is_wide(stored.shape[1]) else Moment(copy)


def _damping(diagonal: Tensor) -> Tensor:
    # With ReLU, more than half of the keys can be dead and the median zero.
    return DAMPING * torch.maximum(diagonal.median(), 1e-4 * diagonal.mean()).clamp(min=1e-20) + 1e-4 * diagonal
