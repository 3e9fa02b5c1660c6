"""A start refuses a directory that is not a state directory, and deletes only files that the daemon wrote."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from resect_server.errors import StartError
from resect_server.ledger.files import TensorFiles
from resect_server.ledger.store import Ledger
from tests.world import NAMES


def read_tree(directory):
    """The mode and the contents of every entry except the lock file."""
    paths = (path for path in (directory, *directory.rglob("*")) if path.name != "lock")
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def create_entries(directory, entries):
    """`entries` maps a relative path to the file's text, or to None for a directory."""
    for name, text in entries.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            (directory / name).mkdir()
        else:
            (directory / name).write_text(text)


@pytest.mark.parametrize(
    "name",
    [
        "uploads/customer.pdf",
        "examples/model.safetensors",
        "chroma/chroma.sqlite3",
        "tensors/weights.safetensors",
        "notes.txt",
        ".bashrc",
        "lock",
        "ledger.sqlite",
    ],
)
def test_foreign_directory_is_refused_before_any_write(serve, tmp_path, name):
    create_entries(tmp_path, {name: "user data"})
    expected_tree = read_tree(tmp_path), set(tmp_path.iterdir())
    with (
        pytest.raises(StartError, match=f"neither empty nor .* {name.split('/')[0]}"),
        serve(tmp_path, memory="chroma"),
    ):
        pass
    assert (read_tree(tmp_path), set(tmp_path.iterdir())) == expected_tree
    assert (tmp_path / name).read_text() == "user data"


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_ledger_of_another_program_is_refused(tmp_path, journal_mode):
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as database:
        database.executescript(f"PRAGMA journal_mode = {journal_mode}; CREATE TABLE files (a); PRAGMA user_version = 2")
    expected_tree = read_tree(tmp_path)
    with pytest.raises(StartError, match="neither empty nor"):
        Ledger(tmp_path)
    assert read_tree(tmp_path) == expected_tree


@pytest.mark.parametrize(
    "entries",
    [
        {"lost+found": None},
        {"lock": ""},
        {"lock": "", "ledger.sqlite": "", "tensors": None},
        {"lock": "", "ledger.sqlite": "", "ledger.sqlite-journal": "", "tensors": None, "lost+found": None},
    ],
)
def test_new_volume_and_interrupted_first_start_open(tmp_path, entries):
    create_entries(directory := tmp_path / "state ?#%20", entries)
    for _ in range(2):
        with closing(Ledger(directory)) as ledger:
            assert (ledger.head(), ledger.restored_backup_time) == (None, None)


def test_released_state_directory_opens_and_retains_files_of_the_user(serve, tiny, tmp_path):
    state_directory = shutil.copytree(tiny.parent / "state-3", tmp_path / "state")
    names = ["notes.txt", "tensors/model.safetensors", "tensors/download.partial", f"tensors/{'0' * 64}.safetensors"]
    create_entries(state_directory, dict.fromkeys(names, "user data"))
    # Format 3 does not record whether this is from an interrupted commit or from a newer ledger.
    orphaned_name = TensorFiles(state_directory / "tensors").write(b"a delta")
    for _ in range(2):
        with serve(state_directory) as client:
            client.purge(client.status().active_ablation_ids[0])
            assert not client.status().HasField("restored_backup_time")
    assert [(state_directory / name).read_text() for name in names] == ["user data"] * len(names)
    assert TensorFiles(state_directory / "tensors").verified(orphaned_name) == b"a delta"


@pytest.mark.parametrize("action", ["rollback", "purge"])
def test_older_ledger_is_refused_after_a_change_that_adds_no_file(serve, edited_state, edits, action):
    older_ledger = (edited_state / "ledger.sqlite").read_bytes()
    with serve(edited_state) as client:
        getattr(client, action)(edits[2].ablation_id)
    (edited_state / "ledger.sqlite").write_bytes(older_ledger)
    with pytest.raises(StartError, match="is older than the rest of its directory"):
        Ledger(edited_state)


def test_older_ledger_never_destroys_newer_deltas(serve, edited_state):
    ledger_path = edited_state / "ledger.sqlite"
    older_ledger = ledger_path.read_bytes()
    with serve(edited_state) as client:
        expected_digest = client.ablate(NAMES[3]).weights_digest
    newer_ledger = ledger_path.read_bytes()

    ledger_path.write_bytes(older_ledger)
    expected_tree = read_tree(edited_state)
    with pytest.raises(StartError, match=r"is older .* 2 files in tensors/"), serve(edited_state):
        pass
    assert read_tree(edited_state) == expected_tree

    (edited_state / "generation").unlink()
    for _ in range(2):
        with serve(edited_state, monitor_only=True) as client:
            assert (client.status().revision, client.status().HasField("restored_backup_time")) == (3, True)

    ledger_path.write_bytes(newer_ledger)
    with serve(edited_state, monitor_only=True) as client:
        status = client.status()
        assert (status.weights_digest, status.HasField("restored_backup_time")) == (expected_digest, False)
