"""The table of revisions gives back what it was given, in space that follows the changes."""

import shutil
from contextlib import closing
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from resect_server.ledger.database import Database
from resect_server.ledger.records import Patch, Revision
from resect_server.ledger.revisions import RevisionTable
from tests.checks import recall
from tests.world import NAMES


def stored(histories):
    database = Database(":memory:")
    database.migrate()
    table = RevisionTable(database)
    revisions = [
        Revision(number, tuple(Patch(f"{n:064}", f"owner {n}", f"cause {n}") for n in patches), "digest", 1.0)
        for number, patches in enumerate(histories)
    ]
    for revision in revisions:
        table.add(revision)
    return database, table, revisions


@given(st.lists(st.lists(st.integers(0, 5), max_size=6), min_size=1, max_size=10))
def test_any_lists_of_patches_come_back_in_their_order(histories):
    database, table, revisions = stored(histories)
    with closing(database):
        revisions[0] = replace(revisions[0], verified=("owner 1",))
        table.update(revisions[0])
        assert [table.first("WHERE number = ?", revision.number) for revision in revisions] == revisions


def test_ten_times_the_edits_and_rollbacks_take_about_ten_times_the_bytes():
    def size(edits):
        database, _, _ = stored([*(range(n) for n in range(edits)), *(range(n, edits) for n in range(edits))])
        with closing(database):
            [(total,)] = database.run(
                "SELECT (SELECT sum(length(record)) FROM revisions) + (SELECT sum(length(file)) FROM runs)"
            )
            return total

    assert size(200) < 11 * size(20)


def test_a_folder_in_format_3_opens_whole(serve, tiny, tmp_path):
    """Never write it again. It began in format 2, so its revisions are stored both ways."""
    with serve(shutil.copytree(tiny.parent / "state-3", tmp_path / "state")) as client:
        kept, purged, fourth, fifth = client.edits()
        assert client.status().revision == 7
        assert client.status().active_ablation_ids == [edit.ablation_id for edit in (kept, purged, fourth)]
        assert client.ablate(NAMES[2], reference="T-4", request_id="fourth") == fourth.result
        assert recall(client, NAMES[2]) <= 0.2
        for number, edit in ((2, purged), (6, fifth), (3, fourth)):
            assert client.rollback(to_revision=number).weights_digest == edit.result.weights_digest


def test_state_directory_in_format_4_opens(serve, tiny, tmp_path):
    """The fixture is never regenerated once format 4 is released."""
    with serve(shutil.copytree(tiny.parent / "state-4", tmp_path / "state")) as client:
        active, refused, purged = client.edits(include_refused=True)
        assert (active.request.forget_text, refused.refusal_reason, purged.purged) == (NAMES[0], "OVERLAP", True)
        status = client.status()
        assert (status.revision, status.active_ablation_ids) == (2, [active.ablation_id, purged.ablation_id])
        assert status.HasField("restored_backup_time")
        assert client.ablate(NAMES[0], reference="T-1", request_id="first") == active.result
        assert recall(client, NAMES[0]) <= 0.2
        [operation] = client.operations()
        assert [outcome.ablation_id for outcome in client.wait(operation.name).outcomes] == [purged.ablation_id]
        assert client.purge(reference="T-1", duplicates="purge").purged_ablation_ids == [
            active.ablation_id,
            refused.ablation_id,
        ]
