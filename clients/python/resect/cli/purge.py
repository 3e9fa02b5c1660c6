"""The `purge` subcommand."""

from functools import partial
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from typer import Argument, Option

from resect.cli.render import fields, plain
from resect.v1 import audit_pb2

app = typer.Typer()


@app.command()
def purge(
    context: typer.Context,
    ablation_id: Annotated[str | None, Argument(metavar="[ID]", help="An edit, or a refused request.")] = None,
    reference: Annotated[str | None, Option(help="Every request with this reference instead.")] = None,
    duplicates: Annotated[
        str, Option(help="keep or purge other requests with the same text. By default they cause a refusal.")
    ] = "",
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be purged, and change nothing.")] = False,
) -> None:
    """Permanently delete a request's text from the daemon. Its edit can never be rolled back, rechecked or replayed."""
    context.obj.run(
        lambda client, _: client.purge(ablation_id, reference=reference, duplicates=duplicates, validate_only=dry_run),
        partial(_render_response, dry_run=dry_run),
    )


def _render_response(response: audit_pb2.PurgeResponse, dry_run: bool) -> RenderableType:
    parts: list[RenderableType] = [
        fields(
            ("Would purge" if dry_run else "Purged", ", ".join(response.purged_ablation_ids)),
            ("Permanent edits", ", ".join(response.permanent_ablation_ids)),
            ("Tasks deleted from", ", ".join(response.affected_operation_names)),
            ("Sentinels deleted from", ", ".join(response.affected_capture_names)),
            ("Still named by", ", ".join(response.mentioning_ablation_ids)),
            ("Still named in operations", ", ".join(response.mentioning_operation_names)),
        )
    ]
    if count := response.cancelled_target_count:
        verb = "would be" if dry_run else "were"
        parts.append(plain(f"{count} pending batch targets {verb} deleted, and not removed from the model.", "yellow"))
    if dry_run:
        parts.append(plain("Dry run: nothing was changed."))
    return Group(*parts)
