"""MapTargets: the forget vectors of the active edits and of a new target, flattened to three dimensions."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from resect_server.elicit.kinship import labels
from resect_server.elicit.vectors import raw_vectors
from resect_server.engine.history import request_of
from resect_server.engine.requests import LocateRequest, Request, Text
from resect_server.engine.resident import Resident
from resect_server.engine.targets import interpret_request
from resect_server.engine.worker import Job
from resect_server.errors import InvalidRequest

AXES = 3
MAX_EDITS = 300
MAX_LANDMARKS = 64
LANDMARK_TOKENS = 48
SHOWN_CHARACTERS = 200


class MapRequest(Request):
    target: LocateRequest | None = None
    landmarks: Annotated[tuple[Text, ...], Field(max_length=MAX_LANDMARKS)] = ()


@dataclass(frozen=True)
class Point:
    role: Literal["target", "edit", "landmark"]
    text: str
    ablation_id: str
    position: tuple[float, ...]
    cosine: float | None


@dataclass(frozen=True)
class Atlas:
    revision: int
    points: tuple[Point, ...]
    variance_shown: float
    edits_left_out: int


def map_targets(resident: Resident, request: MapRequest, job: Job) -> Atlas:
    """New vectors come from `base`: the pristine model's would tell which names belong to a purged target."""
    vocabulary = resident.network.vocabulary
    for index, name in enumerate(request.landmarks):
        if len(vocabulary.fragment(name)) > LANDMARK_TOKENS:
            raise InvalidRequest(f"landmarks.{index}: a landmark may have {LANDMARK_TOKENS} tokens")
    target = request.target and interpret_request(resident, request.target, job)[0]
    names = [*(labels(target)[:1] if target else ()), *request.landmarks]
    fresh = raw_vectors(resident.base(job), names) if names else torch.zeros(0)
    stored = resident.index.by_closeness(resident.indexed, fresh[:1]) if target else resident.indexed[::-1]
    shown = stored[:MAX_EDITS]
    if not (raw := [*fresh, *map(resident.ledger.vector, shown)]):
        return Atlas(resident.revision.number, (), 1.0, 0)

    about: list[tuple[Literal["target", "edit", "landmark"], str, str]] = (
        [("target", target.text, "")] if target else []
    )
    about += [("landmark", name, "") for name in request.landmarks]
    about += [("edit", request_of(resident.ledger.edit(key)).forget_text, key) for key in shown]
    units = resident.space.unit(torch.stack(raw))
    positions, variance_shown = flatten(units)
    cosines = (units @ units[0]).clamp(-1, 1).tolist() if target else [None] * len(units)
    points = tuple(
        Point(role, text[:SHOWN_CHARACTERS], key, tuple(position), cosine)
        for (role, text, key), position, cosine in zip(about, positions.tolist(), cosines, strict=True)
    )
    return Atlas(resident.revision.number, points, variance_shown, len(stored) - len(shown))


def flatten(vectors: Tensor) -> tuple[Tensor, float]:
    """[points, width] vectors as [points, 3] principal components, and the share of their variance that those hold."""
    left, sizes, _ = torch.linalg.svd(vectors.double() - vectors.double().mean(0), full_matrices=False)
    positions = (left * sizes)[:, :AXES]
    # An axis has no sign of its own. Fixing it keeps the picture from flipping between calls.
    positions *= torch.where(positions[0] < 0, -1, 1)
    total = sizes.square().sum().item()
    shown = sizes[:AXES].square().sum().item() / total if total else 1.0
    return torch.nn.functional.pad(positions, (0, AXES - positions.shape[1])), shown
