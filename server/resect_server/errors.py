"""What can go wrong, in the daemon's own terms. rpc/status.py maps each class to a gRPC code."""

import errno


class ResectError(Exception):
    """An error whose message is written for the user."""

    reason = "INTERNAL"


class StartError(ResectError):
    """The daemon cannot serve this model, state folder, memory or address."""


class InvalidRequest(ResectError):
    """The request is wrong whatever the daemon's state."""

    reason = "INVALID_REQUEST"


class BadCheckpoint(ResectError):
    """A checkpoint that a request names is missing, incomplete, out of bounds or of another model."""

    reason = "BAD_CHECKPOINT"


class UnknownEdit(ResectError):
    """No request has that id or reference."""

    reason = "UNKNOWN_EDIT"


class UnknownOperation(ResectError):
    reason = "UNKNOWN_OPERATION"


class UnknownCapture(ResectError):
    reason = "UNKNOWN_CAPTURE"


class AlreadyRolledBack(ResectError):
    """The edit is no longer in the weights."""

    reason = "ALREADY_ROLLED_BACK"


class Purged(ResectError):
    """The request needs what a purge has wiped, or would undo a purged edit."""

    reason = "PURGED"


class PurgeScopeExceeded(ResectError):
    """Requests that a purge does not name have the same text as one that it names."""

    reason = "PURGE_SCOPE_EXCEEDED"


class MonitorOnly(ResectError):
    """The daemon was started without the means to edit."""

    reason = "MONITOR_ONLY"


class RevisionMismatch(ResectError):
    """The weights have moved on from the revision that the caller expected."""

    reason = "REVISION_MISMATCH"


class Unauthenticated(ResectError):
    reason = "UNAUTHENTICATED"


class Forbidden(ResectError):
    reason = "PERMISSION_DENIED"


class Busy(ResectError):
    """The queue is full."""

    reason = "BUSY"


class StorageFailed(ResectError):
    """The state folder's disk is full, or failed."""

    reason = "STORAGE_FAILED"


class OutOfMemory(ResectError):
    """The host or the device had no room for the request's work."""

    reason = "OUT_OF_MEMORY"


class Cancelled(ResectError):
    """The caller went away, or its deadline passed, before the commit point."""

    reason = "CANCELLED"


class Unavailable(ResectError):
    """The daemon is loading or stopping, or its overlap memory does not answer."""

    reason = "UNAVAILABLE"


class DamagedFile(ResectError):
    """A file of the base checkpoint or of the state folder no longer holds what it did."""

    reason = "DAMAGED_FILE"


def understood(error: Exception) -> Exception:
    """A lack of memory or a failing disk in the daemon's own terms, wherever it struck. Any other error as it is."""
    # Torch has a class for a device's memory, and only a message for the host's.
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and any(sign in str(error) for sign in ("out of memory", "can't allocate memory", "std::bad_alloc"))
    ):
        return OutOfMemory("the daemon ran out of memory for this request")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS):
        return StorageFailed(f"the daemon's disk failed: {error.strerror}")
    return error
