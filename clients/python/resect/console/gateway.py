"""Each RPC as `POST /its-name`, with JSON in and out. All that it knows of them comes from the proto's descriptors."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from resect.console.failures import Failure, as_json
from resect.console.json_limits import check_json_limits
from resect.console.upstream import Upstream
from resect.peers import find_peer_user
from resect.requests import MAX_MESSAGE_BYTES
from resect.v1 import surgery_pb2

# Parse errors quote the value at fault, which may be as long as the body.
PROBLEM_CHARACTERS = 400


def path_of(rpc: str) -> str:
    return re.sub("([A-Z])", r"-\1", rpc).lower().replace("-", "/", 1)


METHODS: dict[str, MethodDescriptor] = {
    path_of(method.name): method
    for method in surgery_pb2.DESCRIPTOR.services_by_name["SurgeryService"].methods
    if not method.client_streaming
}


async def relay(upstream: Upstream, method: MethodDescriptor, request: Request) -> Response:
    """A stream comes as one JSON object a line. Its first message is awaited, so that a refusal has its own status."""
    try:
        user = await asyncio.to_thread(find_peer_user, request.scope["client"], request.scope["server"])
        metadata = upstream.authorize_caller(request.headers.get("authorization", ""), user)
        message = await asyncio.to_thread(_parse, await _body(request), method)
        call = upstream.call(method, message, metadata)
        first = await _while_connected(_answer(call.read() if method.server_streaming else call), request)
    except grpc.aio.UsageError:
        return Failure(StatusCode.UNAVAILABLE, "the console is stopping").response()
    except ClientDisconnect:
        return Failure(StatusCode.CANCELLED, "the caller has gone").response()
    except Failure as failure:
        return failure.response()
    if method.server_streaming:
        return StreamingResponse(_lines(first, call), media_type="application/x-ndjson")
    return JSONResponse(as_json(first))


async def _body(request: Request) -> bytes:
    too_large = Failure(StatusCode.INVALID_ARGUMENT, f"a body may have {MAX_MESSAGE_BYTES} bytes", "TOO_LARGE", 413)
    if int(request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_MESSAGE_BYTES:
            raise too_large
    return bytes(body)


def _parse(body: bytes, method: MethodDescriptor) -> Message:
    """Whatever the Content-Type, since `curl -d` calls every body a form."""
    try:
        text = body.decode("utf-8-sig").strip() or "{}"
        if not text.startswith("{"):
            raise ValueError("it must be a JSON object")
        check_json_limits(text)
        return json_format.Parse(text, GetMessageClass(method.input_type)())
    except (ValueError, json_format.ParseError) as error:
        problem = " ".join(str(error)[:PROBLEM_CHARACTERS].split()).encode(errors="backslashreplace").decode()
        message = f"the body is no {method.input_type.name}: {problem}"
        raise Failure(StatusCode.INVALID_ARGUMENT, message, "INVALID_REQUEST") from None


async def _answer[Result](call: Awaitable[Result]) -> Result:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise Failure.of(error) from None
    except asyncio.CancelledError:
        # gRPC raises this for a closed channel too, when nobody has cancelled the task.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise Failure(StatusCode.UNAVAILABLE, "the console is stopping") from None


async def _while_connected[Result](work: Awaitable[Result], request: Request) -> Result:
    """A caller that hangs up cancels its call, as it would over gRPC."""
    answer, hung_up = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, hung_up], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        hung_up.cancel()


async def _lines(message: Any, call: Any) -> AsyncIterator[str]:
    try:
        while message is not grpc.aio.EOF:
            yield json.dumps(as_json(message)) + "\n"
            message = await _answer(call.read())
    except Failure as failure:
        yield json.dumps(failure.body) + "\n"
    finally:
        call.cancel()
