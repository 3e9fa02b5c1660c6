"""What every subcommand shares: the connection, the two forms of output, and the exit code."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any

import typer
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich.console import Console, RenderableType
from typer import Option

from resect.cli import render
from resect.cli.progress import progress_bars
from resect.client import Client
from resect.errors import ResectError
from resect.requests import OnProgress

Seed = Annotated[int, Option(help="Seeds the sampling.")]
RequestId = Annotated[str, Option(help="Reuse it to retry safely after a timeout.")]


@dataclass(frozen=True)
class Invocation:
    address: str
    as_json: bool
    timeout: float | None

    def run[Result](
        self,
        call: Callable[[Client, OnProgress | None], Result],
        show: Callable[[Result], RenderableType],
        failure: Callable[[Result], str] = lambda _: "",
    ) -> None:
        """Results go to standard output; progress and errors go to standard error.

        `failure` says why a result that has been shown is still cause to exit with 1.
        """
        errors = Console(stderr=True)
        try:
            with Client(self.address, timeout=self.timeout) as client, progress_bars(errors) as draw:
                result = call(client, None if self.as_json and not errors.is_terminal else draw)
        except ResectError as error:
            errors.print(render.plain(f"{error.reason}: {error}", "red"), soft_wrap=True)
            if error.reason in ("DEADLINE_EXCEEDED", "UNAVAILABLE") and error.request_id:
                errors.print(render.plain(f"To learn the outcome, repeat with --request-id {error.request_id}"))
            if self.as_json:
                _print_json({"error": {"reason": error.reason, "message": str(error), **_plain(error.detail)}})
            else:
                errors.print(render.evidence(error))
            raise typer.Exit(1) from None
        if self.as_json:
            _print_json(result)
        else:
            Console().print(show(result))
        if cause := failure(result):
            errors.print(render.plain(cause, "red"), soft_wrap=True)
            raise typer.Exit(1)


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return MessageToDict(value, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    return {field.name: getattr(value, field.name) for field in fields(value)} if is_dataclass(value) else str(value)


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=_plain))
