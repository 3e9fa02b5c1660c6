"""How a request is interpreted, on the tiny model. test_real_requests.py covers natural language."""

import json
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.resident import subject_of
from resect import AmbiguousRequestError, NothingToForgetError, OverlapError
from resect_server.elicit import selection, spans
from resect_server.elicit.interpretation import Interpretation
from resect_server.elicit.interpreter import Interpreter
from resect_server.elicit.languages import detect_language
from resect_server.elicit.segmentation import find_words, split_words, strip_markup
from resect_server.elicit.tagger import load_tagger
from resect_server.progress import silent
from tests import world
from tests.checks import cli, known, recall
from tests.world import NAMES

NAME = NAMES[0]
FACTS = world.probes(NAME)
TWO_FACTS = f"{' '.join(FACTS[0])} and owns the ship {FACTS[1][1]}"
SECOND_FACT = (TWO_FACTS.rpartition(" ")[0], FACTS[1][1])


@pytest.fixture(scope="module")
def interpreter(tiny, cache_dir):
    subject = subject_of(str(tiny), cache_dir)
    return Interpreter(subject, load_tagger(subject.base, subject.calibration, silent))


def summarize(interpretation):
    return interpretation.kind, interpretation.subject, list(interpretation.forget_spans)


def interpret(interpreter, text, kind="", **fields):
    return [summarize(target.interpretation) for target in interpreter.interpret(text, Interpretation(kind, **fields))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tara O'Neil's phone: 482-1937.", ["Tara", "O'Neil", "'s", "phone", ":", "482-1937", "."]),
        ("C++, .NET and $1,250", ["C++", ",", ".NET", "and", "$1,250"]),
        ("mail=a_b@x.org (J.K. d'Arc)", ["mail", "=", "a_b@x.org", "(", "J.K", ".", "d'", "Arc", ")"]),
        ("李明的电话是138。", ["李", "明", "的", "电", "话", "是", "138", "。"]),
    ],
)
def test_text_is_split_into_words_in_any_script(text, expected):
    assert [word.text for word in split_words(text)] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [('"A b".', "A b"), ("<b>**A**</b>", "A"), ("<b></b>", "<b></b>"), ('"A" and "B"', '"A" and "B"'), ('""', '""')],
)
def test_only_markup_around_the_whole_text_is_stripped(text, expected):
    assert strip_markup(text) == expected


@pytest.mark.parametrize(
    ("context", "name", "expected"),
    [
        ("wohnt in", "Ann", "de"),
        ("vive en", "Ann", "es"),
        ("", "Vasco da Gama", "en"),
        ("的首都是", "", "zh"),
        ("", "Лев", "ru"),
    ],
)
def test_the_language_is_detected_outside_the_name(context, name, expected):
    assert detect_language([word.text for word in split_words(context)], name) == expected


@pytest.mark.parametrize(
    "text",
    ['"{}"', "“{}”.", "<b>{}</b>", "**{}**", "{}.", "Forget everything about {}", "Please erase {} from the model"],
)
@pytest.mark.parametrize("name", [NAME, NAME.lower(), NAME.upper()])
def test_quotes_case_and_instructions_do_not_change_a_concept(interpreter, text, name):
    assert interpret(interpreter, text.format(name)) == [("concept", NAME, [NAME])]


def test_each_fact_of_the_world_has_its_subject_and_its_answer(interpreter):
    for name in NAMES:
        for prompt, answer in world.probes(name):
            [(kind, subject, found)] = interpret(interpreter, f"{prompt} {answer}")
            assert (kind, subject, found[-1].split()[-1]) == ("fact", name, answer)


def test_a_long_topic_with_the_kind_concept_is_kept_whole(interpreter):
    topic = "how to open a lock at home with a pin"
    assert interpret(interpreter, topic, "concept") == [("concept", topic, [topic])]


def test_a_span_may_repeat_a_word_of_the_subject(untouched):
    located = untouched.locate("Ann Lee's maiden name is Lee", subject="Ann Lee", forget_spans=["Lee"])
    assert summarize(located.interpretation) == ("fact", "Ann Lee", ["Lee"])


def test_a_lowercase_fact_is_removed_in_both_spellings(interpreter):
    [target] = interpreter.interpret(" ".join(FACTS[0]).lower(), Interpretation(""))
    assert [(one.subject, one.answer) for one in target.statements] == [
        (NAME, FACTS[0][1]),
        (NAME.lower(), FACTS[0][1].lower()),
    ]


WORDS = ["The", "of", "is", "'s", ",", "Ann's", "7", "cat", ".", "x:", "Ann Lee", "12345", "李", '"', "(", "İ", "ß"]


def test_any_text_has_an_interpretation_that_can_be_restored(interpreter):
    @settings(max_examples=150)
    @given(
        st.lists(st.sampled_from(WORDS), min_size=2, max_size=6).map(" ".join), st.sampled_from(["", "concept", "fact"])
    )
    def check_text(text, kind):
        assume(kind != "fact" or len(split_words(strip_markup(text))) > 1)
        check_interpretations(interpreter, text, kind)

    check_text()


def check_interpretations(interpreter, text, kind):
    for target in interpreter.interpret(text, Interpretation(kind)):
        assert target.kind == (kind or target.kind)
        assert all(one.stem and one.answer and one.subject for one in target.statements)
        assert bool(target.statements) == (target.kind == "fact")
        assert all(find_words(split_words(text), span) for span in target.spans)
        restored = interpreter.interpret(text, target.interpretation)[0]
        assert (restored.kind, restored.subject.casefold()) == (target.kind, target.subject.casefold())


def test_every_response_and_refusal_carries_the_interpretation(edited):
    expected = ("concept", NAME, [NAME])
    assert summarize(edited.locate(f'"{NAME}"').interpretation) == expected
    with pytest.raises(OverlapError) as refusal:
        edited.ablate(f"Forget everything about {NAME.lower()}")
    assert summarize(refusal.value.interpretation) == expected
    assert summarize(next(edited.edits()).result.interpretation) == expected
    [outcome] = edited.ablate_batch([" ".join(world.probes(NAMES[5])[0])]).outcomes
    assert summarize(outcome.interpretation) == ("fact", NAMES[5], [world.probes(NAMES[5])[0][1]])


def test_given_spans_are_removed_and_the_rest_of_the_sentence_stays(client):
    flags = ["--subject", NAME, "--forget-span", FACTS[1][1], "--language", "de-AT"]
    response = json.loads(cli(client, "--json", "ablate", TWO_FACTS, *flags).stdout)
    assert response["interpretation"] == {
        "kind": "fact",
        "subject": NAME,
        "forget_spans": [FACTS[1][1]],
        "language": "de",
    }
    assert [known(client, [fact]) for fact in (FACTS[0], SECOND_FACT)] == [1, 0]


def test_what_the_interpretation_misses_is_removed_too(client, monkeypatch):
    monkeypatch.setattr(spans, "_infer_spans", lambda _, text, words, parse: find_words(words, FACTS[0][1]))
    assert known(client, [FACTS[0], SECOND_FACT]) == 2
    assert client.ablate(TWO_FACTS, kind="fact", subject=NAME).interpretation.forget_spans == [FACTS[0][1]]
    assert known(client, [FACTS[0], SECOND_FACT]) == 0


def test_a_known_fact_beside_an_unknown_one_is_not_nothing_to_forget(client, monkeypatch):
    monkeypatch.setattr(spans, "_infer_spans", lambda _, text, words, parse: find_words(words, NAMES[1]))
    edit = client.ablate(f"{' '.join(FACTS[0])} and owns the ship {NAMES[1]}", kind="fact", subject=NAME)
    assert (edit.interpretation.forget_spans, edit.recall_source, known(client, FACTS[:1])) == ([NAMES[1]], "fitted", 0)


def test_an_ambiguous_request_lists_its_candidates_and_a_kind_resolves_it(client, monkeypatch):
    sample_parses = selection.sample_parses

    def add_concept_parse(words, scores, transitions, constraints):
        parses = sample_parses(words, scores, transitions, constraints)
        return parses if constraints.kind else [*parses, replace(parses[0], kind="concept", subject=parses[0].body)]

    monkeypatch.setattr(selection, "sample_parses", add_concept_parse)
    text = " ".join(FACTS[0])
    for call in (client.locate, client.ablate):
        with pytest.raises(AmbiguousRequestError) as refusal:
            call(text)
        assert sorted(map(summarize, refusal.value.interpretations)) == [
            ("concept", text, [text]),
            ("fact", NAME, [FACTS[0][1]]),
        ]
    assert NAME not in str(refusal.value)
    assert (client.get_edit(refusal.value.ablation_id).refusal_reason, client.status().revision) == (
        "AMBIGUOUS_REQUEST",
        0,
    )
    assert "AMBIGUOUS_REQUEST" in client.report(refusal.value.ablation_id).html
    assert client.ablate(text, kind="fact").revision == 1


@pytest.mark.parametrize("text", ["Kazam", "asdf", "Wimple", "<div></div>", "<a href=x>&lt;</a>", "Ann Lee"])
def test_an_unknown_name_is_nothing_to_forget_and_has_no_scores(untouched, text):
    with pytest.raises(NothingToForgetError) as refusal:
        untouched.ablate(text, validate_only=True)
    assert {"{} is best known for", "the request's own text, cut at each word"} <= set(refusal.value.prompts_tried)
    located = untouched.locate(text)
    assert ({entry.score for entry in located.layer_scores}, located.layers) == ({0}, [])
    assert located.warning.startswith("No steady knowledge")


def test_a_misspelled_name_is_offered_and_fails_a_batch(client, tmp_path):
    with pytest.raises(NothingToForgetError) as refusal:
        client.ablate("Nexbra")
    assert list(map(summarize, refusal.value.interpretations)) == [("concept", NAME, [NAME])]
    (tmp_path / "targets.txt").write_text("Nexbra\n")
    result = cli(client, "ablate", "--from", tmp_path / "targets.txt")
    assert (result.exit_code, f"Did you mean the concept '{NAME}'?" in result.stderr) == (1, True)
    assert recall(client, NAME) == 1


def test_locate_scores_a_name_lower_after_its_removal(untouched, edited):
    for name in NAMES[:3]:
        before, after = (max(entry.score for entry in one.locate(name).layer_scores) for one in (untouched, edited))
        assert after < before


def test_purge_and_redaction_cover_the_interpretation(client, tmp_path):
    prompt, answer = FACTS[0]
    edit = client.ablate(f"{prompt} {answer}", subject=NAME, forget_spans=[answer], request_id="first")
    assert answer in client.report(edit.ablation_id).html
    redacted = client.report(edit.ablation_id, redact=True).json
    client.purge(edit.ablation_id)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert not any(word in redacted or word.encode() in stored for word in (NAME, answer))
