import json
from functools import partial

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from resect.cli.main import app
from resect.cli.render import plain, ranges
from resect_server.model.vocabulary import Vocabulary
from tests import world
from tests.checks import cli
from tests.processes import free_port
from tests.world import NAMES


@pytest.fixture
def resect(edited):
    return partial(cli, edited)


def test_json_is_the_response_under_the_protos_own_names(resect, tmp_path):
    edit = json.loads(resect("--json", "ablate", NAMES[4], "--reference", "T-9").stdout)
    assert edit["revision"] == 4
    assert {"cascade_triggered", "original_layers", "perplexity_change"} <= edit.keys()
    assert json.loads(resect("--json", "status").stdout)["active_ablation_ids"][-1] == edit["ablation_id"]
    assert json.loads(resect("--json", "edits").stdout)["edits"][-1]["request"]["reference"] == "T-9"
    assert json.loads(resect("--json", "export", tmp_path / "out").stdout)["weights_digest"] == edit["weights_digest"]
    assert json.loads(resect("--json", "rollback", edit["ablation_id"]).stdout)["revision"] == 5


def test_each_command_reads_well(resect, edits, tmp_path):
    prompt, answer = world.probes(NAMES[8])[0]
    located = resect("locate", NAMES[8])
    assert "█" * 40 in located.stdout
    assert "locating..." in located.stderr
    assert "this was a dry run" in resect("ablate", NAMES[8], "--dry-run").stdout
    assert "rank 1" in resect("probe", prompt, "--expect", answer).stdout
    assert "someone who" in resect("probe", "--chat", f"Tell me about {NAMES[8]}.").stdout
    assert edits[2].weights_digest in resect("status").stdout
    assert edits[2].weights_digest in resect("export", tmp_path / "out").stdout
    assert edits[2].ablation_id in resect("rollback", "--to-revision", 2).stdout
    assert "rolled back" in next(line for line in resect("edits").stdout.splitlines() if NAMES[2] in line)
    assert "passed" in resect("edits", edits[0].ablation_id).stdout


def test_a_refusal_exits_non_zero_with_its_reason_and_evidence(resect, edits):
    refused = resect("ablate", NAMES[0])
    assert (refused.exit_code, refused.stdout) == (1, "")
    assert refused.stderr.startswith("OVERLAP: ")
    assert "Overlapping edits" in refused.stderr
    error = json.loads(resect("--json", "ablate", NAMES[0]).stdout)["error"]
    assert (error["reason"], error["overlaps"][0]["past_concept"]) == ("OVERLAP", NAMES[0])


def test_markup_and_escape_codes_in_users_text_stay_text(resect):
    resect("ablate", NAMES[4], "--reference", "[/b]\x1b[2J")
    listed = resect("edits").stdout
    assert r"[/b]\x1b[2J" in listed
    assert "\x1b" not in listed
    assert plain("a\rb\x9b\n").plain == "a\\rb\\x9b\n"


def test_model_output_cannot_drive_the_terminal(untouched, monkeypatch):
    """A title, the clipboard, a link, a bell, an overwrite, and a line that reads backwards."""
    hostile = "\x1b]0;x\x07\x1b]52;c;eA==\x1b\\[link=file:///x]\x9b2J\r\b\x7f\u202e\u2066\u2028"
    for method in ("continuation", "piece"):
        monkeypatch.setattr(Vocabulary, method, lambda *_: f"👩\u200d🚀 שלום{hostile}")
    shown, as_json = (cli(untouched, *flags, "probe", "The city of").stdout for flags in ((), ("--json",)))
    assert "👩\u200d🚀 שלום\\x1b]0;x\\x07" in shown
    assert "[link=file:///x]" in shown
    assert json.loads(as_json)["completion"].endswith(hostile)
    assert not {character for character in hostile if not character.isprintable()} & set(shown + as_json)


def test_a_daemon_that_is_not_there_is_an_error_not_a_traceback():
    port = free_port()
    result = CliRunner().invoke(app, ["--address", f"127.0.0.1:{port}", "ablate", "x"])
    assert result.exit_code == 1
    assert result.stderr.startswith("UNAVAILABLE: ")
    assert str(port) in result.stderr


def test_shared_option_aliases_keep_their_flags_and_help():
    """Typer drops the `Option` of an `Annotated` alias that is declared with the `type` statement."""
    options = {option.name: option for option in get_command(app).commands["ablate"].params}
    assert all(options[flag].help for flag in ("kind", "top_k_layers", "expected_revision", "seed", "request_id"))


def test_runs_of_layers_are_shortened():
    assert ranges([0, 1, 2, 5, 7, 8]) == "0-2, 5, 7-8"
