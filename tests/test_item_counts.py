"""Limits on a request's items are enforced before it is deserialized."""

import grpc
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from resect import InvalidRequestError
from resect.errors import translated
from resect.limits import MAX_LIST_ITEMS
from resect.policy import SERVICE
from resect.v1 import surgery_pb2 as pb
from resect_server.rpc import convert
from resect_server.rpc.item_counts import check_item_counts, get_max_items


def list_repeated_fields(descriptor, parents=()):
    for field in descriptor.fields:
        if field.is_repeated:
            yield (*parents, field)
        if field.message_type:
            yield from list_repeated_fields(field.message_type, (*parents, field))


def encode_varint(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)


def encode_field(field, payload=b""):
    return encode_varint(field.number << 3 | 2) + encode_varint(len(payload)) + payload


def call_with_bytes(client, method_name, *messages):
    with grpc.insecure_channel(client.address) as channel, translated():
        return next(channel.stream_stream(f"/{SERVICE.full_name}/{method_name}")(iter(messages), timeout=120))


def test_every_repeated_field_of_every_rpc_is_limited(untouched):
    cases = [(method, fields) for method in SERVICE.methods for fields in list_repeated_fields(method.input_type)]
    assert len(cases) > 20
    assert max(get_max_items().values()) == MAX_LIST_ITEMS
    for method, (*parents, field) in cases:
        limit = get_max_items()[field.name]
        at_limit, over_limit = encode_field(field) * limit, encode_field(field) * (limit + 1)
        for parent in reversed(parents):
            at_limit, over_limit = encode_field(parent, at_limit), encode_field(parent, over_limit)
        check_item_counts(at_limit, method.input_type)
        # Deserializing would fail on the trailing byte, with another message.
        with pytest.raises(InvalidRequestError, match=f"{field.name}: may have at most {limit} items"):
            call_with_bytes(untouched, method.name, over_limit + b"\xff")


def test_total_value_count_is_limited(untouched):
    target = pb.AblateRequest(forget_text="a", retain_examples=["b"] * 200)
    request = pb.AblateBatchRequest(targets=[target]).SerializeToString() * 5000
    with pytest.raises(InvalidRequestError, match="at most 1000000 values"):
        call_with_bytes(untouched, "AblateBatch", request)


def test_batch_validation_stops_at_first_invalid_target(untouched, monkeypatch):
    convert_to_dict, converted = convert._convert_to_dict, []
    monkeypatch.setattr(convert, "_convert_to_dict", lambda item: converted.append(item) or convert_to_dict(item))
    with pytest.raises(InvalidRequestError, match=r"targets\.1\.forget_text: must not be empty"):
        untouched.begin_batch(["a", *[" "] * 100])
    assert len(converted) == 2


@pytest.mark.parametrize("messages", [[], [b"\x0a\x05ab"], [b"\x0a\x01\xff"], [b"\xff" * 20]])
def test_malformed_request_is_invalid_argument(untouched, messages):
    with pytest.raises(InvalidRequestError, match="not a serialized ProbeRequest"):
        call_with_bytes(untouched, "Probe", *messages)


def test_long_ids_are_refused(untouched):
    with pytest.raises(InvalidRequestError, match="request_id: may have at most 256"):
        next(untouched.watch("x" * 257))
    with pytest.raises(InvalidRequestError, match="ablation_id: may have at most 256"):
        untouched.get_edit("x" * 257)


@given(st.text(), st.integers(-(2**31), 2**31 - 1), st.floats(), st.lists(st.text(), max_size=16))
def test_valid_request_passes_and_truncated_request_fails(text, integer, number, aliases):
    target = pb.AblateRequest(forget_text=text, top_k_layers=integer, ablation_strength=number, aliases=aliases)
    data = pb.AblateBatchRequest(targets=[target] * 2).SerializeToString()
    check_item_counts(data, pb.AblateBatchRequest.DESCRIPTOR)
    with pytest.raises(DecodeError):
        check_item_counts(data[:-1], pb.AblateBatchRequest.DESCRIPTOR)
