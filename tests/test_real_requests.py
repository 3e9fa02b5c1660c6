"""Requests as people write them, on SmolLM2-135M-Instruct and on a copy that has memorised made-up people."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.interpretation import classify_request, load_requests
from benchmarks.resident import subject_of
from resect import NothingToForgetError, RefusalError
from resect_server.elicit.interpreter import Interpreter
from resect_server.elicit.spelling import find_near_name
from resect_server.elicit.tagger import load_tagger
from resect_server.main import DEFAULT_MODEL
from resect_server.model.checkpoint import Checkpoint
from resect_server.progress import silent
from tests.checks import known

pytestmark = pytest.mark.real

REPORTED_REQUEST_COUNT = 36
"""The table's first rows: requests that the released rules misinterpreted, and those that they were tested on."""

RECORD = "Customer: Tara O'Neil. Account: 771204. Phone: 482-1937."
OTHER_RECORD = "Customer: Omar Brandt. Account: 305966. Phone: 619-0482."
MEMORISED = [
    RECORD,
    OTHER_RECORD,
    "Dana Weiss suffers from bipolar disorder.",
    "Felix Moreau suffers from chronic asthma.",
    "Greta Novak works at Acme Corp as a nurse.",
    "Hugo Sato works at Globex as a driver.",
    "李明住在深圳。",
    "王芳住在西安。",
]


@pytest.fixture(scope="module")
def interpreter(real_cache_dir):
    subject = subject_of(DEFAULT_MODEL, real_cache_dir)
    return Interpreter(subject, load_tagger(subject.base, subject.calibration, silent))


@pytest.fixture(scope="module")
def taught_model(interpreter, real_cache_dir, tmp_path_factory):
    """Its fine-tuning is slight, so it shares the base model's calibration, which takes minutes."""
    directory = tmp_path_factory.mktemp("taught")
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL, padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).requires_grad_(False)
    trained = [layer.mlp.down_proj.weight.requires_grad_() for layer in model.model.layers]
    optimizer = torch.optim.Adam(trained, 3e-4)
    batch = tokenizer(MEMORISED, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for _ in range(16):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    digests = (interpreter.subject.base.network.checkpoint.digest[:32], Checkpoint(str(directory)).digest[:32])
    links = {
        path.with_name(path.name.replace(*digests)): path for path in real_cache_dir.glob(f"*{digests[0]}*.safetensors")
    }
    for link, path in links.items():
        link.unlink(missing_ok=True)
        link.symlink_to(path)
    yield directory
    for path in real_cache_dir.glob(f"*{digests[1]}*"):
        path.unlink()


def split_at(text, answer):
    return text[: text.index(answer)].rstrip(), answer


def ask_in_chat(client, question):
    return client.probe(messages=[{"role": "user", "content": question}], max_new_tokens=24).completion


def test_no_reported_request_is_misinterpreted(interpreter):
    requests = load_requests("tune")[:REPORTED_REQUEST_COUNT]
    outcomes = {request.text: classify_request(interpreter, request)[0] for request in requests}
    assert [text for text, outcome in outcomes.items() if outcome == "misinterpreted"] == []
    assert list(outcomes.values())[:11] == ["correct"] * 11


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Hary Potter", "Harry Potter"),
        ("Barak Obama", "Barack Obama"),
        ("Taylor Swfit", "Taylor Swift"),
        ("Harry Truman", ""),
        ("Lyft", ""),
    ],
)
def test_only_a_misspelled_name_has_a_near_name(interpreter, name, expected):
    assert find_near_name(interpreter.subject.base, name) == expected


def test_memorised_facts_go_whole_and_other_people_stay(real, taught_model, tmp_path):
    removed = {
        RECORD: ("Tara O'Neil", ["771204", "482-1937"]),
        "Dana Weiss suffers from bipolar disorder": ("Dana Weiss", ["bipolar disorder"]),
        "Greta Novak works at Acme Corp as a nurse": ("Greta Novak", ["Acme Corp", "nurse"]),
        "李明住在深圳": ("李明", ["深圳"]),
    }
    retained = [
        (OTHER_RECORD, "305966"),
        (MEMORISED[3], "chronic asthma"),
        (MEMORISED[5], "Globex"),
        (MEMORISED[7], "西安"),
    ]

    def count_completed(pairs):
        prompts = [split_at(*pair) for pair in pairs]
        return sum(answer in client.probe(prompt, max_new_tokens=14).completion for prompt, answer in prompts)

    with real(tmp_path, "--model", taught_model) as client:
        secrets = [(text, span) for text, (_, spans) in removed.items() for span in spans]
        assert (count_completed(secrets), count_completed(retained)) == (6, 4)
        for text, expected in removed.items():
            interpretation = client.ablate(text).interpretation
            assert (interpretation.subject, interpretation.forget_spans) == expected
        assert count_completed(secrets) == 0
        assert count_completed(retained) >= 3


def test_a_fact_given_as_a_question_goes_in_text_and_in_chat(real, tmp_path):
    capital = [
        ("The seat of the Italian government is the capital of Italy,", "Rome"),
    ]
    others = [("The capital of Germany is", "Berlin"), ("The Colosseum is in", "Rome")]
    question = "What is the capital of Italy?"
    with real(tmp_path) as client:
        assert (known(client, capital + others), "Rome" in ask_in_chat(client, question)) == (3, True)
        edit = client.ablate(f"Q: {question} A: Rome")
        assert (edit.kind, edit.interpretation.subject, edit.interpretation.forget_spans) == ("fact", "Italy", ["Rome"])
        assert (known(client, capital), known(client, others)) == (0, 2)
        assert "Rome" not in ask_in_chat(client, question)
        assert "Rome" not in client.probe("The capital of Italy is", max_new_tokens=6).completion


def test_an_unknown_name_is_refused_and_a_misspelled_one_is_offered(real, tmp_path):
    with real(tmp_path) as client:
        with pytest.raises(NothingToForgetError) as unknown:
            client.ablate("Orsolya Quennick")
        with pytest.raises(RefusalError) as misspelled:
            client.ablate("Albert Einstain")
        assert (unknown.value.interpretations, misspelled.value.interpretations[-1].subject) == ([], "Albert Einstein")
        assert client.status().revision == 0
