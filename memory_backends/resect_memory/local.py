"""The default backend: exact, and in the daemon's own memory."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from resect_memory.protocol import Match, Vector, rank


class LocalMemory:
    name = "local"

    def __init__(self) -> None:
        self._vectors: dict[str, Vector] = {}
        self._stacked: tuple[list[str], NDArray[np.float32]] | None = None

    def reset(self, vectors: Mapping[str, Vector]) -> None:
        self._vectors = dict(vectors)
        self._stacked = None

    def add(self, key: str, vector: Vector) -> None:
        self._vectors[key] = vector
        self._stacked = None

    def remove(self, key: str) -> None:
        self._vectors.pop(key, None)
        self._stacked = None

    def nearest(self, vector: Vector, count: int) -> list[Match]:
        if self._stacked is None:
            self._stacked = list(self._vectors), np.array(list(self._vectors.values()), dtype=np.float32)
        return rank(*self._stacked, vector, count)

    def check_health(self) -> None:
        """There is no server."""
