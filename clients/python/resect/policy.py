"""Each call's deadline, and which calls are sent again. Both clients share these."""

import json
import time
from functools import partial
from typing import Any

from resect.v1 import surgery_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["SurgeryService"]
MINUTE, HOUR = 60, 3600
READY_POLL_SECONDS = 0.25
FORWARDED_HEADER = "x-resect-forwarded"
"""Metadata of a call that is relayed for another local user. The daemon must not admit it by the connection's uid."""

LOOKUPS = (
    "GetStatus",
    "GetEdit",
    "ListEdits",
    "ListCaptures",
    "ListAuditEntries",
    "GetPublicKey",
    "GetOperation",
    "ListOperations",
)
DEADLINES: dict[str, int | None] = {
    **dict.fromkeys(LOOKUPS, MINUTE),
    "Probe": 10 * MINUTE,
    "Export": 6 * HOUR,
    "UploadCheckpoint": 6 * HOUR,
    "UploadExamples": 6 * HOUR,
    "Watch": None,
}
"""In seconds. Any other call has an hour, since it may wait behind a queue of edits."""

REPEATABLE = frozenset(
    [
        *LOOKUPS,
        *("Probe", "Locate", "MapTargets", "GetReport", "GetTopology", "Triangulate", "CancelOperation"),
        # The daemon knows these again by their request_id.
        *("Ablate", "AblateBatch", "Rollback", "Evaluate"),
    ]
)
# The daemon marks each of its own errors but BUSY as final, so that these come down to BUSY and a lost connection.
RETRIES = {
    "maxAttempts": 4,
    "initialBackoff": "0.25s",
    "maxBackoff": "1s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
}


def get_remaining_seconds(start_time: float, timeout: float | None) -> float | None:
    """What is left of `timeout` since `start_time`, which is a value of `time.monotonic`."""
    return None if timeout is None else max(0.0, start_time + timeout - time.monotonic())


def call_policy() -> tuple[str, str]:
    """The channel's option that turns the retries on."""
    names = [{"service": SERVICE.full_name, "method": name} for name in sorted(REPEATABLE)]
    return "grpc.service_config", json.dumps({"methodConfig": [{"name": names, "retryPolicy": RETRIES}]})


def with_deadlines[Stub](stub: Stub) -> Stub:
    """For calls that give no timeout. The service config could hold these, but grpcio then ends calls too early."""
    for name in SERVICE.methods_by_name:
        method, seconds = getattr(stub, name), DEADLINES.get(name, HOUR)
        timed: Any = partial(_call, method, seconds)
        if hasattr(method, "future"):
            timed.future = partial(_call, method.future, seconds)
        setattr(stub, name, timed)
    return stub


def _call(method: Any, default: int | None, request: object, timeout: float | None = None, **options: Any) -> Any:
    return method(request, timeout=default if timeout is None else timeout, **options)
