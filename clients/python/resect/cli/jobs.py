"""The subcommands for many targets at once."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from typer import Argument, Option

from resect.cli.invocation import RequestId
from resect.cli.render import fields, format_interpretation, table
from resect.client import Client
from resect.credentials import Credentials
from resect.errors import InvalidRequestError
from resect.replay import standing
from resect.requests import OnProgress
from resect.tables import TARGETS, read_located_rows
from resect.v1 import operations_pb2

app = typer.Typer()

SHOWN_CHARACTERS = 60
# Most people who ask for erasure were never memorised.
HARMLESS = ("", "NOTHING_TO_FORGET")

ColumnMappings = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="NAME=FIELD",
        help="Read the column NAME of the --from file as FIELD. NAME= ignores it. May be repeated.",
    ),
]


@dataclass(frozen=True)
class Job:
    """`targets` holds each outcome's forget_text, where this command knows it."""

    operation: operations_pb2.Operation
    targets: tuple[str, ...] = ()
    dry_run: bool = False
    purged_ablation_ids: tuple[str, ...] = ()
    bias_ablation_ids: tuple[str, ...] = ()


def run_batch(
    client: Client, targets: Sequence[Mapping[str, Any]], dry_run: bool, request_id: str, draw: OnProgress | None
) -> Job:
    operation = client.ablate_batch(targets, validate_only=dry_run, request_id=request_id, on_progress=draw)
    return Job(operation, tuple(target["forget_text"] for target in targets), dry_run)


def parse_column_mappings(options: Sequence[str] | None, file: Path | None) -> dict[str, str]:
    """Parses the values of --column. `file` is the value of --from."""
    if options and file is None:
        raise typer.BadParameter("--column requires --from FILE")
    mapping = {}
    for option in options or ():
        name, _, field = option.rpartition("=")
        if not name.strip():
            raise typer.BadParameter(f"--column {option!r} is not NAME=FIELD, as in Request=forget_text")
        if name in mapping:
            raise typer.BadParameter(f"--column maps {name!r} twice")
        mapping[name] = field
    return mapping


def run_batch_file(
    client: Client,
    file: Path,
    column_mapping: Mapping[str, str],
    defaults: Mapping[str, Any],
    dry_run: bool,
    request_id: str,
    draw: OnProgress | None,
) -> Job:
    """Submits the rows of `file`. `defaults` fills empty cells, and its retain_examples are added to every row."""
    locations, rows = zip(*read_located_rows(file, TARGETS, column_mapping), strict=True)
    targets = [{**defaults, **row} for row in rows]
    for target in targets:
        target["retain_examples"] = list(dict.fromkeys([*defaults["retain_examples"], *target["retain_examples"]]))
    try:
        return run_batch(client, targets, dry_run, request_id, draw)
    except InvalidRequestError as error:
        # Validation errors identify a target by its zero-based index in the request.
        message = re.sub(
            r"(^|; )targets\.(\d+)(?:\.|: )",
            lambda match: f"{match[1]}{file}, {locations[int(match[2])]}: ",
            str(error),
        )
        raise InvalidRequestError(message, error.reason, error.code) from None


def show_job(job: Job) -> RenderableType:
    operation = job.operation
    rows = (
        (
            outcome.index + 1,
            job.targets[outcome.index][:SHOWN_CHARACTERS] if job.targets else "",
            format_interpretation(outcome.interpretation),
            _word(outcome, job.dry_run),
            "" if outcome.reason or outcome.HasField("evaluation") else f"{outcome.recall_after:.0%}",
            outcome.ablation_id,
            ", ".join(outcome.overlapping_ablation_ids),
        )
        for outcome in operation.outcomes
    )
    counts = Counter(_word(outcome, job.dry_run) for outcome in operation.outcomes)
    summary = fields(
        ("Operation", operation.name),
        ("State", f"{_state(operation)}, {operation.finished} of {operation.total}"),
        *counts.items(),
        ("Purged, so not carried", ", ".join(job.purged_ablation_ids)),
        ("Biases, so not carried", ", ".join(job.bias_ablation_ids)),
    )
    return Group(table("", ("", "target", "interpreted as", "outcome", "recall left", "id", "overlaps"), rows), summary)


def failure(job: Job) -> str:
    causes = [
        f"{outcome.reason}: target {outcome.index + 1}: {outcome.message}"
        + "".join(f"\n  Did you mean {format_interpretation(one)}?" for one in outcome.interpretations)
        for outcome in job.operation.outcomes
        if outcome.reason not in HARMLESS or outcome.interpretations
    ]
    if count := sum(outcome.evaluation.verdict == "NOT_FORGOTTEN" for outcome in job.operation.outcomes):
        causes.append(f"NOT_FORGOTTEN: the verdict on {count} of {job.operation.total} targets")
    if job.operation.cancelled:
        causes.append("CANCELLED: the operation was cancelled before its last target")
    if job.purged_ablation_ids:
        causes.append(f"PURGED: {len(job.purged_ablation_ids)} requests have no text left: send them again yourself")
    if job.bias_ablation_ids:
        causes.append(f"NOT_CARRIED: {len(job.bias_ablation_ids)} edits need their examples: run `resect debias` again")
    return "\n".join(causes)


def _word(outcome: operations_pb2.Outcome, dry_run: bool) -> str:
    if outcome.reason == "NOTHING_TO_FORGET":
        return "nothing found"
    if outcome.already_removed:
        return "already removed"
    return (
        outcome.reason
        or outcome.evaluation.verdict
        or ("known, and removable" if dry_run or not outcome.ablation_id else "removed")
    )


def _state(operation: operations_pb2.Operation) -> str:
    return "cancelled" if operation.cancelled else "done" if operation.done else "running"


@app.command()
def replay(
    context: typer.Context,
    source: Annotated[str, Option("--from", metavar="OLD_DAEMON", help="The HOST:PORT that has the requests.")],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Name the targets that this model knows; commit nothing.")
    ] = False,
    request_id: RequestId = "",
) -> None:
    """Carry another daemon's standing requests onto this one's model, those that found nothing too."""

    def carry(client: Client, draw: OnProgress | None) -> Job:
        credentials = Credentials.from_environment("RESECT_FROM")
        with Client(source, timeout=context.obj.timeout, credentials=credentials) as old:
            found = standing(old.edits(include_refused=True))
        job = Job(operations_pb2.Operation(done=True))
        if found.targets:
            job = run_batch(client, found.targets, dry_run, request_id, draw)
        return replace(job, purged_ablation_ids=found.purged_ablation_ids, bias_ablation_ids=found.bias_ablation_ids)

    context.obj.run(carry, show_job, failure)


@app.command()
def operations(
    context: typer.Context,
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Wait for this one, and show its outcomes.")] = None,
    cancel: Annotated[bool, Option("--cancel", help="Stop it. The edits that it has committed stay.")] = False,
) -> None:
    """List batches and long evaluations, or follow or cancel one."""
    if name is None and cancel:
        raise typer.BadParameter("--cancel needs the operation's NAME")
    if name is None:
        context.obj.run(
            lambda client, _: operations_pb2.ListOperationsResponse(operations=client.operations()), _listed
        )
    elif cancel:
        context.obj.run(lambda client, _: Job(client.cancel(name)), show_job)
    else:
        context.obj.run(lambda client, draw: Job(client.wait(name, on_progress=draw)), show_job, failure)


def _listed(response: operations_pb2.ListOperationsResponse) -> RenderableType:
    rows = [
        (o.name, o.kind, _state(o), f"{o.finished} of {o.total}", f"{o.create_time.ToDatetime():%Y-%m-%d %H:%M}")
        for o in response.operations
    ]
    return table("", ("id", "kind", "state", "targets", "UTC"), rows) if rows else "No operations."
