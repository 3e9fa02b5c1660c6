"""A backup of a running daemon restores to one of its revisions, whole."""

import shutil
import signal
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import pytest
from structlog.testing import capture_logs

from resect import OverlapError
from resect.audit.verify import verify
from resect_server.engine.backup import back_up
from resect_server.errors import DamagedFile, StorageFailed
from resect_server.ledger import backup as backup_module
from tests.checks import cli, recall
from tests.forked import FORKS
from tests.processes import BIN
from tests.world import NAMES


def test_the_command_copies_all_that_a_restored_daemon_needs(serve, edited, edited_state, edits, tmp_path):
    undone = edited.rollback(edits[2].ablation_id, request_id="before the backup")
    command = [BIN / "resectd", "--state-dir", edited_state, "--backup-to", backup := tmp_path / "backups" / "one"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{backup} holds revision 4\n"
    assert all(path.stat().st_mode & 0o077 == 0 for path in [backup, *backup.rglob("*")])
    with serve(backup) as restored:
        status = restored.status()
        assert status.HasField("restored_backup_time")
        status.ClearField("restored_backup_time")
        assert (status, list(restored.edits())) == (edited.status(), list(edited.edits()))
        assert recall(restored, NAMES[0]) <= 0.2
        with pytest.raises(OverlapError):
            restored.ablate(NAMES[0])
        assert restored.rollback(edits[2].ablation_id, request_id="before the backup") == undone
        assert restored.rollback(to_revision=3).weights_digest == edits[2].weights_digest
        cli(restored, "audit", "-o", tmp_path / "log")
        assert verify(tmp_path / "log", edited.public_key().pem).checks


def test_backups_taken_between_and_during_commits_each_restore(serve, edited, edited_state, edits, tmp_path):
    digests, done = {3: edits[2].weights_digest}, threading.Event()

    def keep_committing():
        while not done.is_set() or len(digests) < 3:
            answer = edited.rollback(to_revision=1 + len(digests) % 3)
            digests[answer.revision] = answer.weights_digest

    with ThreadPoolExecutor() as pool:
        committing = pool.submit(keep_committing)
        try:
            revisions = [back_up(edited_state, tmp_path / str(number)) for number in range(12)]
        finally:
            done.set()
        committing.result()
    for number in (3, 7, 11):
        with serve(tmp_path / str(number)) as restored:
            assert restored.status().weights_digest == digests[revisions[number]]


def test_a_backup_that_cannot_be_whole_leaves_nothing_and_overwrites_nothing(edited_state, tmp_path):
    with pytest.raises(StorageFailed, match="exists already"):
        back_up(edited_state, edited_state)
    with pytest.raises(StorageFailed, match="not a state folder"):
        back_up(tmp_path, tmp_path / "copy")
    (damaged := next((edited_state / "tensors").iterdir())).write_bytes(b"")
    with pytest.raises(DamagedFile, match=damaged.name):
        back_up(edited_state, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [edited_state]


@pytest.mark.parametrize("state_format", [3, 4])
def test_restored_backup_is_logged_and_shown_in_status_at_every_start(serve, tiny, tmp_path, state_format):
    state_directory = shutil.copytree(tiny.parent / f"state-{state_format}", tmp_path / "state")
    start_time = datetime.now(UTC)
    back_up(state_directory, backup_directory := tmp_path / "backup")
    end_time = datetime.now(UTC)
    with closing(sqlite3.connect(backup_directory / "ledger.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (state_format,)
    for _ in range(2):
        with capture_logs() as entries, serve(backup_directory, monitor_only=True) as client:
            backup_time = client.status().restored_backup_time.ToDatetime(UTC)
            assert "Restored from a backup" in cli(client, "status").stdout
        assert start_time <= backup_time <= end_time
        assert [entry["backup_time"] for entry in entries if "backup_time" in entry] == [backup_time.isoformat()]
    with serve(state_directory, monitor_only=True) as client:
        # Unset for format 3. The fixture of format 4 is itself an earlier restore.
        assert client.status().restored_backup_time.ToDatetime(UTC) < start_time


def test_backup_skips_files_of_the_user(edited_state, tmp_path):
    (edited_state / "examples").mkdir(exist_ok=True)
    (edited_state / "examples" / "customer.safetensors").write_text("user data")
    assert back_up(edited_state, tmp_path / "backup") == 3
    assert not list((tmp_path / "backup").rglob("customer*"))


def back_up_and_suspend(state_directory, target, written_name, connection):
    """Runs in a child process, and blocks once the backup has written the file `written_name`."""
    write_durably = backup_module.write_durably

    def write_and_suspend(path, data):
        write_durably(path, data)
        if path.name == written_name:
            connection.send(path.parent)
            signal.pause()

    backup_module.write_durably = write_and_suspend
    back_up(state_directory, target)


@contextmanager
def suspended_backup(state_directory, target, written_name):
    """Yields the staging directory of a running backup, and kills the backup on exit."""
    receiver, sender = FORKS.Pipe()
    process = FORKS.Process(target=back_up_and_suspend, args=(state_directory, target, written_name, sender))
    process.start()
    sender.close()
    try:
        yield receiver.recv()
    finally:
        process.kill()
        process.join()
        receiver.close()


def test_killed_backup_is_deleted_by_purge_start_and_next_backup(serve, edited_state, edits, tmp_path):
    target = tmp_path / "backups" / "latest"
    with serve(edited_state) as client:
        with suspended_backup(edited_state, target, "ledger.sqlite") as staging_directory:
            client.purge(edits[0].ablation_id)
            assert NAMES[1].encode() in (staging_directory / "ledger.sqlite").read_bytes()
        client.purge(edits[1].ablation_id)
        assert list(target.parent.iterdir()) == []

    with suspended_backup(edited_state, target, "signing-key.pem") as staging_directory:
        pass
    assert {path.name for path in staging_directory.iterdir()} == {"signing-key.pem", "tensors"}
    with serve(edited_state, monitor_only=True):
        assert list(target.parent.iterdir()) == []

    with suspended_backup(edited_state, target, "ledger.sqlite"):
        pass
    back_up(edited_state, target)
    assert (list(target.parent.iterdir()), list(edited_state.glob("backup-*"))) == ([target], [])
