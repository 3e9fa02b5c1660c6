"""A bias's figures as a person reads them."""

from collections.abc import Iterator

from resect.v1 import concepts_pb2

GROUPS = 4
FIGURES = (
    ("bias", "bias", "{:.3f}"),
    ("composite_bias", "bias on composites", "{:.3f}"),
    ("accuracy", "accuracy", "{:.1%}"),
    ("worst_group_accuracy", "worst group", "{:.1%}"),
    ("retention", "answers retained", "{:.0%}"),
)


def bias_rows(found: concepts_pb2.Debiasing) -> Iterator[tuple[str, str, str]]:
    """Each figure's name, and its value before and after."""
    sets = ("Validation", found.before, found.after), ("Test", found.test_before, found.test_after)
    for title, before, after in sets:
        for field, name, form in FIGURES:
            if before.HasField(field):  # type: ignore[arg-type]
                yield f"{title}: {name}", form.format(getattr(before, field)), form.format(getattr(after, field))
        then = {group.group: f"{group.accuracy:.1%}" for group in before.groups}
        for group in after.groups[:GROUPS]:
            yield f"  {group.group} ({group.count})", then.get(group.group, ""), f"{group.accuracy:.1%}"
