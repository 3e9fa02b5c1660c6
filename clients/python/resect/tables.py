"""Lists that people keep in files: plain text, CSV as spreadsheets save it, and JSON Lines."""

import csv
import difflib
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from resect.errors import InputFileError

SEPARATORS = ",;\t|"
TITLE_ROWS = 20
LIST_SEPARATOR = re.compile(r"(?<!\\)\|")
MISSPELLING_SIMILARITY = 0.85
MAX_LISTED_COLUMNS, MAX_LISTED_CHARACTERS = 30, 40

type Row = dict[str, Any]
type Cells = list[tuple[str, Any]]
"""One row as (column name, value) pairs. A list column can occur more than once."""


@dataclass(frozen=True)
class Columns:
    """The schema of a table. A plain-text file is accepted if `required` has exactly one column.

    lists: columns with several values. In CSV they can be repeated, and `|` separates the values in a cell.
    text_lists: like `lists`, but the values are free text, so a cell is never split.
    choices: the allowed values of a column, matched case-insensitively.
    show_header: whether errors may quote the first row. Leave it unset for files that contain secrets.
    mapping_option: the CLI option that supplies `column_mapping`, for error messages.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    text_lists: tuple[str, ...] = ()
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    show_header: bool = False
    mapping_option: str = ""

    @property
    def all(self) -> tuple[str, ...]:
        return (*self.required, *self.optional, *self.repeatable)

    @property
    def repeatable(self) -> tuple[str, ...]:
        return (*self.lists, *self.text_lists)


TARGETS = Columns(
    required=("forget_text",),
    optional=("kind", "reference", "subject", "language"),
    lists=("aliases", "forget_spans"),
    text_lists=("forget_examples", "retain_examples"),
    choices={"kind": ("concept", "fact", "passage")},
    show_header=True,
    mapping_option="--column",
)
PROBES = Columns(("prompt", "answer"), show_header=True)
EXAMPLES = Columns(("text",), show_header=True)
SENTINELS = Columns(("concept", "language", "word"), show_header=True)


def read_table(
    file: str | os.PathLike[str], columns: Columns, column_mapping: Mapping[str, str] | None = None
) -> list[Row]:
    """Returns the non-empty cells of each row, by column. The suffix of `file` selects the format.

    `column_mapping` maps column names in the file to names in `columns`, or to "" to ignore the column.
    """
    return [row for _, row in read_located_rows(file, columns, column_mapping)]


def read_located_rows(
    file: str | os.PathLike[str], columns: Columns, column_mapping: Mapping[str, str] | None = None
) -> list[tuple[str, Row]]:
    """Like `read_table`, but returns each row with its location, such as "line 7" or "record 3"."""
    path = Path(file)
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).replace("\xa0", " ")
    except OSError as error:
        raise InputFileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputFileError(f"{path} is not UTF-8 text: save it as that (in Excel, as CSV UTF-8)")
    if text.lstrip().startswith("```"):
        raise InputFileError(f"{path} begins with a Markdown fence: take out the lines of backticks")
    parsers = dict.fromkeys((".csv", ".tsv"), _parse_csv) | dict.fromkeys((".jsonl", ".ndjson", ".json"), _parse_json)
    parse = parsers.get(path.suffix.lower(), _parse_lines)
    try:
        resolver = _ColumnResolver(columns, column_mapping or {})
        rows = [(location, _validate_row(location, cells, columns)) for location, cells in parse(text, resolver)]
    except ValueError as error:
        raise InputFileError(f"{path}: {error}") from None
    if not rows:
        raise InputFileError(f"{path} holds no rows")
    return rows


class _ColumnResolver:
    """Translates the column names of a file to those of the schema."""

    def __init__(self, columns: Columns, column_mapping: Mapping[str, str]) -> None:
        self.columns = columns
        self.mapping = {_normalize_name(source): _normalize_name(name) for source, name in column_mapping.items()}
        self._sources = list(column_mapping)
        if unknown := [name for name in self.mapping.values() if name and name not in columns.all]:
            raise ValueError(f"cannot map a column to {unknown[0]!r}; the fields are {', '.join(columns.all)}")

    def resolve_name(self, label: str) -> str | None:
        """Returns the schema's name for `label`, "" if the mapping ignores it, or None if it is unknown."""
        name = _normalize_name(label)
        if name in self.mapping:
            return self.mapping[name]
        if name in self.columns.all:
            return name
        # "Alias", "Alias 2" and "Alias(es)" all select `aliases`.
        stem = re.sub(r"_?(\(e?s\)|\.?\d+)$", "", name)
        return next((one for one in self.columns.repeatable if one in (stem, f"{stem}s", f"{stem}es")), None)

    def check_mapping(self, labels: Sequence[str]) -> None:
        """Raises if the mapping names a column that is not among `labels`."""
        names = set(map(_normalize_name, labels))
        if missing := [source for source in self._sources if _normalize_name(source) not in names]:
            raise ValueError(f"there is no column {missing[0]!r} to map; the columns are {_format_labels(labels)}")

    def check_spelling(self, labels: Sequence[str]) -> None:
        """Raises if an unknown column resembles one that the header lacks, since ignoring it would drop data."""
        absent = sorted(set(self.columns.all) - set(map(self.resolve_name, labels)))
        for label in (label.strip() for label in labels if self.resolve_name(label) is None):
            for name in difflib.get_close_matches(_normalize_name(label), absent, 1, MISSPELLING_SIMILARITY):
                option = self.columns.mapping_option
                hint = f", or give {option} '{label}={name}' to read it or {option} '{label}=' to ignore it"
                raise ValueError(f"the unknown column {label!r} resembles {name}: rename it{hint if option else ''}")


def _normalize_name(label: str) -> str:
    visible = re.sub("[\u200b-\u200f\u202a-\u202e\ufeff]", "", label)
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", visible.strip())).lower()


def _format_labels(labels: Sequence[str]) -> str:
    shown = [label.strip()[:MAX_LISTED_CHARACTERS] for label in labels if label.strip()]
    return ", ".join(shown[:MAX_LISTED_COLUMNS])


def _is_plausible_value(name: str) -> bool:
    """Whether a line that equals the column name could be data: "Text" could, and "forget_text" could not."""
    return "_" not in name


def _validate_row(location: str, cells: Cells, columns: Columns) -> Row:
    row: Row = {}
    for name, value in cells:
        values = value if isinstance(value, list) and name in columns.repeatable else [value]
        if any(isinstance(one, bool) or not isinstance(one, str | int | None) for one in values):
            raise ValueError(f"{location}: {name} must be text")
        if not (texts := [str(one).strip() for one in values if one is not None and str(one).strip()]):
            continue
        if name in columns.repeatable:
            row.setdefault(name, []).extend(texts)
        elif name in row:
            raise ValueError(f"{location} has {name} twice")
        else:
            row[name] = texts[0]
    for name, choices in columns.choices.items():
        if name in row:
            if row[name].lower() not in choices:
                value = row[name][:MAX_LISTED_CHARACTERS]
                raise ValueError(f"{location}: {name} is {value!r}, and must be one of {', '.join(choices)}")
            row[name] = row[name].lower()
    if missing := [name for name in columns.required if name not in row]:
        raise ValueError(f"{location} has no {missing[0]}")
    return row


def _parse_lines(text: str, resolver: _ColumnResolver) -> Iterator[tuple[str, Cells]]:
    """One value per line. Only the first line can be a header."""
    [column, *others] = required = resolver.columns.required
    if others or resolver.mapping or re.match(r'[\s\[]*\{\s*"', text) or _has_table_header(text, resolver):
        raise ValueError(f"a table with the columns {', '.join(required)} needs a name ending in .csv or .jsonl")
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    has_header = bool(lines) and _normalize_name(lines[0][1]) == column
    for number, line in lines[has_header:]:
        if _is_plausible_value(column) or _normalize_name(line) != column:
            yield f"line {number}", [(column, line)]
        elif not has_header:
            raise ValueError(f"line {number} is the header {column}, but is not the first line: move it or delete it")


def _has_table_header(text: str, resolver: _ColumnResolver) -> bool:
    """Whether a plain-text file has a header of several columns. Below line 1, "Text, ..." is taken for data."""
    header = _find_header(text.lstrip(), resolver)
    if header is None or len(header.names) < 2:
        return False
    known_names = set(filter(None, header.names))
    return header.index == 0 or len(known_names) > 1 or not _is_plausible_value(resolver.columns.required[0])


class _JsonObject(tuple[tuple[str, Any], ...]):
    """The members of an object. A dict would drop all but the last value of a duplicate key."""


def _parse_json(text: str, resolver: _ColumnResolver) -> Iterator[tuple[str, Cells]]:
    """Concatenated values, or one array of them. A string is the value of the first required column."""
    decoder, values, position = json.JSONDecoder(object_pairs_hook=_JsonObject), [], 0
    while start := re.compile(r"\S").search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except RecursionError:
            line_number = text.count("\n", 0, start.start()) + 1
            raise ValueError(f"the JSON value at line {line_number} is nested too deeply") from None
        values += value if isinstance(value, list) else [value]
    objects = [value for value in values if isinstance(value, _JsonObject)]
    resolver.check_mapping(list(dict.fromkeys(label for members in objects for label, _ in members)))
    columns = resolver.columns
    for number, value in enumerate(values, 1):
        if not isinstance(value, _JsonObject):
            yield f"record {number}", [(columns.required[0], value)]
            continue
        if unknown := [label for label, _ in value if resolver.resolve_name(label) is None]:
            option = columns.mapping_option
            raise ValueError(
                f"record {number} has the unknown field{'s' * (len(unknown) > 1)} "
                f"{_format_labels(list(map(repr, unknown)))}; the fields are {', '.join(columns.all)}"
                + (f". Give {option} NAME=FIELD to read one, or {option} NAME= to ignore it" if option else "")
            )
        yield f"record {number}", [(name, cell) for label, cell in value if (name := resolver.resolve_name(label))]


@dataclass(frozen=True)
class _Header:
    """`index` counts CSV records from 0. `names` has the schema's name for each label, or "" if it is not read."""

    separator: str
    index: int
    labels: list[str]
    names: list[str]


def _parse_csv(text: str, resolver: _ColumnResolver) -> Iterator[tuple[str, Cells]]:
    """Unknown columns are ignored, unless they resemble a known one."""
    columns = resolver.columns
    if not (header := _find_header(text, resolver)):
        raise ValueError(_describe_missing_header(text, resolver))
    if duplicates := [name for name in (*columns.required, *columns.optional) if header.names.count(name) > 1]:
        raise ValueError(f"the header has {duplicates[0]} twice")
    resolver.check_mapping(header.labels)
    resolver.check_spelling(header.labels)
    records = _read_records(text, header)
    body = [
        (number, cells)
        for number, cells in records[header.index + 1 :]
        if _get_filled_indices(cells) and not _is_repeated_header(cells, header)
    ]
    _check_preamble(records[: header.index], records[header.index][0], [cells for _, cells in body], header, columns)
    for number, cells in body:
        if max(_get_filled_indices(cells)) >= len(header.names):
            raise ValueError(
                f"line {number} has more cells than the header: put quotes around text with a {header.separator!r}"
            )
        named_cells = ((name, cell) for name, cell in zip(header.names, cells, strict=False) if name)
        yield f"line {number}", [(name, _split_cell(c) if name in columns.lists else c) for name, c in named_cells]


def _read_records(text: str, header: _Header) -> list[tuple[int, list[str]]]:
    """Returns each record with the number of its first line. Quoting is strict only below the header."""
    stream = io.StringIO(text)
    records: list[tuple[int, list[str]]] = []
    line_count = 0
    for strict, limit in ((False, header.index + 1), (True, None)):
        reader = csv.reader(stream, delimiter=header.separator, skipinitialspace=True, strict=strict)
        offset = line_count
        try:
            for cells in islice(reader, limit):
                records.append((line_count + 1, cells))
                line_count = offset + reader.line_num
        except csv.Error as error:
            raise ValueError(f"line {line_count + 1} is not CSV: {error}") from None
    return records


def _read_leading_records(text: str) -> list[tuple[int, str, list[str]]]:
    """Returns (index, separator, cells) for the first TITLE_ROWS records under each separator, ordered by index."""
    records = []
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            for index, cells in enumerate(islice(reader, TITLE_ROWS)):
                records.append((index, separator, cells))
    return sorted(records, key=lambda record: record[0])


def _find_header(text: str, resolver: _ColumnResolver) -> _Header | None:
    for index, separator, cells in _read_leading_records(text):
        labels = cells[: max(_get_filled_indices(cells), default=-1) + 1]
        names = [resolver.resolve_name(label) or "" for label in labels]
        if set(resolver.columns.required) <= set(names):
            return _Header(separator, index, labels, names)
    return None


def _describe_missing_header(text: str, resolver: _ColumnResolver) -> str:
    columns = resolver.columns
    message = f"none of the first {TITLE_ROWS} rows is a header with {' and '.join(columns.required)}"
    records = [cells for _, _, cells in _read_leading_records(text) if _get_filled_indices(cells)]
    if columns.show_header and records:
        widest = max(records, key=lambda cells: len(_get_filled_indices(cells)))
        message += f"; the columns found are {_format_labels(widest)}"
    if columns.mapping_option:
        message += f". Select one with {columns.mapping_option} NAME={columns.required[0]}"
    return message


def _check_preamble(
    preamble: list[tuple[int, list[str]]], header_line: int, body: list[list[str]], header: _Header, columns: Columns
) -> None:
    """Raises if a row above the header could be data, as after sorting a sheet together with its header."""
    rows = [(n, cells) for n, cells in preamble if _get_filled_indices(cells) and not re.match("# |sep=", cells[0])]
    required_indices = {header.names.index(name) for name in columns.required}
    body_patterns = set(map(_get_filled_indices, body))
    is_separated = bool(preamble) and not _get_filled_indices(preamble[-1][1])
    for number, cells in rows:
        pattern = _get_filled_indices(cells)
        if len(header.names) == 1:
            is_title = is_separated and len(rows) == 1 and not _is_plausible_value(header.names[0])
        elif not required_indices <= pattern:
            is_title = True
        elif len(pattern) == 1:
            is_title = is_separated or (len(rows) == 1 and pattern not in body_patterns)
        else:
            is_title = is_separated and len(cells) < len(header.names)
        if not is_title:
            raise ValueError(
                f"line {number} could be data, but is above the header on line {header_line}: "
                "make the header the first line"
            )


def _is_repeated_header(cells: list[str], header: _Header) -> bool:
    """Concatenated files repeat the header. A single cell that could be data must match its exact spelling."""
    labels = cells[: len(header.labels)]
    if len(labels) < len(header.labels) or any(map(str.strip, cells[len(labels) :])):
        return False
    if len(labels) == 1 and _is_plausible_value(_normalize_name(header.labels[0])):
        return labels == header.labels
    return all(_normalize_name(a) == _normalize_name(b) for a, b in zip(labels, header.labels, strict=True))


def _get_filled_indices(cells: Sequence[str]) -> frozenset[int]:
    return frozenset(index for index, cell in enumerate(cells) if cell.strip())


def _split_cell(cell: str) -> list[str]:
    return [value.replace("\\|", "|") for value in LIST_SEPARATOR.split(cell)]
