"""Uploaded sets of examples. Each is one file in the state folder, named by its hash."""

import json
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from resect.limits import MAX_EXAMPLES, READ_AHEAD_BYTES
from resect_server.debias.examples import Examples, padded
from resect_server.engine.requests import SET_NAME
from resect_server.engine.resident import Resident
from resect_server.errors import Busy, InvalidRequest
from resect_server.ledger.files import EXAMPLES, TensorFiles, sync_folder
from resect_server.model.classifier import Classifier
from resect_server.model.images import MAX_BYTES, check_image, decode
from resect_server.model.network import Network
from resect_server.model.vocabulary import Tokens

MAX_SET_BYTES = 2 << 30
MAX_TEXT_TOKENS = 512
MAX_CHARACTERS_PER_TOKEN = 100
MAX_LABEL_CHARACTERS = 256
MAX_HEADER_BYTES = 1024
UNUSED_SETS, UNUSED_BYTES = 256, 8 << 30
# Puts something else at position 0, the attention sink, whose state says nothing of its token.
CARRIER = "About"

_uploading = threading.Semaphore(2)
# Probes decode their images on gRPC's threads, of which there are hundreds.
_decoding = threading.Semaphore(2)
_writing = threading.Lock()


@dataclass(frozen=True)
class Piece:
    name: str
    text: str
    image: bytes
    label: str
    group: str
    pair: str
    continues: bool


@dataclass(frozen=True)
class Uploaded:
    revision: int
    examples: str
    count: int


def receive(resident: Resident, pieces: Iterable[Piece]) -> Uploaded:
    """Stores a whole set or nothing. Images are kept at the model's own size, and texts as its tokens."""
    if not _uploading.acquire(blocking=False):
        raise Busy("other sets are being uploaded: try again later")
    try:
        examples = _gathered(resident.model, pieces)
        columns = json.dumps([examples.labels, examples.groups, examples.pairs]).encode()
        data = save({"inputs": examples.inputs, "columns": torch.frombuffer(bytearray(columns), dtype=torch.uint8)})
        with _writing:
            name = TensorFiles(_folder(resident)).write(data)
            _evict(resident)
        return Uploaded(resident.revision.number, name, len(examples))
    finally:
        _uploading.release()


def stored(resident: Resident, name: str, field: str) -> Examples:
    try:
        os.utime(_path(resident, name))
    except FileNotFoundError:
        raise InvalidRequest(f"{field}: there is no set {name}: upload it again") from None
    tensors = TensorFiles(_folder(resident)).read(name)
    return Examples(tensors["inputs"], *map(tuple, json.loads(tensors["columns"].numpy().tobytes())))


def in_use(resident: Resident) -> set[str]:
    """The sets that stored and waiting requests name. Rechecks, Evaluate and reports go back to them."""
    if not _folder(resident).exists():
        return set()
    table = resident.ledger.operations
    waiting = (task for record in table.unfinished() for task in table.tasks(record.name, record.total))
    requests = chain(waiting, (edit.request for edit in resident.ledger.scan()))
    return {name for request in requests for name in SET_NAME.findall(request)}


def sweep(resident: Resident) -> None:
    """At the start, so that no set outlives a purge that was cut short."""
    if paths := [path for path in _folder(resident).glob("*") if _is_set_file(path)]:
        used_paths = {_path(resident, name) for name in in_use(resident)}
        _delete_set_files(set(paths) - used_paths)


@contextmanager
def following_purge(resident: Resident) -> Iterator[None]:
    """Deletes the sets that no request names any longer."""
    before = in_use(resident)
    try:
        yield
    finally:
        _discard(resident, before - in_use(resident))


def _discard(resident: Resident, names: Iterable[str]) -> None:
    _delete_set_files(_path(resident, name) for name in names)


def _delete_set_files(paths: Iterable[Path]) -> None:
    set_paths = list(filter(_is_set_file, paths))
    for path in set_paths:
        path.unlink(missing_ok=True)
    if set_paths:
        sync_folder(set_paths[0].parent)


def _is_set_file(path: Path) -> bool:
    """Whether `receive` wrote it, by its name and its safetensors header. The directory may hold a user's files too."""
    has_set_name = SET_NAME.fullmatch(path.stem) and path.suffix in (".safetensors", ".partial")
    if has_set_name and path.is_file(follow_symlinks=False):
        with suppress(OSError, ValueError, TypeError, RecursionError), path.open("rb") as file:
            if not (length := file.read(8)):
                return path.suffix == ".partial"
            header = json.loads(file.read(min(int.from_bytes(length, "little"), MAX_HEADER_BYTES)))
            return set(header) == {"inputs", "columns"}
    return False


def tokens_of(network: Network, text: str, name: str) -> Tokens:
    """A text whose last token is to be read. A space at its end would be that token, so it goes."""
    vocabulary, limit = network.vocabulary, _check_text(network, text, name)
    if len(tokens := vocabulary.encode(text.rstrip())) > limit:
        raise InvalidRequest(f"{name}: a text may have {limit} tokens")
    return tokens if len(tokens) > 1 else vocabulary.encode(f"{CARRIER} {text.strip()}")


def _check_text(network: Network, text: str, name: str) -> int:
    """The checks that need no tokenizer. Returns the limit in tokens."""
    limit = min(MAX_TEXT_TOKENS, network.context)
    if not text.strip():
        raise InvalidRequest(f"{name}: a language model's example is a text, and must not be empty")
    if len(text) > MAX_CHARACTERS_PER_TOKEN * limit:
        raise InvalidRequest(f"{name}: a text may have {limit} tokens")
    return limit


def _gathered(model: Network | Classifier, pieces: Iterable[Piece]) -> Examples:
    texts: list[Tokens] = []
    images: list[Tensor] = []
    columns = []
    for piece in _read_ahead(_check_examples(model, _joined(pieces))):
        columns.append((piece.label, piece.group, piece.pair))
        if isinstance(model, Network):
            texts.append(tokens_of(model, piece.text, piece.name))
        else:
            images.append(pixels_of(model, piece.name, piece.image))
    if not columns:
        raise InvalidRequest("the set has no examples")
    return Examples(torch.stack(images) if images else padded(texts), *zip(*columns, strict=True))


def _check_examples(model: Network | Classifier, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Checks the count and each size without decoding anything. Yields each example named, with its cells stripped."""
    max_count = MAX_EXAMPLES
    if not isinstance(model, Network):
        max_count = min(max_count, MAX_SET_BYTES // model.lens.shape.numel())
    for number, piece in enumerate(pieces, 1):
        name = piece.name[:200] or f"example {number}"
        if number > max_count:
            raise InvalidRequest(f"{name}: a set for this model may hold {max_count:,} examples")
        label, group, pair = cells = [cell.strip() for cell in (piece.label, piece.group, piece.pair)]
        if max(map(len, cells)) > MAX_LABEL_CHARACTERS:
            raise InvalidRequest(f"{name}: a label, group or pair may have {MAX_LABEL_CHARACTERS} characters")
        if isinstance(model, Network):
            _check_text(model, "" if piece.image else piece.text, name)
        elif piece.text:
            raise InvalidRequest(f"{name}: a classifier's example is an image, not a text")
        else:
            check_image(name, piece.image)
        yield Piece(name, piece.text, piece.image, label, group, pair, continues=False)


def _read_ahead(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Yields a piece only once the stream has ended, or READ_AHEAD_BYTES are buffered."""
    buffer, buffered_bytes = deque[Piece](), 0
    for piece in pieces:
        buffer.append(piece)
        buffered_bytes += len(piece.text) + len(piece.image)
        while buffered_bytes > READ_AHEAD_BYTES:
            oldest = buffer.popleft()
            buffered_bytes -= len(oldest.text) + len(oldest.image)
            yield oldest
    while buffer:
        yield buffer.popleft()


def pixels_of(classifier: Classifier, name: str, data: bytes) -> Tensor:
    with _decoding:
        pixels = classifier.lens.pixels(decode(name, data, allow_reduction=classifier.lens.is_resizing))
    if pixels.shape != classifier.lens.shape:
        raise InvalidRequest(f"{name}: the model's image processor does not bring it to one fixed size")
    return pixels


def _joined(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Whole examples. One that grows past the limit is given up at once, to be refused."""
    first, image = None, bytearray()
    for piece in pieces:
        if first and piece.continues:
            image += piece.image
        else:
            if first:
                yield replace(first, image=bytes(image))
            first, image = piece, bytearray(piece.image)
        if len(image) > MAX_BYTES:
            break
    if first:
        yield replace(first, image=bytes(image))


def _evict(resident: Resident) -> None:
    """Of the sets that no request names, those used longest ago go first."""

    def surplus(paths: list[Path]) -> list[str]:
        sizes = accumulate(path.stat().st_size for path in paths)
        return [
            p.stem
            for i, (p, size) in enumerate(zip(paths, sizes, strict=True))
            if i >= UNUSED_SETS or size > UNUSED_BYTES
        ]

    set_paths = filter(_is_set_file, _folder(resident).glob("*.safetensors"))
    newest = sorted(set_paths, key=lambda path: -path.stat().st_mtime)
    if surplus(newest):
        used = in_use(resident)
        _discard(resident, surplus([path for path in newest if path.stem not in used]))


def _folder(resident: Resident) -> Path:
    return resident.settings.state_dir / EXAMPLES


def _path(resident: Resident, name: str) -> Path:
    return _folder(resident) / f"{name}.safetensors"
