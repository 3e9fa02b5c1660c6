"""The `resect` command. Each subcommand parses its flags, calls the SDK and shows the answer."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from resect.cli import bias, console, jobs, proof, purge, render, watching
from resect.cli.invocation import Invocation, RequestId, Seed
from resect.client import Client
from resect.requests import DEFAULT_ADDRESS, AblateOptions, OnProgress
from resect.tables import EXAMPLES, read_table
from resect.v1 import surgery_pb2 as pb

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(bias.app)
app.add_typer(console.app)
app.add_typer(jobs.app)
app.add_typer(proof.app)
app.add_typer(purge.app)
app.add_typer(watching.app)

TARGET_HELP = "A name, a fact or a passage."
Target = Annotated[str, Argument(metavar="TEXT", help=TARGET_HELP)]
Kind = Annotated[str, Option(help="concept, fact or passage. Told from the text by default.")]
Subject = Annotated[str, Option(help="The concept's name, or what the fact is about, as it occurs in TEXT.")]
ForgetSpans = Annotated[
    list[str] | None, Option("--forget-span", help="A part of the fact to remove. May be repeated.")
]
Language = Annotated[str, Option(help="The language of TEXT, such as de. Inferred by default.")]
Aliases = Annotated[list[str] | None, Option("--alias", help="Another name or wording. May be repeated.")]
TopLayers = Annotated[int | None, Option("--top-k-layers", help="Take this many of the layers that score highest.")]
ExpectedRevision = Annotated[int | None, Option(help="Abort unless this is the current revision.")]


@app.callback()
def options(
    context: typer.Context,
    address: Annotated[str, Option(envvar="RESECT_ADDRESS", help="The daemon's HOST:PORT.")] = DEFAULT_ADDRESS,
    as_json: Annotated[bool, Option("--json", help="Print the response as proto JSON.")] = False,
    timeout: Annotated[float | None, Option(help="Give up after this many seconds.")] = None,
) -> None:
    """Remove knowledge from the model that resectd serves, see what is left, and undo it."""
    context.obj = Invocation(address, as_json, timeout)


@app.command()
def locate(
    context: typer.Context,
    text: Target,
    kind: Kind = "",
    subject: Subject = "",
    forget_spans: ForgetSpans = None,
    language: Language = "",
    top_k_layers: TopLayers = None,
    aliases: Aliases = None,
    seed: Seed = 0,
) -> None:
    """Show which layers hold a target, and what an edit would put at risk."""
    context.obj.run(
        lambda client, draw: client.locate(
            text,
            kind=kind,
            subject=subject,
            forget_spans=forget_spans or (),
            language=language,
            top_k_layers=top_k_layers,
            aliases=aliases or (),
            seed=seed,
            on_progress=draw,
        ),
        render.located,
    )


@app.command()
def ablate(
    context: typer.Context,
    text: Annotated[str | None, Argument(metavar="[TEXT]", help=TARGET_HELP)] = None,
    file: Annotated[Path | None, Option("--from", help="Many targets: one a line, or a .csv or .jsonl table.")] = None,
    columns: jobs.ColumnMappings = None,
    kind: Kind = "",
    subject: Subject = "",
    forget_spans: ForgetSpans = None,
    language: Language = "",
    method: Annotated[str, Option(help="auto, the default, or projection.")] = "",
    force: Annotated[bool, Option("--force", help="Go on despite an overlap. The guard still applies.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Fit and measure the edit, but commit nothing.")] = False,
    top_k_layers: TopLayers = None,
    strength: Annotated[float | None, Option(help="How hard the first attempt presses; 1 by default.")] = None,
    cascade_threshold: Annotated[float | None, Option(help="Per cent that neutral perplexity may rise.")] = None,
    aliases: Aliases = None,
    forget_example: Annotated[list[str] | None, Option(help="A text to forget. May be repeated.")] = None,
    retain_example: Annotated[list[str] | None, Option(help="A text to keep. May be repeated.")] = None,
    forget_examples: Annotated[Path | None, Option(help="A file of texts to forget.")] = None,
    retain_examples: Annotated[Path | None, Option(help="A file of texts to keep.")] = None,
    reference: Annotated[str, Option(help="Your own ticket, stored with the edit.")] = "",
    request_id: RequestId = "",
    expected_revision: ExpectedRevision = None,
    seed: Seed = 0,
) -> None:
    """Remove a target from the weights. If no attempt passes the guard, nothing changes."""
    if (text is None) == (file is None):
        raise typer.BadParameter("give either TEXT or --from FILE")
    if file and (aliases or forget_spans or forget_example or forget_examples or expected_revision is not None):
        raise typer.BadParameter("--from excludes --alias, --forget-span, --forget-example and --expected-revision")
    column_mapping = jobs.parse_column_mappings(columns, file)

    def settings() -> AblateOptions:
        forget, retain = (
            [row["text"] for row in read_table(f, EXAMPLES)] if f else [] for f in (forget_examples, retain_examples)
        )
        return {
            "kind": kind,
            "subject": subject,
            "forget_spans": forget_spans or (),
            "language": language,
            "method": method,
            "force_ablate": force,
            "top_k_layers": top_k_layers,
            "ablation_strength": strength,
            "cascade_threshold": cascade_threshold,
            "aliases": aliases or (),
            "forget_examples": [*(forget_example or ()), *forget],
            "retain_examples": [*(retain_example or ()), *retain],
            "reference": reference,
            "seed": seed,
        }

    def one(client: Client, draw: OnProgress | None) -> pb.AblateResponse:
        call: AblateOptions = {
            "validate_only": dry_run,
            "request_id": request_id,
            "expected_revision": expected_revision,
        }
        return client.ablate(text or "", on_progress=draw, **(settings() | call))

    def many(client: Client, draw: OnProgress | None) -> jobs.Job:
        assert file
        return jobs.run_batch_file(client, file, column_mapping, settings(), dry_run, request_id, draw)

    if file:
        context.obj.run(many, jobs.show_job, jobs.failure)
    else:
        context.obj.run(one, render.ablated)


@app.command()
def rollback(
    context: typer.Context,
    ablation_id: Annotated[str | None, Argument(metavar="[ID]", help="The edit to undo.")] = None,
    to_revision: Annotated[int | None, Option(help="Go back to this revision's weights instead.")] = None,
    reference: Annotated[str | None, Option(help="Undo every edit with this reference instead.")] = None,
    allow_revival: Annotated[bool, Option("--allow-revival", help="Go on even if another target comes back.")] = False,
    request_id: RequestId = "",
    expected_revision: ExpectedRevision = None,
) -> None:
    """Undo any one edit exactly, or all of one reference, or go back to a revision."""
    context.obj.run(
        lambda client, draw: client.rollback(
            ablation_id,
            to_revision=to_revision,
            reference=reference,
            allow_revival=allow_revival,
            request_id=request_id,
            expected_revision=expected_revision,
            on_progress=draw,
        ),
        render.rolled_back,
    )


@app.command()
def probe(
    context: typer.Context,
    prompt: Annotated[str, Argument(help="Text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Send it as a user's message, through the chat template.")] = False,
    expect: Annotated[str, Option(help="An answer whose probability and rank to report.")] = "",
    base: Annotated[bool, Option("--base", help="Run the base weights.")] = False,
    max_new_tokens: Annotated[int | None, Option(help="32 by default.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    seed: Seed = 0,
) -> None:
    """Run the model on a prompt."""
    context.obj.run(
        lambda client, _: client.probe(
            "" if chat else prompt,
            messages=[{"role": "user", "content": prompt}] if chat else (),
            expected_answer=expect,
            base=base,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
        ),
        render.probed,
    )


@app.command()
def status(context: typer.Context) -> None:
    """Show the model, its revision and the damage budget left."""
    context.obj.run(lambda client, _: client.status(), render.status)


@app.command()
def edits(
    context: typer.Context,
    ablation_id: Annotated[str | None, Argument(metavar="[ID]", help="Show this edit in full.")] = None,
    reference: Annotated[str, Option(help="Only the requests with this reference, refused ones too.")] = "",
    refused: Annotated[bool, Option("--refused", help="List refused requests too.")] = False,
) -> None:
    """List every edit, or show one."""
    if ablation_id is not None:
        context.obj.run(lambda client, _: client.get_edit(ablation_id), render.entry)
    else:
        context.obj.run(
            lambda client, _: pb.ListEditsResponse(
                revision=client.status().revision, edits=client.edits(reference=reference, include_refused=refused)
            ),
            render.history,
        )


@app.command()
def export(
    context: typer.Context,
    folder: Annotated[Path, Argument(help="A new or empty folder.")],
    revision: Annotated[int | None, Option(help="The current one by default.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write a PEFT adapter, which anyone can take off.")] = False,
) -> None:
    """Write the merged checkpoint, with its tokenizer, its chat template and a signed manifest."""
    context.obj.run(
        lambda client, draw: client.export(folder, revision=revision, adapter=adapter, on_progress=draw),
        render.exported,
    )


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app()
