"""Responses as a person reads them. Text from users and models is shown, never interpreted."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from resect.cli.figures import bias_rows
from resect.errors import NothingToForgetError, ResectError
from resect.export import Exported
from resect.v1 import surgery_pb2 as pb
from resect.v1.interpretation_pb2 import Interpretation

BAR_CELLS = 40
# Control characters but the line feed, the other line breaks, and the marks that reorder the text around them.
UNSAFE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def plain(value: object, style: str = "") -> Text:
    """Text with no markup, and with control characters spelled out so that they cannot drive the terminal."""
    return Text(UNSAFE.sub(lambda found: repr(found[0])[1:-1], str(value)), style)


def table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]], narrow: bool = False) -> RenderableType:
    """A titled table, or nothing if it has no rows."""
    grid = Table(
        box=box.SIMPLE_HEAD,
        title=plain(title, "bold") if title else None,
        title_justify="left",
        padding=(0, 0 if narrow else 1),
    )
    for header in headers:
        grid.add_column(plain(header), overflow="fold", no_wrap=header == "id")
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid if grid.row_count else Group()


def fields(*pairs: tuple[str, object]) -> Table:
    """Names and values, less the empty ones."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold")
    grid.add_column(overflow="fold")
    for name, value in pairs:
        if value != "":
            grid.add_row(plain(name), plain(value))
    return grid


def ranges(layers: Sequence[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    starts = [layer for layer in layers if layer - 1 not in layers]
    ends = [layer for layer in layers if layer + 1 not in layers]
    return ", ".join(f"{a}-{b}" if a != b else str(a) for a, b in zip(starts, ends, strict=True))


def terms(found: Iterable[pb.Term]) -> str:
    return ", ".join(f"{term.text} ({term.similarity:.2f})" for term in found)


def format_interpretation(interpretation: Interpretation) -> str:
    """Empty for an edit that was stored without one."""
    kind, subject = interpretation.kind, interpretation.subject
    if kind == "fact":
        return f"a fact about {subject!r}, removing {', '.join(map(repr, interpretation.forget_spans))}"
    return f"the {kind} {subject!r}" if subject else kind and f"a {kind}"


def format_share(message: pb.AblateResponse | pb.CascadeAttempt, field: Any) -> str:
    return f"{getattr(message, field):.0%}" if message.HasField(field) else "not measured"


def overlaps(found: Iterable[pb.Overlap]) -> RenderableType:
    rows = (
        (o.ablation_id, o.past_concept, f"{o.similarity:.2f}", f"{o.historical_perplexity_degradation:+.2f}%")
        for o in found
    )
    return table("Overlapping edits", ("id", "target", "similarity", "perplexity then"), rows)


def attempts(tried: Sequence[pb.CascadeAttempt]) -> RenderableType:
    rows = (
        (
            ranges(a.layers),
            f"{a.strength:.2g}",
            f"{a.recall:.0%}",
            format_share(a, "neighbour_retention"),
            f"{a.degradation_pct:+.2f}%" if a.degradation_pct < 1e6 else "ruined",
            "; ".join(a.failures) or "passed",
        )
        for a in tried
    )
    on_images = any(a.figures.HasField("accuracy") for a in tried)
    measures = ("bias left", "accuracy", "accuracy lost") if on_images else ("recall", "neighbours", "perplexity")
    return table("Attempts", ("layers", "strength", *measures, "guard"), rows)


def located(response: pb.LocateResponse) -> RenderableType:
    peak = max(max(entry.score for entry in response.layer_scores), 1e-9)
    bars = Table.grid(padding=(0, 1))
    bars.add_column(justify="right")
    for entry in response.layer_scores:
        chosen = entry.layer in response.layers
        bar = Text("█" * round(BAR_CELLS * entry.score / peak), "red" if chosen else "blue")
        bars.add_row(str(entry.layer), f"{entry.score:.3f}", "*" if chosen else "", bar)
    summary = fields(
        ("Revision", response.revision),
        ("Interpreted as", format_interpretation(response.interpretation)),
        ("Top layers (*)", ranges(response.layers)),
        ("auto edits", ranges(response.auto_layers)),
        ("Related terms", terms(response.related_terms)),
        ("Neighbours at risk", terms(response.neighbours)),
    )
    warning = [plain(response.warning, "yellow")] if response.warning else []
    return Group(Text("Causal score by layer", "bold"), bars, "", summary, overlaps(response.overlaps), *warning)


def ablated(r: pb.AblateResponse) -> RenderableType:
    summary = fields(
        ("Edit", r.ablation_id or "none: this was a dry run"),
        ("Revision", r.revision),
        ("Interpreted as", format_interpretation(r.interpretation)),
        ("Method", f"{r.method}, on a {r.kind}"),
        ("Already removed", "other edits hide this target, so no weight changed" * r.already_removed),
        ("Also removed", ", ".join(term.text for term in r.related_terms)),
        ("Repaired", ", ".join(r.repaired_ablation_ids)),
        ("Layer", r.debiasing.layer),
        ("Teacher", r.debiasing.teacher),
    )
    neutral = ("Neutral perplexity", f"{r.neutral_perplexity_before:.2f}", f"{r.neutral_perplexity_after:.2f}")
    probe_source = {"held_out": "held-out ", "fitted": "fitted "}.get(r.recall_source, "")
    figures = [
        (f"Recall ({r.recall_probes} {probe_source}probes)", f"{r.recall_before:.0%}", f"{r.recall_after:.0%}"),
        (
            f"Neighbours ({r.neighbour_probes} probes)",
            format_share(r, "neighbour_retention_before"),
            format_share(r, "neighbour_retention_after"),
        ),
        ("Target perplexity", f"{r.perplexity_before:.2f}", f"{r.perplexity_after:.2f}"),
        neutral,
    ]
    if r.HasField("debiasing"):
        figures = [*bias_rows(r.debiasing), *([neutral] if r.final_layers else [])]
    return Group(
        summary,
        table("", ("", "before", "after"), figures),
        attempts(r.cascade_attempts),
        table("Samples", ("prompt", "before", "after"), ((s.prompt, s.before, s.after) for s in r.samples)),
        overlaps(r.overlaps),
    )


def rolled_back(response: pb.RollbackResponse) -> RenderableType:
    return fields(
        ("Revision", response.revision),
        ("Digest", response.weights_digest),
        ("Rolled back", ", ".join(response.rolled_back_ablation_ids)),
        ("Restored", ", ".join(response.restored_ablation_ids)),
        ("Repaired", ", ".join(response.repaired_ablation_ids)),
        ("Revived", ", ".join(response.revived_ablation_ids)),
    )


def probed(response: pb.ProbeResponse) -> RenderableType:
    scored = response.HasField("answer_rank")
    return fields(
        ("Completion", response.completion),
        ("Revision", response.revision),
        ("Perplexity", f"{response.perplexity:.2f}" if response.HasField("perplexity") else ""),
        ("Next tokens", ", ".join(f"{token.text!r} {token.probability:.3f}" for token in response.next_tokens)),
        ("Answer", f"probability {response.answer_probability:.4f}, rank {response.answer_rank}" if scored else ""),
    )


def status(response: pb.GetStatusResponse) -> RenderableType:
    shape = f"{response.layer_count} layers, {response.context_tokens} tokens of context"
    return fields(
        ("Model", response.model),
        ("Shape", "an image classifier" if response.modality == "image" else shape),
        ("Bottleneck", response.bottleneck),
        ("Teacher", response.teacher),
        ("Device", f"{response.device}, {response.dtype}"),
        ("Revision", response.revision),
        ("Digest", response.weights_digest),
        ("Active edits", len(response.active_ablation_ids)),
        ("Awaiting a recheck", response.unverified_count or ""),
        ("Revived", ", ".join(response.revived_ablation_ids)),
        ("Damage budget", f"{response.damage_budget_left_pct:.2f} of {response.damage_budget_pct:g}% left"),
        ("Memory", response.memory),
        ("Memory error", response.memory_error),
        (
            "Restored from a backup of",
            response.restored_backup_time.ToJsonString() if response.HasField("restored_backup_time") else "",
        ),
    )


def state(edit: pb.Edit) -> str:
    name = pb.EditState.Name(edit.state).removeprefix("EDIT_STATE_").replace("_", " ").lower()
    is_unverified = edit.state == pb.EDIT_STATE_ACTIVE and not edit.verified and not edit.purged
    return name + ", purged" * edit.purged + ", not rechecked" * is_unverified


def history(response: pb.ListEditsResponse) -> RenderableType:
    rows = (
        (
            edit.ablation_id,
            edit.request.forget_text,
            state(edit),
            f"{edit.result.recall_after:.0%}" if edit.HasField("result") else edit.refusal_reason,
            edit.request.reference,
            f"{edit.create_time.ToDatetime():%Y-%m-%d %H:%M}",
        )
        for edit in response.edits
    )
    return table("", ("id", "target", "state", "recall", "reference", "UTC"), rows) if response.edits else "No edits."


def entry(edit: pb.Edit) -> RenderableType:
    about = fields(("Target", edit.request.forget_text), ("State", state(edit)), ("Reference", edit.request.reference))
    refusal = fields(("Refused", f"{edit.refusal_reason}: {edit.refusal_message}"))
    return Group(about, ablated(edit.result) if edit.HasField("result") else refusal)


def exported(result: Exported) -> RenderableType:
    return fields(
        ("Folder", result.folder),
        ("Revision", result.revision),
        ("Digest", result.weights_digest),
        ("Size", f"{result.total_bytes / 1e6:,.1f} MB"),
    )


def evidence(error: ResectError) -> RenderableType:
    """What a refusal rests on."""
    tried = error.prompts_tried if isinstance(error, NothingToForgetError) else ()
    return Group(
        overlaps(error.detail.overlaps),
        attempts(error.detail.cascade_attempts),
        fields(
            (
                "Interpreted as",
                "" if error.reason == "AMBIGUOUS_REQUEST" else format_interpretation(error.detail.interpretation),
            ),
            *(("Did you mean", format_interpretation(one)) for one in error.detail.interpretations),
            ("Prompts tried", " | ".join(map(repr, tried))),
            ("Stored as", error.detail.ablation_id),
        ),
    )
