"""What every backend does."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

type Vector = NDArray[np.float32]
"""Of unit length, so that a dot product is a cosine."""

FOREIGN = "@"
"""In the key of another daemon's edit, between its id and that daemon's name."""


@dataclass(frozen=True)
class Match:
    key: str
    similarity: float


@dataclass(frozen=True)
class Record:
    """What a shared memory is told of an edit."""

    key: str
    kind: str
    text: str
    degradation_pct: float


class MemoryUnavailable(Exception):
    """The store did not answer. What it holds is unknown until the next `reset`."""

    @property
    def is_timeout(self) -> bool:
        return isinstance(self.__cause__, TimeoutError)


class OverlapMemory(Protocol):
    name: str

    def reset(self, vectors: Mapping[str, Vector]) -> None:
        """Hold exactly these. It is the first call, and the first after a failure."""

    def add(self, key: str, vector: Vector) -> None:
        """Store a vector, in place of any under that key."""

    def remove(self, key: str) -> None:
        """Drop a key, if it is there."""

    def nearest(self, vector: Vector, count: int) -> list[Match]:
        """Up to `count` matches, most similar first."""

    def check_health(self) -> None:
        """Raise MemoryUnavailable if the store's server does not respond. It is polled, so it must be cheap."""


@runtime_checkable
class SharedMemory(Protocol):
    """A memory through which daemons also learn of each other's edits. Text leaves the machine for it."""

    def share(self, keys: Collection[str], describe: Callable[[str], Record]) -> None:
        """Hold this daemon's records of exactly these edits."""

    def related(self, text: str, count: int) -> list[Record]:
        """Up to `count` records of other daemons, likeliest to bear on the text first."""


def rank(keys: Sequence[str], rows: NDArray[np.float32], vector: Vector, count: int) -> list[Match]:
    """The exact nearest among `rows`, which is [keys, width]."""
    if not keys:
        return []
    similarities = rows @ vector
    best = np.argpartition(-similarities, min(count, len(keys)) - 1)[:count]
    return sorted((Match(keys[row], float(similarities[row])) for row in best), key=lambda m: (-m.similarity, m.key))
