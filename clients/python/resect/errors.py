"""One exception for each way that a call can fail."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from resect.v1 import surgery_pb2 as pb
from resect.v1.interpretation_pb2 import Interpretation

_DETAILS_KEY = "grpc-status-details-bin"


class ResectError(Exception):
    """A failed call. After a timeout, send it again with this `request_id` to learn its outcome."""

    def __init__(self, message: str, reason: str = "", code: grpc.StatusCode | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.code = code
        self.request_id = ""
        self.detail = pb.Refusal()


class InvalidRequestError(ResectError):
    """The request is wrong as it stands."""


class NotFoundError(ResectError):
    """No edit, operation or capture has that name."""


class AccessError(ResectError):
    """The token is missing or unknown, or its role does not allow the call."""


class RevisionMismatchError(ResectError):
    """`expected_revision` is no longer the current one."""


class UnavailableError(ResectError):
    """The daemon cannot be reached, or cannot answer yet."""


class ExportError(ResectError):
    """The checkpoint could not be written, or did not arrive whole."""


class InputFileError(ResectError):
    """A file of targets, probes, examples, sentinels or weights cannot be read as one."""

    def __init__(self, message: str, reason: str = "BAD_FILE") -> None:
        super().__init__(message, reason)


class VerificationError(ResectError):
    """A signed file does not hold up."""

    def __init__(self, message: str, reason: str = "NOT_VERIFIED") -> None:
        super().__init__(message, reason)


class RefusalError(ResectError):
    """The daemon understood the request and declined it. The weights are as they were."""

    @property
    def ablation_id(self) -> str:
        """Names the stored request, for a report on it. Empty unless an Ablate that would commit was refused."""
        return self.detail.ablation_id

    @property
    def interpretation(self) -> Interpretation:
        """How a refused Locate or Ablate was interpreted."""
        return self.detail.interpretation

    @property
    def interpretations(self) -> Sequence[Interpretation]:
        """The candidates of an ambiguous request, or the corrected spelling of a name that the model does not know."""
        return self.detail.interpretations

    @property
    def attempts(self) -> Sequence[pb.CascadeAttempt]:
        """What the cascade tried, if it came that far."""
        return self.detail.cascade_attempts


class AmbiguousRequestError(RefusalError):
    """The text has several interpretations. `kind`, `subject` or `forget_spans` selects one."""


class OverlapError(RefusalError):
    """The target is close to one already removed. `force_ablate=True` goes on. The figures are the nearest edit's."""

    @property
    def overlaps(self) -> Sequence[pb.Overlap]:
        return self.detail.overlaps

    @property
    def past_concept(self) -> str:
        return self.overlaps[0].past_concept

    @property
    def similarity(self) -> float:
        return self.overlaps[0].similarity

    @property
    def historical_perplexity_degradation(self) -> float:
        return self.overlaps[0].historical_perplexity_degradation


class DamageBudgetExceededError(RefusalError):
    """No attempt removed the target without too much harm to the rest."""


class NotForgottenError(RefusalError):
    """Every attempt left too much of the target."""


class WouldReviveError(RefusalError):
    """Another edit's target would come back, and could not be removed again."""

    @property
    def ablation_ids(self) -> Sequence[str]:
        return self.detail.revived_ablation_ids


class NothingToForgetError(RefusalError):
    """The model showed no knowledge of the target. That does not prove that it has none."""

    @property
    def prompts_tried(self) -> Sequence[str]:
        return self.detail.prompts_tried


_BY_REASON: dict[str, type[ResectError]] = {
    "AMBIGUOUS_REQUEST": AmbiguousRequestError,
    "OVERLAP": OverlapError,
    "DAMAGE_BUDGET_EXCEEDED": DamageBudgetExceededError,
    "NOT_FORGOTTEN": NotForgottenError,
    "WOULD_REVIVE": WouldReviveError,
    "NOTHING_TO_FORGET": NothingToForgetError,
}
_BY_CODE: dict[grpc.StatusCode, type[ResectError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.UNAUTHENTICATED: AccessError,
    grpc.StatusCode.PERMISSION_DENIED: AccessError,
    grpc.StatusCode.ABORTED: RevisionMismatchError,
    grpc.StatusCode.FAILED_PRECONDITION: RefusalError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
}


@contextmanager
def translated(request_id: str = "") -> Iterator[None]:
    """Raises gRPC's errors, sync or async, as Resect's own."""
    try:
        yield
    except grpc.RpcError as failure:
        error = _typed(failure)
        error.request_id = request_id
        raise error from None


def _typed(call: Any) -> ResectError:
    info, refusal = error_details_pb2.ErrorInfo(reason=call.code().name), pb.Refusal()
    for key, value in call.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info if detail.Is(info.DESCRIPTOR) else refusal)
    kind = _BY_REASON.get(info.reason) or _BY_CODE.get(call.code(), ResectError)
    error = kind(call.details(), info.reason, call.code())
    error.detail = refusal
    return error
