"""Between messages and the engine's values, which share their field names."""

from functools import cache
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message
from pydantic import BaseModel, TypeAdapter, ValidationError

from resect.v1 import surgery_pb2 as pb
from resect_server.engine.requests import AblateBatchRequest, AblateRequest
from resect_server.errors import InvalidRequest

MAX_PROBLEMS = 5


def parse[Parsed: BaseModel](message: Message, kind: type[Parsed]) -> Parsed:
    return _validate_fields(_convert_to_dict(message), kind)


def parse_batch(message: pb.AblateBatchRequest) -> AblateBatchRequest:
    """Stops at the first invalid target. Pydantic would collect an error for every invalid value of every target."""
    targets = [
        _validate_fields(_convert_to_dict(target), AblateRequest, "targets", index)
        for index, target in enumerate(message.targets)
    ]
    del message.targets[:]
    return _validate_fields(_convert_to_dict(message) | {"targets": targets}, AblateBatchRequest)


def _convert_to_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)


def _validate_fields[Parsed: BaseModel](fields: dict[str, Any], kind: type[Parsed], *path: str | int) -> Parsed:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = [
            (".".join(map(str, (*path, *problem["loc"]))), problem["msg"].removeprefix("Value error, "))
            for problem in error.errors()[:MAX_PROBLEMS]
        ]
        raise InvalidRequest("; ".join(": ".join(filter(None, problem)) for problem in problems)) from None


def build[Built: Message](value: Any, message: Built) -> Built:
    return ParseDict(_adapter(value.__class__).dump_python(value, mode="json", exclude_none=True), message)


def wrap[Built: Message](revision: int, field: str, value: Any, message: Built) -> Built:
    """A response that holds one value and the revision."""
    build(value, getattr(message, field))
    return ParseDict({"revision": revision}, message)


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
