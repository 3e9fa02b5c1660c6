"""A failed call as HTTP, in the form of AIP-193: the usual status for its gRPC code, and its typed details."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode
from grpc.aio import AioRpcError
from starlette.responses import JSONResponse

DETAILS_KEY = "grpc-status-details-bin"
HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ABORTED: 409,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNKNOWN: 500,
    StatusCode.INTERNAL: 500,
    StatusCode.DATA_LOSS: 500,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


def as_json(message: Message) -> dict[str, Any]:
    """Under the proto's own field names, as `resect --json` prints it."""
    return MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)


class Failure(Exception):
    """`http` is for the faults that HTTP has a status for, and gRPC has none."""

    def __init__(self, code: StatusCode, message: str, reason: str = "", http: int | None = None) -> None:
        super().__init__(message)
        self.code, self.http = code, http or HTTP_STATUS[code]
        self.status = status_pb2.Status(message=message)
        self.status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason or code.name, domain="resect"))

    @classmethod
    def of(cls, error: AioRpcError) -> Failure:
        failure = cls(error.code(), error.details() or "")
        if details := error.trailing_metadata().get(DETAILS_KEY):
            failure.status = status_pb2.Status.FromString(details)
        return failure

    @property
    def body(self) -> dict[str, Any]:
        return {"error": as_json(self.status) | {"code": self.http, "status": self.code.name}}

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        challenge = {"WWW-Authenticate": "Bearer"} if self.code == StatusCode.UNAUTHENTICATED else {}
        return JSONResponse(self.body, self.http, {**challenge, **(headers or {})})
