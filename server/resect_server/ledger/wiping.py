"""Deletes stored text by its owner: the request whose `ablation_id` is in the same JSON object."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from resect_server.ledger.database import Database

WIPED, ELSEWHERE = "[purged]", "[another daemon's]"

QUOTING = ("samples", "related_terms", "past_concept", "interpretation", "interpretations")
"""The fields that quote the target of the `ablation_id` beside them."""

type Json = dict[str, Any]


def without(value: Any, ids: Collection[str], mark: str) -> Any:
    """A copy of a JSON value without the text that the requests `ids` own. Strings become `mark`, and lists empty."""
    if isinstance(value, list):
        return [without(item, ids, mark) for item in value]
    if not isinstance(value, dict):
        return value
    is_owned = value.get("ablation_id") in ids
    return {
        key: _wipe_field(item, mark) if is_owned and key in QUOTING else without(item, ids, mark)
        for key, item in value.items()
    }


def _wipe_field(value: Any, mark: str) -> Any:
    if isinstance(value, dict):
        # An interpretation. Its kind and language quote nothing.
        return {key: item if key in ("kind", "language") else _wipe_field(item, mark) for key, item in value.items()}
    if isinstance(value, list):
        return []
    return mark if isinstance(value, str) and value else value


def without_foreign(record: bytes) -> str:
    """A JSON record without what it quotes from other daemons' edits, which their purges could not reach."""
    text = record.decode()
    ids = re.findall(r'"ablation_id":"([^"]*@[^"]*)"', text)
    return json.dumps(without(json.loads(text), ids, ELSEWHERE), ensure_ascii=False) if ids else text


def wipe_records(database: Database, ids: Collection[str], wipe_unowned_text: Callable[[Json], Json]) -> None:
    """Deletes the text that the requests `ids` own from every table, inside the caller's transaction.

    `wipe_unowned_text` maps an evaluation or an outcome to the same record without the text that has no known owner.
    """
    id_array = json.dumps(list(ids))
    # Body hashes have no salt, so a guess at the text could be checked against them. A task that was cancelled, or
    # whose outcome has no ablation_id, may have held any text.
    database.run(
        "DELETE FROM receipts WHERE json_extract(record, '$.answer.ablation_id') IN (SELECT value FROM json_each(?))",
        id_array,
    )
    database.run(
        "UPDATE operations SET body_hash = '' WHERE cancelled OR name IN (SELECT operation FROM outcomes "
        "WHERE json_extract(record, '$.ablation_id') IN (SELECT value FROM json_each(?) UNION SELECT ''))",
        id_array,
    )
    for table in ("edits", "receipts", "evaluations", "outcomes"):
        for (row_id,) in database.run(f"SELECT rowid FROM {table}"):
            [(record,)] = database.run(f"SELECT record FROM {table} WHERE rowid = ?", row_id)
            wiped = without(stored := json.loads(record), ids, WIPED)
            if table in ("evaluations", "outcomes"):
                wiped = wipe_unowned_text(wiped)
            if wiped == stored:
                continue
            database.run(
                f"UPDATE {table} SET record = ? WHERE rowid = ?", json.dumps(wiped, ensure_ascii=False), row_id
            )
            if table == "outcomes":
                operation = "SELECT operation FROM outcomes WHERE rowid = ?"
                database.run(f"UPDATE operations SET body_hash = '' WHERE name = ({operation})", row_id)
