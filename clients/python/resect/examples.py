"""Sets of examples, as people keep them: folders of images, lists of texts, and tables of either."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from grpc import StatusCode

from resect.audit.digests import CHUNK_BYTES
from resect.errors import InputFileError, InvalidRequestError
from resect.limits import MAX_EXAMPLES, READ_AHEAD_BYTES
from resect.tables import Columns, read_table
from resect.v1 import concepts_pb2

TEXTS = Columns(("text",), ("label", "group", "pair"))
IMAGES = Columns(("file_name",), ("label", "group", "pair"))
METADATA = ("metadata.csv", "metadata.jsonl")
# What file managers leave in a folder.
LITTER = ("thumbs.db", "desktop.ini", "__macosx")
MAX_IMAGE_BYTES = 32 << 20


@dataclass(frozen=True)
class Example:
    """A text, or an image as its file's bytes or path. concepts.proto says what `label`, `group` and `pair` mean."""

    text: str = ""
    image: bytes | os.PathLike[str] = b""
    label: str | int = ""
    group: str | int = ""
    pair: str | int = ""
    name: str = ""


type Source = str | os.PathLike[str] | Iterable[Example | str]
"""A folder or a file, or the examples themselves. Among those, a string is a text."""


def read_examples(path: str | os.PathLike[str], *, paired: bool = False) -> list[Example]:
    """A file of texts; a folder with a metadata table; or a folder of images, each labelled by its subfolder.

    With `paired`, images of the same name in different subfolders make a pair.
    """
    path = Path(path)
    if not path.is_dir():
        rows = read_table(path, TEXTS)
        return [Example(**row, name=f"{path.name}, row {number}") for number, row in enumerate(rows, 1)]
    if table := next((path / name for name in METADATA if (path / name).exists()), None):
        return [_listed(path, row.pop("file_name"), row) for row in read_table(table, IMAGES)]
    files = sorted(_files(path, path))
    if not files:
        raise InputFileError(f"{path} holds no images")
    examples = [Example(image=path / f, label="".join(f.parts[:-1][:1]), name=f.as_posix()) for f in files]
    if not paired:
        return examples
    keys = [Path(*file.parts[1:] or file.parts).with_suffix("").as_posix() for file in files]
    return [replace(example, pair=key) for example, key in zip(examples, keys, strict=True)]


def _listed(folder: Path, name: str, cells: dict[str, str]) -> Example:
    path = folder / name.replace("\\", "/")
    if not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder)):  # noqa: PTH100 (links are fine)
        raise InputFileError(f"the table in {folder} names {name}, which is outside it")
    return Example(image=path, name=name, **cells)


def _files(folder: Path, root: Path) -> Iterator[Path]:
    try:
        entries = [p for p in folder.iterdir() if not p.name.startswith(".") and p.name.lower() not in LITTER]
    except OSError as error:
        raise InputFileError(f"cannot read {folder}: {error.strerror}") from error
    for entry in entries:
        yield from _files(entry, root) if entry.is_dir() else [entry.relative_to(root)]


def image_bytes(image: bytes | str | os.PathLike[str], name: str) -> bytes:
    try:
        with io.BytesIO(image) if isinstance(image, bytes) else Path(image).open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InputFileError(f"cannot read {image!s}: {error.strerror}") from error
    if len(data) > MAX_IMAGE_BYTES:
        raise InputFileError(f"{name}: an image may have {MAX_IMAGE_BYTES >> 20} MiB")
    return data


class Upload:
    """The messages of one set. gRPC would hide an error raised while it iterates, so `check` raises it afterwards."""

    def __init__(self, source: Source, paired: bool) -> None:
        examples = read_examples(source, paired=paired) if isinstance(source, str | os.PathLike) else source
        self._examples = _check_example_count(Example(item) if isinstance(item, str) else item for item in examples)
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[concepts_pb2.UploadExamplesRequest]:
        try:
            for example in self._examples:
                yield from _pieces(example)
        except Exception as error:
            self._error = error
            # The daemon refuses an empty example, and so stores nothing of the set.
            yield concepts_pb2.UploadExamplesRequest()

    def check(self) -> None:
        if self._error:
            raise self._error from None


def _check_example_count(examples: Iterator[Example]) -> Iterator[Example]:
    """Counts up to READ_AHEAD_BYTES of `examples` before any is sent, and returns them all. A path takes no bytes."""
    buffer, buffered_bytes = list[Example](), 0
    for example in examples:
        buffer.append(example)
        if len(buffer) > MAX_EXAMPLES:
            message = f"example {len(buffer)}: a set may hold {MAX_EXAMPLES:,} examples"
            raise InvalidRequestError(message, "INVALID_REQUEST", StatusCode.INVALID_ARGUMENT)
        buffered_bytes += len(example.text) + (len(example.image) if isinstance(example.image, bytes) else 0)
        if buffered_bytes > READ_AHEAD_BYTES:
            break
    return chain(buffer, examples)


def _pieces(example: Example) -> Iterator[concepts_pb2.UploadExamplesRequest]:
    name = example.name or ("" if isinstance(example.image, bytes) else os.fspath(example.image))
    data = image_bytes(example.image, name)
    yield concepts_pb2.UploadExamplesRequest(
        name=printable(name),
        text=example.text,
        image=data[:CHUNK_BYTES],
        label=printable(str(example.label)),
        group=str(example.group),
        pair=printable(str(example.pair)),
    )
    for start in range(CHUNK_BYTES, len(data), CHUNK_BYTES):
        yield concepts_pb2.UploadExamplesRequest(image=data[start : start + CHUNK_BYTES], continues=True)


def printable(name: str) -> str:
    """A file's name need not be UTF-8, and a message's text must be."""
    return name.encode(errors="backslashreplace").decode()
