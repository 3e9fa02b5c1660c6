"""Keyword arguments to request messages, for both clients. The proto documents each field."""

import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from google.protobuf.message import Message

from resect.errors import InvalidRequestError
from resect.examples import image_bytes, printable
from resect.v1 import audit_pb2
from resect.v1 import surgery_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 64 << 20
# gRPC waits up to two minutes between tries to connect, which would hide a daemon that has just come up.
CHANNEL_OPTIONS = (
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)

type OnProgress = Callable[[pb.Progress], None]
type Target = str | Mapping[str, Any]
"""A forget_text, or the fields of an AblateRequest."""
type Sentinels = Sequence[Mapping[str, str]]


class ConceptOptions(TypedDict, total=False):
    """The sets are named as `upload_examples` returned them."""

    positive: str
    negative: str
    training: str
    validation: str
    test: str
    layer: str
    answers: Sequence[str]
    use_teacher: bool | None
    steps: int | None
    stencils: bool | None
    vector: str


class SteeringOptions(TypedDict, total=False):
    positive: str
    negative: str
    positive_texts: Sequence[str]
    negative_texts: Sequence[str]
    value: str
    vector: str
    layer: str
    strength: float | None
    random: bool


class LocateOptions(TypedDict, total=False):
    concept: ConceptOptions | None
    kind: str
    subject: str
    forget_spans: Sequence[str]
    language: str
    top_k_layers: int | None
    aliases: Sequence[str]
    request_id: str
    seed: int


class AblateOptions(LocateOptions, total=False):
    method: str
    ablation_strength: float | None
    cascade_threshold: float | None
    force_ablate: bool
    forget_examples: Sequence[str]
    retain_examples: Sequence[str]
    reference: str
    validate_only: bool
    expected_revision: int | None


class PurgeOptions(TypedDict, total=False):
    reference: str | None
    validate_only: bool
    duplicates: str


class RollbackOptions(TypedDict, total=False):
    to_revision: int | None
    reference: str | None
    allow_revival: bool
    request_id: str
    expected_revision: int | None


class BatchOptions(TypedDict, total=False):
    request_id: str
    validate_only: bool


class EvaluateOptions(TypedDict, total=False):
    level: str
    probes: Sequence[Mapping[str, str]]
    checkpoint: str
    seed: int
    request_id: str


class DriftOptions(TypedDict, total=False):
    checkpoint: str
    baseline: str
    capture: str
    sentinels: Sentinels
    thresholds: Mapping[str, float] | None
    request_id: str


class HistoryOptions(TypedDict, total=False):
    reference: str
    include_refused: bool


class ExportOptions(TypedDict, total=False):
    revision: int | None
    adapter: bool


class ProbeOptions(TypedDict, total=False):
    messages: Sequence[Mapping[str, str]]
    max_new_tokens: int | None
    temperature: float
    expected_answer: str
    top_tokens: int | None
    base: bool
    seed: int
    images: Sequence[bytes | str | os.PathLike[str]]
    examples: str
    steering: SteeringOptions | None


def address_or_default(address: str | None) -> str:
    return address or os.environ.get("RESECT_ADDRESS") or DEFAULT_ADDRESS


def build[Request: Message](kind: type[Request], /, **fields: Any) -> Request:
    """A request, with a fresh `request_id` if it takes one and none is given."""
    if "request_id" in kind.DESCRIPTOR.fields_by_name:
        fields["request_id"] = fields.get("request_id") or str(uuid.uuid7())
    return _filled(kind, fields)


def _filled[Request: Message](kind: type[Request], fields: Mapping[str, Any], place: str = "") -> Request:
    request = kind()
    for name, value in fields.items():
        try:
            # Protobuf would take a string for a list of its letters, and "Harry" would become five aliases.
            if isinstance(value, str) and hasattr(getattr(request, name, None), "extend"):
                raise TypeError("give a list, not one string")
            if isinstance(value, Mapping) and isinstance(inner := getattr(request, name, None), Message):
                value = _filled(type(inner), value, f"{place}{name}.")
            request.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{place}{name}: {error}", "INVALID_REQUEST") from None
    return request


def probe(prompt: str, options: ProbeOptions) -> pb.ProbeRequest:
    """An image is its file's bytes, or its path."""
    if isinstance(images := options.get("images", ()), str | bytes | os.PathLike):
        raise InvalidRequestError("images: give a list, not one image", "INVALID_REQUEST")
    names = [f"images.{i}" if isinstance(one, bytes) else printable(os.fspath(one)) for i, one in enumerate(images)]
    files = [{"name": name, "data": image_bytes(image, name)} for name, image in zip(names, images, strict=True)]
    return build(pb.ProbeRequest, **{**options, "prompt": prompt, "images": files})


def batch(targets: Iterable[Target], options: BatchOptions) -> pb.AblateBatchRequest:
    if isinstance(targets, str):
        raise InvalidRequestError("targets: give a list, not one string", "INVALID_REQUEST")
    fields = ({"forget_text": target} if isinstance(target, str) else target for target in targets)
    requests = [_filled(pb.AblateRequest, one, f"targets.{index}.") for index, one in enumerate(fields)]
    return build(pb.AblateBatchRequest, targets=requests, **options)


def rollback(ablation_id: str | None, options: RollbackOptions) -> pb.RollbackRequest:
    fields: dict[str, Any] = {"ablation_id": ablation_id, **options}
    _at_most_one({name: fields.get(name) for name in ("ablation_id", "reference", "to_revision")})
    return build(pb.RollbackRequest, **fields)


def purge(ablation_id: str | None, options: PurgeOptions) -> audit_pb2.PurgeRequest:
    _at_most_one({"ablation_id": ablation_id, "reference": options.get("reference")})
    return build(audit_pb2.PurgeRequest, ablation_id=ablation_id, **options)


def _at_most_one(fields: Mapping[str, object]) -> None:
    """Of a oneof's fields, protobuf would keep the last and drop the rest."""
    if len(given := [name for name, value in fields.items() if value is not None]) > 1:
        raise InvalidRequestError(f"give {given[0]} or {given[1]}, not both", "INVALID_REQUEST")
