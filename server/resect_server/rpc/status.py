"""The one table from the daemon's errors to gRPC statuses, and the log line and the metrics of each call."""

import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import structlog
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode
from grpc_status import rpc_status

from resect.v1 import surgery_pb2 as pb
from resect_server import errors
from resect_server.engine.refusals import Refusal
from resect_server.rpc.convert import build
from resect_server.rpc.limits import place_for
from resect_server.rpc.metrics import CALL_SECONDS, CALLS, CALLS_OPEN

DOMAIN = "resect"
CODES: dict[type[Exception], StatusCode] = {
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    errors.BadCheckpoint: StatusCode.INVALID_ARGUMENT,
    errors.UnknownEdit: StatusCode.NOT_FOUND,
    errors.UnknownOperation: StatusCode.NOT_FOUND,
    errors.UnknownCapture: StatusCode.NOT_FOUND,
    Refusal: StatusCode.FAILED_PRECONDITION,
    errors.AlreadyRolledBack: StatusCode.FAILED_PRECONDITION,
    errors.Purged: StatusCode.FAILED_PRECONDITION,
    errors.PurgeScopeExceeded: StatusCode.FAILED_PRECONDITION,
    errors.MonitorOnly: StatusCode.FAILED_PRECONDITION,
    errors.RevisionMismatch: StatusCode.ABORTED,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.Busy: StatusCode.RESOURCE_EXHAUSTED,
    errors.OutOfMemory: StatusCode.RESOURCE_EXHAUSTED,
    errors.StorageFailed: StatusCode.RESOURCE_EXHAUSTED,
    errors.Cancelled: StatusCode.CANCELLED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
    errors.DamagedFile: StatusCode.DATA_LOSS,
}

# Clients drop a status whose trailers pass 8 kB, and the message stands in them twice, once percent-encoded.
MESSAGE_BYTES = 600
DO_NOT_RETRY = ("grpc-retry-pushback-ms", "-1")

log = structlog.get_logger()


@contextmanager
def answering(request: Message, context: grpc.ServicerContext) -> Iterator[None]:
    """Logs the call and turns its error into a status. Error messages can quote a target, so the log gets none."""
    method = type(request).__name__.removesuffix("Request")
    given = getattr(request, "request_id", "") or dict(context.invocation_metadata()).get("x-request-id")
    request_id = str(given or uuid.uuid7())[:256]
    started, outcome = time.monotonic(), errors.Cancelled.reason
    try:
        with CALLS_OPEN.labels(method).track_inprogress(), place_for(method):
            yield
        outcome = "OK"
    except Exception as error:
        status, outcome = _status(errors.understood(error), request_id)
        # Its frames hold the failed work's tensors, until the next collection of cycles.
        traceback.clear_frames(error.__traceback__)
        ending = rpc_status.to_status(status)
        context.set_trailing_metadata((*ending.trailing_metadata, *[DO_NOT_RETRY] * (outcome != errors.Busy.reason)))
        context.abort(ending.code, ending.details)
    finally:
        seconds = time.monotonic() - started
        CALLS.labels(method, outcome).inc()
        CALL_SECONDS.labels(method).observe(seconds)
        log.info("call", method=method, request_id=request_id, outcome=outcome, seconds=round(seconds, 3))


def _status(error: Exception, request_id: str) -> tuple[status_pb2.Status, str]:
    message = str(error)
    if isinstance(error, errors.ResectError) and type(error) in CODES:
        code, reason = CODES[type(error)], error.reason
    else:
        code, reason, message = StatusCode.INTERNAL, "INTERNAL", f"{type(error).__name__}: {error}"
        stack = "".join(traceback.format_tb(error.__traceback__))
        log.error("unexpected error", request_id=request_id, error=type(error).__name__, stack=stack)
    if isinstance(error, errors.StorageFailed | errors.DamagedFile):
        log.error("the disk needs attention", request_id=request_id, cause=message)
    status = status_pb2.Status(code=code.value[0], message=message.encode()[:MESSAGE_BYTES].decode(errors="ignore"))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason, domain=DOMAIN))
    if isinstance(error, Refusal):
        status.details.add().Pack(build(error.evidence, pb.Refusal()))
    return status, reason
