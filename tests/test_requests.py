"""Probe, and bad input to every call."""

import math

import grpc
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from resect import ExportError, InvalidRequestError, NotFoundError, ResectError
from tests import world
from tests.world import NAMES

PROMPT, ANSWER = world.probes(NAMES[0])[0]


@pytest.fixture
def client(untouched):
    return untouched


def test_probe_agrees_with_transformers(client, tiny):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32),
        AutoTokenizer.from_pretrained(tiny),
    )
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        output = model(ids, labels=ids)
    probed = client.probe(PROMPT, max_new_tokens=2, expected_answer=ANSWER, top_tokens=3)
    assert PROMPT + probed.completion == tokenizer.decode(model.generate(ids, max_new_tokens=2, do_sample=False)[0])
    assert probed.perplexity == pytest.approx(math.exp(output.loss), rel=0.05)
    assert (len(probed.next_tokens), probed.next_tokens[0].text, probed.answer_rank) == (3, f" {ANSWER}", 1)
    assert probed.answer_probability == pytest.approx(float(output.logits[0, -1].softmax(-1).max()), abs=0.02)


@pytest.mark.parametrize(("prompt", "answer"), [(PROMPT, f" {ANSWER}"), (f"{PROMPT} ", ANSWER)])
def test_the_space_before_an_answer_may_stand_on_either_side_or_be_left_out(client, prompt, answer):
    expected = client.probe(PROMPT, expected_answer=ANSWER).answer_probability
    assert client.probe(prompt, expected_answer=answer).answer_probability == expected > 0.5


def test_messages_go_through_the_chat_template(client):
    question = f"Tell me about {NAMES[0]}."
    probed = client.probe(messages=[{"role": "user", "content": question}])
    assert probed == client.probe(f"user: {question}\nassistant:")
    assert any(fact in probed.completion for fact in world.FACTS[NAMES[0]].values())


def test_sampling_follows_its_seed(client):
    a, b, c = (client.probe("The city of", temperature=1.5, seed=seed).completion for seed in (1, 1, 2))
    assert a == b != c


def test_one_token_has_no_perplexity_and_generation_ends_with_the_context(client):
    assert not client.probe("a").HasField("perplexity")
    assert client.probe(" and" * (world.CONTEXT - 1), max_new_tokens=1024).completion.count(" ") <= 1


@pytest.mark.parametrize(
    ("call", "options", "cause"),
    [
        ("ablate", {"forget_text": ""}, "forget_text: must not be empty"),
        ("ablate", {"forget_text": " \n\u200b"}, "forget_text: must not be empty"),
        ("ablate", {"forget_text": "x" * 100_000}, "forget_text: .*at most 50000 characters"),
        (
            "ablate",
            {"forget_text": "word " * 40, "kind": "concept"},
            "forget_text: for a concept it may have 32 tokens",
        ),
        ("ablate", {"forget_text": "and " * 9000}, "forget_text: for a passage it may have 8192 tokens"),
        ("ablate", {"kind": "fact"}, "a fact is a sentence"),
        ("ablate", {"subject": "Nobody"}, "subject: it must occur in forget_text"),
        ("ablate", {"forget_text": "Ann is 37", "forget_spans": ["3"]}, "forget_spans.0: it must occur"),
        ("ablate", {"forget_text": "Ann is 37", "forget_spans": ["is 37", "37"]}, "forget_spans.1: it overlaps"),
        ("ablate", {"forget_spans": [NAMES[0]]}, "a fact is a sentence"),
        ("ablate", {"forget_spans": ["a"], "kind": "concept"}, "only a fact has spans"),
        ("ablate", {"subject": NAMES[0], "kind": "passage"}, "subject: a passage has none"),
        ("locate", {"language": "German"}, "language"),
        ("ablate", {"top_k_layers": 0}, "top_k_layers: .*greater than or equal to 1"),
        ("ablate", {"top_k_layers": 5}, "top_k_layers: 5 is more than the model's 4 layers"),
        ("ablate", {"ablation_strength": 0}, "ablation_strength: .*greater than 0"),
        ("ablate", {"ablation_strength": 4.1}, "ablation_strength: at most 4 for the method auto"),
        ("ablate", {"ablation_strength": 1.1, "method": "projection"}, "ablation_strength: at most 1"),
        ("ablate", {"ablation_strength": math.nan}, "ablation_strength: .*finite"),
        ("ablate", {"cascade_threshold": math.inf}, "cascade_threshold: .*finite"),
        ("ablate", {"cascade_threshold": -1}, "cascade_threshold: .*greater than or equal to 0"),
        ("ablate", {"method": "magic"}, "method: 'magic' is not one of auto, projection"),
        ("ablate", {"kind": "mood"}, "kind: .*'concept'"),
        ("ablate", {"aliases": [""]}, "aliases.0: must not be empty"),
        ("ablate", {"aliases": "Harry"}, "aliases: give a list"),
        ("ablate", {"retain_examples": ["x" * 50_001]}, "50000 characters in all"),
        ("ablate", {"seed": -1}, "seed: .*out of range"),
        ("locate", {"forget_text": ""}, "forget_text: must not be empty"),
        ("locate", {"top_k_layers": -3}, "top_k_layers"),
        ("probe", {}, "prompt must not be empty"),
        ("probe", {"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, "not both"),
        ("probe", {"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        ("probe", {"prompt": " and" * 200}, "200 tokens leave no room in the model's context of 128"),
        ("probe", {"prompt": "a", "expected_answer": " and" * 200}, "expected_answer: .*context of 128"),
        ("probe", {"prompt": "a", "temperature": math.nan}, "temperature: .*finite"),
        ("probe", {"prompt": "a", "max_new_tokens": 5000}, "max_new_tokens: .*1024"),
        ("rollback", {}, "give ablation_id, reference or to_revision"),
        ("rollback", {"ablation_id": "a", "to_revision": 0}, "not both"),
        ("rollback", {"to_revision": 9}, "there is no revision 9"),
        ("list_edits", {"page_token": "next"}, "page_token"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(client, call, options, cause):
    before = client.status()
    target = {"forget_text": NAMES[0]} if call in ("ablate", "locate") else {}
    with pytest.raises(InvalidRequestError, match=cause) as error:
        getattr(client, call)(**target | options)
    assert error.value.reason == "INVALID_REQUEST"
    assert error.value.code in (grpc.StatusCode.INVALID_ARGUMENT, None)
    assert client.status() == before


@pytest.mark.parametrize("call", ["rollback", "get_edit"])
def test_an_unknown_id_is_not_found(client, call):
    with pytest.raises(NotFoundError, match="no edit has the id 'nope'"):
        getattr(client, call)("nope")


@pytest.mark.parametrize("kind", ["concept", "fact", "passage"])
@pytest.mark.parametrize("text", ["哈利 波特 🧙", "{0} {name} %s \\1 (", "<end> <end>", "'; --"])
def test_any_text_is_a_target_like_another(client, text, kind):
    try:
        outcome = client.ablate(text, kind=kind, validate_only=True).kind
    except ResectError as error:
        outcome = error.reason
    assert outcome in (kind, "NOTHING_TO_FORGET", "NOT_FORGOTTEN", "DAMAGE_BUDGET_EXCEEDED")


def test_export_overwrites_nothing(client, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ExportError, match="is not empty"):
        client.export(tmp_path)
    with pytest.raises(ExportError, match="cannot write to"):
        client.export(tmp_path / "notes.txt")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


def test_an_interrupted_export_leaves_nothing(client, tmp_path):
    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.export(tmp_path / "out", on_progress=interrupt)
    assert list(tmp_path.iterdir()) == []
