"""Hindsight, as a memory that daemons share. It gets a readable record of each edit, and the vectors stay here."""

import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from itertools import batched
from typing import Any
from urllib.parse import urlsplit

from hindsight_client import Hindsight

from resect_memory.local import LocalMemory
from resect_memory.protocol import FOREIGN, MemoryUnavailable, Record, Vector
from resect_memory.remote import in_time

TOKEN_VARIABLE = "RESECT_HINDSIGHT_TOKEN"
DEFAULT_BANK = "resect"
TAG = "resect"
PAGE, AT_ONCE = 100, 20
QUERY_CHARACTERS = 200


class HindsightMemory(LocalMemory):
    """`url` is the server's, and its last path segment names the bank."""

    name = "hindsight"

    def __init__(self, url: str, namespace: str) -> None:
        super().__init__()
        parts = urlsplit(url)
        root, _, bank = parts.path.rstrip("/").rpartition("/")
        self._server, self._bank = parts._replace(path=root).geturl(), bank or DEFAULT_BANK
        self._suffix, self._tag = FOREIGN + namespace[:12], f"{TAG}:{namespace}"
        self._shared: set[str] | None = None

    def reset(self, vectors: Mapping[str, Vector]) -> None:
        super().reset(vectors)
        self._shared = None

    def share(self, keys: Collection[str], describe: Callable[[str], Record]) -> None:
        shared, self._shared = self._shared, None
        if shared is None:
            # Verbatim chunks, with no observations: no language model rewrites a record, or keeps a digest of it.
            self._call(lambda c: c.acreate_bank(self._bank, retain_extraction_mode="chunks", enable_observations=False))
            shared = self._listed()
        for key in shared - set(keys):
            self._delete(key)
        missing = [key for key in keys if key not in shared]
        for batch in batched(missing, AT_ONCE, strict=False):
            self._retain([describe(key) for key in batch])
        self._shared = set(keys)

    def related(self, text: str, count: int) -> list[Record]:
        others = [{"tags": [TAG], "match": "all_strict"}, {"not": {"tags": [self._tag], "match": "any_strict"}}]
        # A query needs a word, and a target may have none.
        query = f"removed {text[:QUERY_CHARACTERS]}"
        found = self._call(lambda c: c.arecall(self._bank, query, budget="low", tag_groups=others))
        records = {}
        for result in found.results:
            match result.metadata:
                case {"kind": kind, "text": said, "degradation_pct": rise}:
                    records[result.document_id] = Record(result.document_id, kind, said, float(rise))
        return list(records.values())[:count]

    def check_health(self) -> None:
        options = {"tags": [self._tag], "tags_match": "all_strict", "limit": 1}
        self._call(lambda client: client.documents.list_documents(self._bank, **options))

    def _listed(self) -> set[str]:
        def page(offset: int) -> Any:
            options = {"tags": [self._tag], "tags_match": "all_strict", "limit": PAGE, "offset": offset}
            return self._call(lambda c: c.documents.list_documents(self._bank, **options)).items

        names: list[str] = []
        while items := page(len(names)):
            names += (item.id for item in items)
        return {name.removesuffix(self._suffix) for name in names}

    def _retain(self, records: list[Record]) -> None:
        items = [
            {
                "content": f'Resect removed the {r.kind} "{r.text}". Perplexity changed by {r.degradation_pct:+.2f}%.',
                "document_id": r.key + self._suffix,
                "metadata": {"kind": r.kind, "text": r.text, "degradation_pct": repr(r.degradation_pct)},
                "tags": [TAG, self._tag],
            }
            for r in records
        ]
        self._call(lambda c: c.aretain_batch(self._bank, items))

    def _delete(self, key: str) -> None:
        self._call(lambda c: c.documents.delete_document(self._bank, key + self._suffix))

    def _call[Result](self, call: Callable[[Any], Awaitable[Result]]) -> Result:
        async def connected() -> Result:
            client: Any = Hindsight(self._server, os.environ.get(TOKEN_VARIABLE) or None, max_attempts=1)
            try:
                return await call(client)
            finally:
                await client.aclose()

        try:
            return in_time(connected())
        except Exception as error:
            # The body of an error may quote the request, and this message is logged.
            status = getattr(error, "status", None)
            cause = f"status {status}" if status else error if isinstance(error, OSError) else type(error).__name__
            raise MemoryUnavailable(f"Hindsight failed: {cause}") from error
