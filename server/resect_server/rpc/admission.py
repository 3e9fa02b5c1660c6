"""Authenticates the caller before its request is read, and counts the request's items before it is deserialized."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from resect.policy import SERVICE
from resect_server.errors import Cancelled, InvalidRequest
from resect_server.rpc.access import Access
from resect_server.rpc.item_counts import check_item_counts
from resect_server.rpc.status import answering

# A streamed request has no repeated field, and the servicer authenticates before it reads one.
UNARY_REQUEST_METHODS = {f"/{SERVICE.full_name}/{m.name}": m for m in SERVICE.methods if not m.client_streaming}


class AdmissionInterceptor(grpc.ServerInterceptor):
    """Serves a unary request as a stream of bytes, which is the same on the wire.

    Otherwise gRPC receives the whole message first, and deserializes it on the one thread that polls for all calls.
    """

    def __init__(self, access: Access) -> None:
        self._access = access

    def intercept_service(self, continuation: Callable[..., Any], handler_call_details: grpc.HandlerCallDetails) -> Any:
        handler = continuation(handler_call_details)
        if not (method := UNARY_REQUEST_METHODS.get(handler_call_details.method)):
            return handler
        behavior = partial(self._handle_call, method, handler.unary_unary or handler.unary_stream)
        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(behavior, response_serializer=handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(behavior, response_serializer=handler.response_serializer)

    def _handle_call(
        self,
        method: MethodDescriptor,
        behavior: Callable[..., Any],
        messages: Iterator[bytes],
        context: grpc.ServicerContext,
    ) -> Any:
        request = GetMessageClass(method.input_type)()
        try:
            self._access.authenticate(context)
            try:
                check_item_counts(data := next(messages), method.input_type)
                request.ParseFromString(data)
                del data
            except StopIteration, DecodeError:
                raise InvalidRequest(f"the request is not a serialized {method.input_type.name}") from None
            except grpc.RpcError:
                raise Cancelled("the call was cancelled before its request arrived") from None
        except Exception:
            with answering(request, context):
                raise
        return behavior(request, context)
