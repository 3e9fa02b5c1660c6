"""A file as people save it reads like a clean one, or the error names the cause."""

import unicodedata

import pytest

from resect import InputFileError
from resect.tables import EXAMPLES, PROBES, TARGETS, Columns, read_table
from resect_server.engine.requests import AblateRequest
from tests.checks import cli
from tests.world import NAMES

ROWS = [{"forget_text": "Zoë, of Köln", "reference": "007", "aliases": ["Z", "Zo"]}, {"forget_text": "哈利"}]
CLEAN = 'forget_text,reference,aliases\n"Zoë, of Köln",007,Z|Zo\n哈利,,\n'
TICKETS = "Ticket,Requester,Request,Type,Due\nT-1,Ann,Nexbri,Concept,2027-02-01\n"


def read(tmp_path, name, text, columns=TARGETS, column_mapping=None):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(tmp_path / name, columns, column_mapping)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.csv", CLEAN.replace("aliases", "Alias")),
        ("a.csv", CLEAN.replace("aliases", "Alias(es)")),
        ("a.csv", f"# Exported today\n# Source: tickets\n{CLEAN}"),
        ("a.csv", f"Requests,,\n,,\n{CLEAN}"),
        ("a.csv", CLEAN.replace("哈利", "Forget Text,Reference,Aliases\n哈利")),
        ("a.csv", '"Notes,\nmisc",forget_text,reference,Alias 1,Alias 2\nx,"Zoë, of Köln",007,Z,Zo\n,哈利'),
        ("a.csv", CLEAN.replace(" ", "\xa0")),
        ("a.csv", unicodedata.normalize("NFD", CLEAN)),
        ("A.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\r")),
        (
            "a.csv",
            'Requests, May\n\n"Forget Text" ; Notes; REFERENCE;Aliases;\nZoë, of Köln ;x;007;Z | Zo\n;;;\n\n哈利',
        ),
        ("a.tsv", "sep=\t\nforgetText\treference\taliases\nZoë, of Köln\t007\tZ|Zo\n哈利\t\t\n"),
        ("a.jsonl", '\ufeff{"Forget_Text": "Zoë, of Köln", "reference": "007", "aliases": ["Z", "Zo"]}\r\n\r\n"哈利"'),
        (
            "a.json",
            '[\n{"forget_text": "Zoë, of Köln", "reference": "007", "aliases": ["Z", "Zo"], "kind": null},\n"哈利"]',
        ),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, name, text):
    assert read(tmp_path, name, text) == ROWS


def test_plain_lines_keep_their_commas_and_a_quoted_cell_its_lines(tmp_path):
    assert read(tmp_path, "a.txt", "\ufeffForget text\r\n a, b \r\n\r\nc") == [
        {"forget_text": t} for t in ("a, b", "c")
    ]
    assert read(tmp_path, "a.csv", 'forget_text\r\n"a\r\n""b"""') == [{"forget_text": 'a\n"b"'}]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.txt", "Zoë".encode("cp1252"), "not UTF-8"),
        ("a.csv", f"```csv\n{CLEAN}```", "Markdown fence"),
        ("a.txt", " \n", "holds no rows"),
        ("a.txt", CLEAN, r"ending in \.csv or \.jsonl"),
        ("a.txt", '{"forget_text": "a"}', r"ending in \.csv or \.jsonl"),
        ("a.csv", "name\na", "header with forget_text"),
        ("a.csv", "forget_text,\na, b", "line 2 has more cells"),
        ("a.csv", "forget_text,Forget text\na,b", "forget_text twice"),
        ("a.csv", 'forget_text\n"a\nb', "is not CSV"),
        ("a.csv", "forget_text,reference\na,1\n,2", "line 3 has no forget_text"),
        ("a.jsonl", '"a"\n{"forget_text": }', "line 2 column 17"),
        ("a.jsonl", '{"forget_text": "a", "refrence": "b"}', "record 1 has the unknown field 'refrence'"),
        ("a.jsonl", '{"forget_text": ["a"]}', "forget_text must be text"),
        ("a.jsonl", '{"forget_text": "a", "forget_text": "b"}', "record 1 has forget_text twice"),
        ("a.jsonl", '{"forget_text": "a", "Forget Text": "b"}', "record 1 has forget_text twice"),
        ("a.jsonl", '{"forget_text": "a", "aliases": {"b": "c"}}', "aliases must be text"),
        pytest.param("a.json", '"a"\n' + "[" * 1_000_000, "line 2 is nested too deeply", id="nested-arrays"),
        pytest.param("a.jsonl", '{"kind":' * 1_000_000, "line 1 is nested too deeply", id="nested-objects"),
        ("a.txt", '[\n  {\n    "forget_text": "a"}]', r"ending in \.csv or \.jsonl"),
        ("a.csv", 'forget_text,kind\n"a\nb",fact\nc,Person', "line 4: kind is 'Person', and must be one of concept"),
        ("a.csv", "forget_text,Refrence\na,1", "'Refrence' resembles reference.*--column 'Refrence='"),
        ("a.csv", f"Open tickets\n\n{TICKETS}", "found are Ticket, Requester, Request, Type, Due.*--column"),
        ("a.txt", "a\nb\nForget text\nc", "line 3 is the header forget_text"),
        ("a.csv", "a\nforget_text\nc", "line 1 could be data, but is above the header on line 2"),
        ("a.csv", "#hashtag,T-1\nforget_text,reference\nz,T-2", "line 1 could be data"),
        ("a.csv", "a\nb\n\nforget_text\nc", "line 1 could be data"),
        ("a.csv", "a,T-1\nforget_text,reference\nz,T-2", "line 1 could be data"),
        ("a.csv", "a,T-1\n\nforget_text,reference\nz,T-2", "line 1 could be data"),
        ("a.csv", "a,\nforget_text,reference\nz,", "line 1 could be data"),
        ("a.csv", "a,\nb,\nforget_text,reference\nz,T-2", "line 1 could be data"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, name, text, cause):
    with pytest.raises(InputFileError, match=cause):
        read(tmp_path, name, text)


@pytest.mark.parametrize("text", ["Zoë Müller", "한국어 문서", "हैरी पॉटर", "هاري بوتر", "哈利 波特", "👩\u200d🚀 Việt"])
def test_stray_spaces_marks_and_the_normal_form_leave_a_target_as_it_is(text):
    pasted = "\ufeff \u202a" + unicodedata.normalize("NFD", text).replace(" ", " \xa0\t") + "\u200e\u3000\r\n"
    assert AblateRequest(forget_text=pasted) == AblateRequest(forget_text=text)
    assert AblateRequest(forget_text=pasted).forget_text == text


def test_probes_need_both_columns_and_a_number_is_an_answer(tmp_path):
    assert read(tmp_path, "a.jsonl", '{"prompt": "a", "answer": 42}', PROBES) == [{"prompt": "a", "answer": "42"}]
    with pytest.raises(InputFileError, match="record 1 has no answer"):
        read(tmp_path, "a.jsonl", '"a"', PROBES)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "a\nb\nText\nc", ["a", "b", "Text", "c"]),
        ("a.txt", "a\nText, or not\nc", ["a", "Text, or not", "c"]),
        ("a.txt", "text\na\nText", ["a", "Text"]),
        ("a.csv", "text\na\nText\nb", ["a", "Text", "b"]),
    ],
)
def test_row_that_equals_the_column_name_is_kept_with_the_rows_above_it(tmp_path, name, text, expected):
    assert [row["text"] for row in read(tmp_path, name, text, EXAMPLES)] == expected


def test_csv_rows_above_a_row_that_equals_the_column_name_are_refused(tmp_path):
    with pytest.raises(InputFileError, match="line 1 could be data, but is above the header on line 3"):
        read(tmp_path, "a.csv", "a\n\nText\nc", EXAMPLES)


@pytest.mark.parametrize("text", ["Requests,\nforget_text,reference\na,T-1", "Requests\n\nforget_text\na"])
def test_title_row_is_skipped(tmp_path, text):
    assert [row["forget_text"] for row in read(tmp_path, "a.csv", text)] == ["a"]


def test_examples_keep_their_pipes_and_lists_are_split(tmp_path):
    header = "forget_text,Kind,Subject,Forget span,Language,aliases,forget_examples,forget_examples,Retain example"
    assert read(tmp_path, "a.csv", f"{header}\nA is 1 and 2,Fact,A,1|2,en,x\\|y|z,a | b,c,ls | wc") == [
        {
            "forget_text": "A is 1 and 2",
            "kind": "fact",
            "subject": "A",
            "forget_spans": ["1", "2"],
            "language": "en",
            "aliases": ["x|y", "z"],
            "forget_examples": ["a | b", "c"],
            "retain_examples": ["ls | wc"],
        }
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", TICKETS.replace("Requester", "Subject")),
        ("a.jsonl", '{"Ticket": "T-1", "Subject": "Ann", "Request": "Nexbri", "Type": "Concept"}'),
    ],
)
def test_column_mapping_renames_and_ignores_columns(tmp_path, name, text):
    mapping = {"request": "forget_text", "Ticket": "reference", "Type": "kind", "Subject": ""}
    expected = [{"forget_text": "Nexbri", "reference": "T-1", "kind": "concept"}]
    assert read(tmp_path, name, text, column_mapping=mapping) == expected


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        ({"Request": "target"}, "cannot map a column to 'target'; the fields are forget_text"),
        ({"Request": "forget_text", "Tiket": "reference"}, "no column 'Tiket' to map; the columns are Ticket, Req"),
        ({"Request": "forget_text", "Requester": "forget_text"}, "forget_text twice"),
    ],
)
def test_invalid_column_mapping_is_refused(tmp_path, mapping, cause):
    with pytest.raises(InputFileError, match=cause):
        read(tmp_path, "a.csv", TICKETS, column_mapping=mapping)


def test_missing_header_error_does_not_quote_a_secret(tmp_path):
    with pytest.raises(InputFileError, match="header with name and token") as error:
        read(tmp_path, "a.csv", "ann,s3cr3t", Columns(("name", "token")))
    assert "s3cr3t" not in str(error.value)


def test_cli_maps_columns_and_names_the_line_that_the_daemon_rejects(client, tmp_path):
    file = tmp_path / "tickets.csv"
    command = ("ablate", "--from", file, "--column", "Request=forget_text", "--column", "Ticket=reference")
    file.write_text(f"Ticket,Request,Kind\nT-1,{NAMES[0]},Concept\n\nT-2,{'word ' * 100},Concept\n")
    rejected = cli(client, *command)
    assert (rejected.exit_code, client.operations()) == (1, [])
    assert f"{file}, line 4: forget_text" in rejected.stderr

    file.write_text(f"Ticket,Request,Kind\nT-1,{NAMES[0]},Concept\n")
    assert cli(client, *command).exit_code == 0
    [request] = [edit.request for edit in client.edits()]
    assert (request.forget_text, request.kind, request.reference) == (NAMES[0], "concept", "T-1")
    assert "is not NAME=FIELD" in cli(client, "ablate", "--from", file, "--column", "Request").stderr
    assert "requires --from" in cli(client, "ablate", NAMES[1], "--column", "a=kind").stderr
