"""The Python SDK for the Resect daemon."""

from resect.aio import AsyncClient
from resect.client import Client
from resect.credentials import Credentials
from resect.errors import (
    AccessError,
    AmbiguousRequestError,
    DamageBudgetExceededError,
    ExportError,
    InputFileError,
    InvalidRequestError,
    NotForgottenError,
    NotFoundError,
    NothingToForgetError,
    OverlapError,
    RefusalError,
    ResectError,
    RevisionMismatchError,
    UnavailableError,
    VerificationError,
    WouldReviveError,
)
from resect.examples import Example
from resect.export import Exported

__all__ = [
    "AccessError",
    "AmbiguousRequestError",
    "AsyncClient",
    "Client",
    "Credentials",
    "DamageBudgetExceededError",
    "Example",
    "ExportError",
    "Exported",
    "InputFileError",
    "InvalidRequestError",
    "NotForgottenError",
    "NotFoundError",
    "NothingToForgetError",
    "OverlapError",
    "RefusalError",
    "ResectError",
    "RevisionMismatchError",
    "UnavailableError",
    "VerificationError",
    "WouldReviveError",
]
