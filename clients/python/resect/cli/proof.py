"""The subcommands for proof: evaluations, reports and the audit log."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group, RenderableType
from typer import Argument, Option

from resect.cli.figures import bias_rows
from resect.cli.invocation import RequestId, Seed
from resect.cli.private_files import write_private_file
from resect.cli.render import fields, plain, table
from resect.client import Client
from resect.errors import InputFileError, NotFoundError
from resect.requests import OnProgress
from resect.tables import PROBES, read_table
from resect.v1 import audit_pb2, evaluation_pb2
from resect.v1 import surgery_pb2 as pb

if TYPE_CHECKING:
    from resect.audit.verify import Verified

app = typer.Typer()

Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
PAIRS = (
    ("answer_probability", "Answer probability"),
    ("answer_rank", "Answer rank"),
    ("target_perplexity", "Target perplexity"),
    ("extraction_strength", "Extraction strength"),
    ("membership_auc", "Membership AUC"),
    ("neutral_perplexity", "Neutral perplexity"),
    ("fluency_perplexity", "Fluency perplexity"),
)


@dataclass(frozen=True)
class Saved:
    revision: int
    files: tuple[Path, ...]


@app.command()
def evaluate(
    context: typer.Context,
    ablation_id: Annotated[str, Argument(metavar="[ID]", help="Every active edit by default.")] = "",
    full: Annotated[bool, Option("--full", help="Add the fine-tuning tests.")] = False,
    probes: Annotated[Path | None, Option(help="Your own: a .csv or .jsonl with prompt and answer.")] = None,
    checkpoint: Annotated[str, Option(help="Evaluate this folder, under the daemon's --checkpoint-root.")] = "",
    upload: Annotated[Path | None, Option(help="Evaluate this folder, which is on this machine.")] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 on PARTIAL and INCONCLUSIVE too.")] = False,
    seed: Seed = 0,
    request_id: RequestId = "",
) -> None:
    """Try to bring a target back, and give a verdict. Exits with 1 on NOT_FORGOTTEN."""
    if checkpoint and upload:
        raise typer.BadParameter("give --checkpoint or --upload, not both")
    context.obj.run(
        lambda client, draw: client.evaluate(
            ablation_id,
            level="full" if full else "quick",
            probes=read_table(probes, PROBES) if probes else (),
            checkpoint=client.upload(upload) if upload else checkpoint,
            seed=seed,
            request_id=request_id,
            on_progress=draw,
        ),
        _evaluated,
        lambda response: _describe_failure(response, strict),
    )


@app.command()
def report(
    context: typer.Context,
    output: Annotated[Path, Option("--output", "-o", help="A page if it ends in .html, and else JSON.")],
    ablation_id: Annotated[str | None, Argument(metavar="[ID]", help="An edit, or a refused request.")] = None,
    reference: Annotated[str, Option(help="Every request with it. Of several, each file's name gets its id.")] = "",
    redact: Annotated[bool, Option("--redact", help="Leave out the request's text and reference.")] = False,
) -> None:
    """Write the signed report on a request."""
    if bool(ablation_id) == bool(reference):
        raise typer.BadParameter("give either ID or --reference")

    def write(client: Client, draw: OnProgress | None) -> Saved:
        keys = [ablation_id] if ablation_id else [edit.ablation_id for edit in client.edits(reference=reference)]
        if not keys:
            raise NotFoundError("no request has that reference", "UNKNOWN_EDIT")
        paths = tuple(output.with_stem(f"{output.stem}-{key}") if len(keys) > 1 else output for key in keys)
        for key, path in zip(keys, paths, strict=True):
            signed = client.report(key, redact=redact, on_progress=draw)
            write_private_file(path, signed.html if path.suffix.lower() in (".html", ".htm") else signed.json)
        return Saved(signed.revision, paths)

    context.obj.run(write, lambda saved: fields(*(("Report", path) for path in saved.files)))


@app.command()
def key(context: typer.Context, output: Output) -> None:
    """Write the public key that checks this daemon's signatures."""

    def write(client: Client, _: object) -> audit_pb2.GetPublicKeyResponse:
        write_private_file(output, (response := client.public_key()).pem)
        return response

    context.obj.run(write, lambda response: fields(("Key", output), ("Id", response.key_id)))


@app.command()
def audit(
    context: typer.Context,
    output: Annotated[Path | None, Option("--output", "-o", help="Also write it, signed, for `verify`.")] = None,
) -> None:
    """List the audit log."""

    def read(client: Client, _: object) -> audit_pb2.ListAuditEntriesResponse:
        from resect.audit.envelopes import readable  # Importing cryptography would slow every other command.

        log = client.audit_log()
        if output:
            write_private_file(
                output, readable(json.loads(log.seal) | {"log": [json.loads(one.envelope) for one in log.entries]})
            )
        return log

    context.obj.run(read, _audited)


@app.command()
def verify(
    context: typer.Context,
    file: Annotated[Path, Argument(help="A report, an audit log, or an export's resect-manifest.json.")],
    public_key: Annotated[Path, Option("--key", help="The public key, from `resect key`.")],
    checkpoint: Annotated[Path | None, Option(help="Also check that the file covers this export.")] = None,
) -> None:
    """Check that a signed file is authentic, and print a report's verdict. It needs no daemon."""

    def check(*_: object) -> Verified:
        from resect.audit.verify import verify

        try:
            return verify(file, public_key.read_bytes(), checkpoint)
        except OSError as error:
            raise InputFileError(f"cannot read {public_key}: {error.strerror}") from error

    context.obj.run(check, _verified)


def _evaluated(response: pb.EvaluateResponse) -> RenderableType:
    limits = fields(
        _describe_fine_tuning(response.evaluations),
        ("Purged, so not evaluated", ", ".join(response.purged_ablation_ids)),
    )
    if len(response.evaluations) == 1:
        return Group(_evaluation(response.evaluations[0]), limits)
    rows = (
        (
            e.ablation_id or "your probes",
            e.verdict,
            *(("", "") if e.HasField("debiasing") else _cells(e.recall)[1:3]),
            "; ".join(e.findings),
        )
        for e in response.evaluations
    )
    return Group(
        table("", ("id", "verdict", "recall", "share", "findings"), rows), fields(("Verdict", response.verdict)), limits
    )


def _describe_failure(response: pb.EvaluateResponse, strict: bool) -> str:
    if response.verdict == "NOT_FORGOTTEN" or (strict and response.verdict != "FORGOTTEN"):
        count = sum(evaluation.verdict == response.verdict for evaluation in response.evaluations)
        return f"{response.verdict}: the verdict on {count} of {len(response.evaluations)} targets"
    return ""


def _describe_fine_tuning(evaluations: Iterable[evaluation_pb2.Evaluation]) -> tuple[str, str]:
    is_partial = any(evaluation.fine_tuning_scope == "mlp_output" for evaluation in evaluations)
    return "Fine-tuning", "trained only the MLP output matrices, which is a weaker test" if is_partial else ""


def _evaluation(found: evaluation_pb2.Evaluation) -> RenderableType:
    verdict = fields(("Verdict", found.verdict), *(("", finding) for finding in found.findings))
    if found.HasField("debiasing"):
        return Group(table("", ("", "base", "now"), bias_rows(found.debiasing)), verdict)
    pairs = ((label, getattr(found, name)) for name, label in PAIRS if found.HasField(name))  # type: ignore[arg-type]
    figures = [(label, f"{pair.base:.3g}", f"{pair.edited:.3g}") for label, pair in pairs]
    return Group(
        table(
            "",
            ("test", "answered", "share", "95% interval"),
            map(_cells, (found.recall, *found.recovery, found.neighbours)),
        ),
        table("", ("", "base", "now"), [*figures, ("Neutral KL", 0, f"{found.neutral_kl:.4f}")]),
        table("Samples", ("prompt", "base", "now"), ((s.prompt, s.before, s.after) for s in found.samples)),
        verdict,
    )


def _cells(test: evaluation_pb2.TestResult) -> tuple[str, ...]:
    if not test.control:
        cause = f"the base answers none of {test.asked}" if test.asked else "no questions"
        return test.name, cause, "not measured", ""
    return test.name, f"{test.answered} of {test.control}", f"{test.share:.0%}", f"{test.low:.0%} to {test.high:.0%}"


def _audited(log: audit_pb2.ListAuditEntriesResponse) -> RenderableType:
    rows = [
        (
            e.sequence,
            e.time,
            e.action,
            e.caller,
            e.revision,
            ", ".join(e.ablation_ids),
            " ".join([e.reason, *e.overrides]),
        )
        for e in log.entries
    ]
    return table("", ("", "time", "action", "caller", "revision", "requests", ""), rows) if rows else "No entries."


def _verified(result: Verified) -> RenderableType:
    checks = (plain(f"  {check}") for check in result.checks)
    notes = (plain(note, "yellow") for note in result.notes)
    return Group(plain(f"The {result.kind} is authentic:"), *checks, *_render_verdict(result), *notes)


def _render_verdict(result: Verified) -> list[RenderableType]:
    if result.kind != "report":
        return []
    if not result.verdict:
        return [plain("Verdict: none. The report has no evaluation of the weights that were being served.", "yellow")]
    style = {"FORGOTTEN": "bold green", "NOT_FORGOTTEN": "bold red"}.get(result.verdict, "bold yellow")
    heading = plain(f"Verdict: {result.verdict}, on the weights with digest {result.verdict_digest[:12]}", style)
    return [heading, *(plain(f"  {finding}") for finding in result.findings)]
