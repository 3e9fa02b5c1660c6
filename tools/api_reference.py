"""Writes docs/api.md from the comments in proto/: `python -m tools.api_reference`. A test fails when it is stale."""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    MethodDescriptorProto,
    ServiceDescriptorProto,
)

from resect.console.gateway import path_of

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
PACKAGE = ".resect.v1."
PREFACE = """\
# API reference

<!-- Generated from proto/ by `python -m tools.api_reference`. Edit the comments there. -->

The gRPC service is `resect.v1.SurgeryService`. The [HTTP gateway](console.md#http-gateway) serves the same messages as
JSON, and [examples/node](../examples/node/forget.js) is a client generated for another language.
"""


class Source:
    """One file. A declaration's place is the path of field numbers and indices that leads to it in the descriptor."""

    def __init__(self, file: FileDescriptorProto) -> None:
        self.file = file
        self._comments = {tuple(one.path): one.leading_comments for one in file.source_code_info.location}

    def comment(self, *place: int) -> str:
        paragraphs = (" ".join(paragraph.split()) for paragraph in self._comments[place].split("\n\n"))
        return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", "\n\n".join(paragraphs))

    def services(self) -> Iterator[str]:
        for index, service in enumerate(self.file.service):
            place = FileDescriptorProto.SERVICE_FIELD_NUMBER, index
            yield self.comment(*place)
            yield "## RPCs"
            rows = (
                (*_signature(method), self.comment(*place, ServiceDescriptorProto.METHOD_FIELD_NUMBER, number))
                for number, method in enumerate(service.method)
            )
            yield _table(("RPC", "HTTP POST", "Messages", "What it does"), rows)

    def types(self) -> Iterator[str]:
        yield f"## {Path(self.file.name).name}"
        for index, message in enumerate(self.file.message_type):
            place = FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER, index
            yield f"### {message.name}"
            yield self.comment(*place)
            rows = [
                (f"`{field.name}`", _type(field, message), self.comment(*place, DescriptorProto.FIELD_FIELD_NUMBER, i))
                for i, field in enumerate(message.field)
            ]
            if rows:
                yield _table(("Field", "Type", "Meaning"), rows)
        for index, enum in enumerate(self.file.enum_type):
            place = FileDescriptorProto.ENUM_TYPE_FIELD_NUMBER, index
            yield f"### {enum.name}"
            yield self.comment(*place)
            values = (
                (f"`{value.name}`", self.comment(*place, EnumDescriptorProto.VALUE_FIELD_NUMBER, i))
                for i, value in enumerate(enum.value)
            )
            yield _table(("Value", "Meaning"), values)


def reference() -> str:
    """The generated stubs hold no comments, so buf compiles the sources again."""
    command = [str(Path(sys.executable).with_name("buf")), "build", "--as-file-descriptor-set", "--exclude-imports"]
    compiled = FileDescriptorSet.FromString(subprocess.check_output([*command, "--output", "-"], cwd=ROOT))
    sources = [Source(file) for file in sorted(compiled.file, key=lambda file: (not file.service, file.name))]
    blocks = [block for part in (Source.services, Source.types) for source in sources for block in part(source)]
    return "\n\n".join([PREFACE.strip(), *blocks]) + "\n"


def _signature(method: MethodDescriptorProto) -> tuple[str, str, str]:
    sides = (
        (method.client_streaming, method.input_type, "request"),
        (method.server_streaming, method.output_type, "response"),
    )
    messages = ", ".join(_link(name, f"{word} stream" if streams else word) for streams, name, word in sides)
    return method.name, "" if method.client_streaming else f"`{path_of(method.name)}`", messages


def _type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            return f"map of {_type(entry.field[0], entry)} to {_type(entry.field[1], entry)}"
    name = _link(field.type_name) or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == FieldDescriptorProto.LABEL_REPEATED:
        return f"repeated {name}"
    if field.proto3_optional:
        return f"optional {name}"
    return f"{name}, one of `{message.oneof_decl[field.oneof_index].name}`" if field.HasField("oneof_index") else name


def _link(type_name: str, text: str = "") -> str:
    name = type_name.removeprefix(PACKAGE)
    return f"[{text or name}](#{name.lower()})" if type_name.startswith(PACKAGE) else name.lstrip(".")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in (headings, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(headings) + "|", *(f"| {line} |" for line in lines[1:])])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8", newline="\n")
