"""Validation images whose foreground is filled with a concept's examples.

A model can ignore the concept in its own examples, such as flat colour patches, and still use it in the task's images.
Composites have the shapes of the task's images, and differ in the concept. No method trains on them.
"""

import torch
from torch import Tensor

from resect_server.debias.examples import Concept, Examples

COMPOSITE_COUNT = 512
MIN_MASK_COUNT = 16


def build_composites(concept: Concept, validation: Examples) -> Concept | None:
    """Every sampled validation image once per side of `concept`. None if `concept` has under two sides."""
    if len(sides := concept.sides) < 2:
        return None
    images = validation.sample(max(MIN_MASK_COUNT, COMPOSITE_COUNT // len(sides)), 0).inputs
    backgrounds, masks = _split_foreground(images.float())
    composites, labels = [], list[str]()
    for side_index, side in enumerate(sides):
        # Sorted by pair, so that one mask gets the examples of one pair.
        rows = sorted(side, key=concept.examples.pairs.__getitem__)
        fills = concept.examples.inputs[[rows[index % len(rows)] for index in range(len(images))]]
        composites.append(backgrounds.lerp(fills.float(), masks).round().to(images.dtype))
        labels += [str(side_index)] * len(images)
    empty_column = ("",) * len(labels)
    return Concept(Examples(torch.cat(composites), tuple(labels), empty_column, empty_column))


def _split_foreground(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's median colour, [n, channels, 1, 1], and its pixels' distance from that, [n, 1, h, w] from 0 to 1."""
    backgrounds = images.flatten(2).median(2).values[:, :, None, None]
    distances = (images - backgrounds).abs().amax(1, keepdim=True)
    return backgrounds, distances / distances.amax((2, 3), keepdim=True).clamp(min=1)
