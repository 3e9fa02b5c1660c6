"""Sets of examples, and a concept as such sets give it."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from resect_server.model.vocabulary import Tokens

PAD = -1
HELD_OUT = 5
"""One example in this many is held out."""


@dataclass(frozen=True)
class Examples:
    """`inputs` are [n, channels, height, width] bytes for images, and [n, longest] padded tokens for texts."""

    inputs: Tensor
    labels: tuple[str, ...]
    groups: tuple[str, ...]
    pairs: tuple[str, ...]

    @classmethod
    def of_texts(cls, texts: Sequence[Tokens]) -> Examples:
        blank = ("",) * len(texts)
        return cls(padded(texts), blank, blank, blank)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Sequence[int]) -> Examples:
        columns = (tuple(column[row] for row in rows) for column in (self.labels, self.groups, self.pairs))
        return Examples(self.inputs[list(rows)], *columns)

    def plus(self, other: Examples) -> Examples:
        if self.inputs.ndim == 2:
            inputs = padded([*unpadded(self.inputs), *unpadded(other.inputs)])
        else:
            inputs = torch.cat([self.inputs, other.inputs])
        return Examples(inputs, self.labels + other.labels, self.groups + other.groups, self.pairs + other.pairs)

    def sample(self, most: int, seed: int) -> Examples:
        """Up to `most`, shared evenly between the labels."""
        shuffled = [random.Random(seed).sample(rows, len(rows)) for rows in rows_by(self.labels).values()]
        ranked = sorted((rank, row) for rows in shuffled for rank, row in enumerate(rows))
        return self.take(sorted(row for _, row in ranked[:most]))

    def split(self, seed: int) -> tuple[Examples, Examples]:
        """Those to fit on and those held out, evenly by label. The examples of a pair stay together."""
        draw, held = random.Random(seed), set[int]()
        pairs = [rows for pair, rows in rows_by(self.pairs).items() if pair]
        loose = [[[row] for row in rows if not self.pairs[row]] for rows in rows_by(self.labels).values()]
        for units in (pairs, *loose):
            held.update(row for rows in draw.sample(units, len(units) // HELD_OUT) for row in rows)
        return self.take([row for row in range(len(self)) if row not in held]), self.take(sorted(held))


@dataclass(frozen=True)
class Concept:
    """Examples labelled by the value that they show. The negative ones have no label."""

    examples: Examples

    @classmethod
    def of(cls, name: str, positive: Examples, negative: Examples | None) -> Concept:
        """A positive example with no label shows the value `name`."""
        named = Examples(positive.inputs, tuple(v or name for v in positive.labels), positive.groups, positive.pairs)
        if negative is None:
            return cls(named)
        return cls(named.plus(Examples(negative.inputs, ("",) * len(negative), negative.groups, negative.pairs)))

    @cached_property
    def values(self) -> dict[str, list[int]]:
        return {value: rows for value, rows in sorted(rows_by(self.examples.labels).items()) if value}

    @cached_property
    def pairs(self) -> list[list[int]]:
        return [rows for pair, rows in rows_by(self.examples.pairs).items() if pair and len(rows) > 1]

    @property
    def sides(self) -> list[list[int]]:
        """What the model should treat alike: the values, or a single value and its absence."""
        sides = list(self.values.values())
        return sides if len(sides) != 1 else [rows for rows in (*sides, self.against(*self.values)) if rows]

    def against(self, value: str) -> list[int]:
        """The negative examples, or with none, those of the other values."""
        labels = self.examples.labels
        return rows_by(labels).get("") or [row for row, label in enumerate(labels) if label != value]

    def split(self, seed: int) -> tuple[Concept, Concept]:
        fitted, held = self.examples.split(seed)
        return Concept(fitted), Concept(held)


def rows_by(keys: Iterable[str]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    return rows


def padded(texts: Sequence[Tokens]) -> Tensor:
    tokens = np.full((len(texts), max(map(len, texts), default=0)), PAD, dtype=np.int32)
    for row, text in zip(tokens, texts, strict=True):
        row[: len(text)] = text
    return torch.from_numpy(tokens)


def unpadded(tokens: Tensor) -> list[Tokens]:
    return [tuple(token for token in row if token != PAD) for row in tokens.tolist()]
