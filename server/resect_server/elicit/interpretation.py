"""What a request asks to remove."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Interpretation:
    """Field names are the proto's, and part of the state format. `subject` and `forget_spans` quote the request."""

    kind: str
    subject: str = ""
    forget_spans: tuple[str, ...] = ()
    language: str = ""
