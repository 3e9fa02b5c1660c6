"""Many texts as one row of tokens: no padding, and a prefix that several share is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from resect_server.model.vocabulary import Tokens

BATCH_TOKENS = 1024
GRID_CELLS = 3072


@dataclass(frozen=True)
class Batch:
    """rows: the texts' places in the input.
    ids, positions: [1, tokens].
    grid: [texts, longest], which token stands at each place of each text. Attention alone works in this shape.
    cells: [tokens], a place in the flattened grid where each token stands.
    spelled: the tokens of the texts, end to end.
    """

    rows: list[int]
    lengths: list[int]
    ids: Tensor
    positions: Tensor
    grid: Tensor
    cells: Tensor
    spelled: Tensor

    def by_text(self, values: Tensor) -> tuple[Tensor, ...]:
        """[1, tokens, ...] to a [length, ...] for each text."""
        return tuple(values[0, self.spelled].split(self.lengths))

    @property
    def owners(self) -> Tensor:
        """[tokens], each token's text, counted within the batch. Meaningful only where nothing is shared."""
        return self.cells // self.grid.shape[1]


def batches(
    texts: Sequence[Tokens], device: torch.device, limit: int = BATCH_TOKENS, *, shared: bool = True
) -> Iterator[Batch]:
    """Without `shared`, each text has tokens of its own, and they lie end to end."""
    rows: list[int] = []
    tokens = longest = 0
    for row in sorted(range(len(texts)), key=lambda row: texts[row] if shared else (len(texts[row]),)):
        text = texts[row]
        fresh = len(text) - (count_common_prefix(text, texts[rows[-1]]) if shared and rows else 0)
        if rows and (tokens + fresh > limit or (len(rows) + 1) * max(longest, len(text)) > GRID_CELLS):
            yield _packed(texts, rows, device, shared)
            rows, tokens, longest, fresh = [], 0, 0, len(text)
        rows.append(row)
        tokens, longest = tokens + fresh, max(longest, len(text))
    if rows:
        yield _packed(texts, rows, device, shared)


def _packed(texts: Sequence[Tokens], rows: list[int], device: torch.device, shared: bool) -> Batch:
    lengths = [len(texts[row]) for row in rows]
    longest = max(lengths)
    ids: list[int] = []
    cells: list[int] = []
    lines: list[list[int]] = []
    for line, row in enumerate(rows):
        text = texts[row]
        known = count_common_prefix(text, texts[rows[line - 1]]) if shared and line else 0
        lines.append((lines[-1][:known] if known else []) + list(range(len(ids), len(ids) + len(text) - known)))
        ids += text[known:]
        cells += range(line * longest + known, line * longest + len(text))
    places = torch.tensor(cells, device=device)
    return Batch(
        rows,
        lengths,
        torch.tensor([ids], device=device),
        (places % longest)[None],
        # The filler stands after each text's end, where nothing attends to it.
        torch.tensor([line + line[:1] * (longest - len(line)) for line in lines], device=device),
        places,
        torch.tensor([token for line in lines for token in line], device=device),
    )


def count_common_prefix(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
