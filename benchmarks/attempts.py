"""Test-set figures for a refused bias edit. The guard judges `concept.test`, so the scored request must omit it."""

from collections.abc import Callable

from resect import RefusalError
from resect.v1 import surgery_pb2 as pb


def measure_first_attempt(ablate: Callable[..., pb.AblateResponse]) -> pb.CascadeAttempt:
    """Repeats the request, now with its test set, as a dry run. No measurement influences the first attempt."""
    try:
        return ablate(validate_only=True).cascade_attempts[0]
    except RefusalError as refusal:
        return refusal.detail.cascade_attempts[0]
