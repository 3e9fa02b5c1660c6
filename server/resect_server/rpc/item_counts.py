"""Counts a serialized request's items. A 2-byte item takes over 100 bytes once deserialized, so this comes first."""

from collections import Counter
from functools import cache

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError
from pydantic.json_schema import models_json_schema

from resect.limits import MAX_REQUEST_VALUES
from resect_server.engine.requests import Request
from resect_server.errors import InvalidRequest

WIRE_VARINT, WIRE_LENGTH_DELIMITED = 0, 2
FIXED_WIRE_BYTES = {1: 8, 5: 4}


def check_item_counts(data: bytes, descriptor: Descriptor) -> None:
    """Stops at the first item over a limit. Raises DecodeError if `data` is not in the protobuf wire format."""
    max_items, value_count = get_max_items(), 0

    def scan_message(offset: int, end: int, message_type: Descriptor, path: str) -> None:
        nonlocal value_count
        fields, item_counts = message_type.fields_by_number, Counter[int]()
        while offset < end:
            if (value_count := value_count + 1) > MAX_REQUEST_VALUES:
                raise InvalidRequest(f"a request may have at most {MAX_REQUEST_VALUES} values in all: split it")
            tag, offset = _read_varint(data, offset)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == WIRE_VARINT:
                offset = _read_varint(data, offset)[1]
            elif wire_type in FIXED_WIRE_BYTES:
                offset += FIXED_WIRE_BYTES[wire_type]
            elif wire_type == WIRE_LENGTH_DELIMITED:
                length, start = _read_varint(data, offset)
                offset = start + length
                if offset <= end and 0 < number < 1 << 29 and (field := fields.get(number)):
                    index = item_counts[number]
                    item_counts[number] += 1
                    if field.is_repeated and index >= max_items.get(field.name, MAX_REQUEST_VALUES):
                        raise InvalidRequest(f"{path}{field.name}: may have at most {index} items")
                    if field.message_type:
                        name = f"{field.name}.{index}" if field.is_repeated else field.name
                        scan_message(start, offset, field.message_type, f"{path}{name}.")
            else:
                raise DecodeError(f"wire type {wire_type} is not proto3")
        if offset > end:
            raise DecodeError("a field is truncated")

    scan_message(0, len(data), descriptor, "")


@cache
def get_max_items() -> dict[str, int]:
    """The `max_length` that the request models declare for each repeated field, by field name."""
    models: list[type[Request]] = [Request]
    for model in models:
        models += model.__subclasses__()
    definitions = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    max_items: dict[str, int] = {}
    for definition in definitions.values():
        for name, schema in definition.get("properties", {}).items():
            alias = definitions.get(schema.get("$ref", "").rpartition("/")[2], {})
            if limit := (alias | schema).get("maxItems"):
                max_items[name] = max(limit, max_items.get(name, 0))
    return max_items


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """The value, and the offset after it."""
    value = shift = 0
    for byte in data[offset : offset + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, offset + shift // 7
    raise DecodeError("a varint is truncated or too long")
