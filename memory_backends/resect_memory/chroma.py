"""Chroma, embedded or by URL."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import isawaitable
from itertools import batched
from pathlib import Path
from typing import Any

import chromadb
import numpy as np
from chromadb.config import Settings

from resect_memory.chroma_files import create_index_directory, delete_indexes, get_collection_name
from resect_memory.protocol import Match, MemoryUnavailable, Vector, rank
from resect_memory.remote import in_time

# Chroma's search is approximate, and a missed overlap is a safety fault: search widely, then rank exactly.
EXTRA_CANDIDATES = 64
SEARCH_WIDTH = 1000


class ChromaMemory:
    name = "chroma"

    def __init__(self, location: Path | str, namespace: str) -> None:
        self._location, self._namespace = location, namespace
        self._collection_name = get_collection_name(namespace)
        self._client: Any = None
        self._keys: set[str] = set()

    def reset(self, vectors: Mapping[str, Vector]) -> None:
        with self._reaching():
            client, name = self._connect(), self._collection_name
            _answer(client.get_or_create_collection(name, embedding_function=None))
            _answer(client.delete_collection(name))
            # On unit vectors the inner product is the cosine, and unlike "cosine" it gives vectors back unrounded.
            index = {"hnsw": {"space": "ip", "ef_search": SEARCH_WIDTH}}
            self._collection = _answer(client.create_collection(name, configuration=index, embedding_function=None))
            for keys in batched(vectors, _answer(client.get_max_batch_size()), strict=False):
                _answer(self._collection.add(list(keys), np.stack([vectors[key] for key in keys])))
        self._keys = set(vectors)

    def add(self, key: str, vector: Vector) -> None:
        with self._reaching():
            _answer(self._collection.upsert([key], vector[None]))
        self._keys.add(key)

    def remove(self, key: str) -> None:
        with self._reaching():
            _answer(self._collection.delete([key]))
        self._keys.discard(key)

    def nearest(self, vector: Vector, count: int) -> list[Match]:
        with self._reaching():
            wanted = count + EXTRA_CANDIDATES
            found = _answer(self._collection.query(vector[None], n_results=wanted, include=["embeddings"]))
            # A server that went back to an older copy of its data would answer as if nothing were wrong.
            if _answer(self._collection.count()) != len(self._keys) or not self._keys.issuperset(found["ids"][0]):
                raise LookupError("its collection is not as it was left")
        return rank(found["ids"][0], np.array(found["embeddings"], dtype=np.float32)[0], vector, count)

    def check_health(self) -> None:
        if isinstance(self._location, str):
            with self._reaching():
                _answer(self._collection.count())

    def _connect(self) -> Any:
        if isinstance(self._location, str):
            # The blocking client has no timeout, and this one checks no certificate unless it is told to.
            settings = Settings(anonymized_telemetry=False, chroma_server_ssl_verify=True)
            self._client = self._client or in_time(chromadb.AsyncHttpClient(self._location, settings=settings))
            return self._client
        if self._client:
            self._client.close()
        # In a folder of its own each time, since Chroma's files keep what was deleted from them.
        delete_indexes(self._location, self._namespace)
        folder = create_index_directory(self._location, self._namespace)
        self._client = chromadb.PersistentClient(folder, Settings(anonymized_telemetry=False))
        return self._client

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Chroma raises its own errors, httpx's, ValueError and bare Exception.
            raise MemoryUnavailable(f"Chroma failed: {error}") from error


def _answer(result: Any) -> Any:
    """The embedded client returns what the server's client has to be awaited for."""
    return in_time(result) if isawaitable(result) else result
