"""The Kronecker-factored Fisher metric of one matrix (Martens and Grosse, 2015), in which length is harm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from resect_server.model.moments import Moment, Root, Sketch, SketchRoot

SPARE_DIRECTIONS = 8
POWER_STEPS = 2


@dataclass(frozen=True)
class Metric:
    """Inverse roots of the keys' and the output gradients' second moments.

    A change is `whitened` when half its squared norm estimates the KL, in nats a token, that it causes on usual text.
    """

    keys: Root | SketchRoot
    gradients: Root

    @classmethod
    def of(cls, keys: Moment | Sketch, gradients: Tensor, dtype: torch.dtype = torch.float32) -> Metric:
        return cls(keys.root(dtype), Root.of(gradients, dtype))

    def whiten_outputs(self, outputs: Tensor) -> Tensor:
        """[n, out], what a whitened change must give for the real one to give `outputs`."""
        root = self.gradients.matrix.float()
        whitened: Tensor = torch.linalg.solve_triangular(root, outputs, upper=False, left=False)
        return whitened

    def change(self, whitened: Tensor) -> Tensor:
        """[out, in], in the weights' own coordinates."""
        root = self.gradients.matrix
        return self.keys.restore(root.T @ whitened.to(root.dtype))

    def factors(self, whitened: Tensor, rank: int, share: float = 1.0) -> tuple[Tensor, Tensor]:
        """[out, r] and [r, in]: the fewest components, up to `rank`, that hold `share` of the change's squared norm."""
        whitened, width = whitened.float(), min(rank + SPARE_DIRECTIONS, *whitened.shape)
        basis = torch.randn(len(whitened), width, generator=torch.Generator().manual_seed(0)).to(whitened.device)
        for _ in range(POWER_STEPS):
            basis = torch.linalg.qr(whitened @ (whitened.T @ basis)).Q
        reduced = basis.T @ whitened
        energies, axes = torch.linalg.eigh(reduced @ reduced.T)
        needed = int((energies.flip(0).cumsum(0) < share * whitened.square().sum()).sum()) + 1
        axes = axes[:, -min(rank, needed) :]
        return self.gradients.restore((basis @ axes).T).T, self.keys.restore(axes.T @ reduced)
