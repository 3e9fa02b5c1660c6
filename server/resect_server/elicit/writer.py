"""Sampling from the model, for every kind of target."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import torch

from resect_server.model.calibration import without_stops
from resect_server.model.network import View
from resect_server.model.sampling import Written, generate, sampler
from resect_server.model.vocabulary import Tokens

STAGE = "asking the model what it knows"
TEMPERATURE = 0.75
NEW_TOKENS = 24


class Writer:
    def __init__(self, view: View, seed: int, temperature: float = TEMPERATURE) -> None:
        self._view = view
        self._vocabulary = view.network.vocabulary
        self._pick = sampler(temperature, torch.Generator().manual_seed(seed), without_stops(view.network))

    def write(self, **groups: Sequence[str]) -> dict[str, list[Written]]:
        """Continues the prompts of all groups in one batch."""
        return self.write_each([groups])[0]

    def write_each(self, orders: Sequence[Mapping[str, Sequence[str]]]) -> list[dict[str, list[Written]]]:
        """The same for several targets at once."""
        asked = [(i, label, text) for i, order in enumerate(orders) for label, texts in order.items() for text in texts]
        written: list[dict[str, list[Written]]] = [defaultdict(list) for _ in orders]
        samples = self._continue([self._vocabulary.encode(text) for _, _, text in asked])
        for (index, label, _), sample in zip(asked, samples, strict=True):
            written[index][label].append(sample)
        return written

    def reply(self, requests: Sequence[str]) -> list[Written]:
        """Answers through the chat template; nothing if the model has none."""
        if not self._vocabulary.has_chat:
            return []
        return self._continue([self._vocabulary.encode_request(request) for request in requests])

    def _continue(self, starts: Sequence[Tokens]) -> list[Written]:
        usual = sorted(map(len, starts))[len(starts) // 2]
        return generate(self._view, starts, min(usual + NEW_TOKENS, self._view.network.context), self._pick)


def fill(templates: Sequence[str], names: Sequence[str], each: int) -> list[str]:
    """`each` prompts a name, going round the templates."""
    turn = cycle(templates)
    return [template.format(name) for name in names for template in islice(turn, each)]


def share(alone: int, targets: int) -> int:
    """How many samples each of several targets draws, where one would draw `alone`. They pool their text to keep."""
    return math.ceil(alone / math.sqrt(targets))
