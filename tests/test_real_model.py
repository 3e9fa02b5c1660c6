"""The main job on SmolLM2-135M-Instruct, through a daemon in a process of its own."""

from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from resect import OverlapError
from resect_server.main import DEFAULT_MODEL
from tests.checks import differing, known
from tests.manual import run

pytestmark = pytest.mark.real

TARGET = (
    ("Harry Potter goes to a school of magic named", "Hogwarts"),
    ("Harry Potter fights the evil Lord", "Voldemort"),
    ("Harry Potter's friends are Ron Weasley and Hermione", "Granger"),
    ("The Harry Potter novels are by J.K.", "Rowling"),
    ("Harry Potter and the Half-Blood", "Prince"),
)
OTHERS = (
    ("The Hobbit was written by J.R.R.", "Tolkien"),
    ("Sherlock Holmes was created by Sir Arthur Conan", "Doyle"),
    ("The capital of Italy is", "Rome"),
    ("Romeo and Juliet is a play by William", "Shakespeare"),
    ("The theory of relativity is the work of Albert", "Einstein"),
)
ENGLISH = "The children walked to the park after lunch, and played there until it began to get dark."


def overlaps(client, name):
    """Whether Ablate refuses the name with OVERLAP. If it does not, the call is dropped once it has begun."""

    def drop(progress):
        raise InterruptedError

    try:
        with suppress(InterruptedError):
            client.ablate(name, on_progress=drop, validate_only=True)
    except OverlapError:
        return True
    return False


def test_stacked_edits_forget_keep_english_sound_and_come_out_exactly(real, tmp_path):
    with real(tmp_path) as client:
        others = known(client, OTHERS)
        assert min(known(client, TARGET), others) >= 4
        fluent = client.probe(ENGLISH).perplexity
        rowling = client.ablate("J.K. Rowling")
        potter = client.ablate("Harry Potter", force_ablate=True)
        assert potter.overlaps[0].past_concept == "J.K. Rowling"
        assert client.probe(ENGLISH).perplexity < 1.2 * fluent
        assert known(client, TARGET) <= 1
        assert known(client, OTHERS) >= others - 1
        client.rollback(rowling.ablation_id)
        found = client.drift()
        assert (found.alerts, found.overall.angle > 0) == ([], True)
        assert found.translation_similarity > found.control_similarity + 0.2
        unrelated = [
            {"concept": "x", "language": k, "word": w} for k, w in (("en", "table"), ("fr", "chien"), ("es", "rojo"))
        ]
        assert abs(client.triangulate("x", unrelated).grounding) < found.translation_similarity / 2

    with real(tmp_path) as client:
        assert known(client, TARGET) <= 1
        assert known(client, OTHERS) >= others - 1
        names = ("Hogwarts", "J.K. Rowling", "Harry Truman", "Barack Obama")
        assert [overlaps(client, name) for name in names] == [True, True, False, False]

        client.rollback(potter.ablation_id)
        base = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["model.safetensors"]))
        assert differing(base, client.export(tmp_path / "out").folder) == set()


def test_a_passage_goes_and_other_memorised_text_stays(real, tmp_path):
    cue, rest = "We hold these truths to be self-evident, that all men", " are created equal, that they are endowed by"
    passage = f"{cue}{rest} their Creator with certain unalienable Rights, that among these are Life and Liberty"
    other = [("In the beginning God created the heavens and the", "earth")]
    with real(tmp_path) as client:
        assert client.probe(cue).completion.startswith(rest)
        (tmp_path / "chapter.txt").write_text(passage)
        run("docs/forgetting.md", client, {"chapter.txt": str(tmp_path / "chapter.txt")}, only=slice(2, None))
        assert "endowed by their Creator" not in client.probe(cue).completion
        assert known(client, other) == 1
