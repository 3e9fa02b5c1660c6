"""One contract for every overlap memory."""

import uuid

import chromadb
import numpy as np
import pytest

from resect_memory import MemoryUnavailable, open_memory
from tests.processes import chroma_server, free_port


def unit_vectors(count, width=48, seed=0):
    rows = np.random.default_rng(seed).standard_normal((count, width)).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(params=["local", "chroma", "url"])
def backend(request):
    return request.getfixturevalue("chroma_url") if request.param == "url" else request.param


@pytest.fixture
def memory(backend, tmp_path):
    memory = open_memory(backend, tmp_path, uuid.uuid4().hex)
    memory.reset({})
    return memory


def keys(memory, vector, count=10):
    return [match.key for match in memory.nearest(vector, count)]


def test_an_empty_memory_matches_nothing(memory):
    assert memory.nearest(unit_vectors(1)[0], 5) == []


def test_matches_are_the_exact_nearest_in_order(memory):
    stored = unit_vectors(1500)
    memory.reset({str(row): vector for row, vector in enumerate(stored)})
    for query in unit_vectors(20, seed=1):
        expected = np.argsort(-(stored @ query))[:5]
        matches = memory.nearest(query, 5)
        assert [match.key for match in matches] == [str(row) for row in expected]
        assert [match.similarity for match in matches] == pytest.approx(stored[expected] @ query, abs=1e-6)


def test_adding_under_a_key_replaces_its_vector(memory):
    old, new = unit_vectors(2)
    memory.add("edit", old)
    memory.add("edit", new)
    [match] = memory.nearest(new, 5)
    assert match.similarity == pytest.approx(1.0, abs=1e-6)


def test_a_removed_key_is_gone_and_removing_twice_is_harmless(memory):
    a, b = unit_vectors(2)
    memory.add("a", a)
    memory.add("b", b)
    assert keys(memory, a) == ["a", "b"]
    memory.remove("a")
    memory.remove("a")
    assert keys(memory, a) == ["b"]
    memory.remove("b")
    assert keys(memory, a) == []


def test_reset_drops_what_was_there_whatever_its_width(memory):
    memory.add("old", unit_vectors(1)[0])
    [narrow] = unit_vectors(1, width=8)
    memory.reset({"new": narrow})
    assert keys(memory, narrow) == ["new"]


def test_namespaces_are_apart(memory, backend, tmp_path):
    [vector] = unit_vectors(1)
    memory.add("mine", vector)
    other = open_memory(backend, tmp_path / "other", uuid.uuid4().hex)
    other.reset({"theirs": vector})
    assert (keys(memory, vector), keys(other, vector)) == (["mine"], ["theirs"])


def test_a_server_that_is_gone_is_an_error_not_an_empty_answer(tmp_path):
    [vector] = unit_vectors(1)
    with chroma_server(tmp_path, free_port()) as url:
        memory = open_memory(url, tmp_path, "gone")
        memory.reset({"edit": vector})
    with pytest.raises(MemoryUnavailable):
        memory.nearest(vector, 1)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def create_chroma_database(directory, collection_name):
    client = chromadb.PersistentClient(directory, chromadb.Settings(anonymized_telemetry=False))
    client.create_collection(collection_name, embedding_function=None).add(["key"], unit_vectors(1))
    client.close()


def test_cleanup_deletes_only_own_index_files(tmp_path):
    create_chroma_database(tmp_path, "customers")
    create_chroma_database(tmp_path / uuid.uuid4().hex, "customers")
    create_chroma_database(tmp_path / uuid.uuid4().hex, "resect-other")
    for name in ("notes.txt", f"{'a' * 32}/notes.txt", f"{'b' * 32}/chroma.sqlite3"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a user's file")
    expected = read_files(tmp_path)
    released_index = tmp_path / uuid.uuid4().hex
    create_chroma_database(released_index, "resect-own")

    memory = open_memory("chroma", tmp_path, "own")
    assert not released_index.exists()
    memory.reset({str(row): vector for row, vector in enumerate(unit_vectors(1500))})
    [first_index] = tmp_path.glob("resect-own-*")
    memory.reset({"edit": unit_vectors(1)[0]})
    assert not first_index.exists()
    [second_index] = tmp_path.glob("resect-own-*")
    (second_index / "notes.txt").write_bytes(b"inside the index")
    open_memory("local", tmp_path, "own")
    assert read_files(tmp_path) == expected | {second_index / "notes.txt": b"inside the index"}


def test_an_unknown_backend_is_named(tmp_path):
    with pytest.raises(ValueError, match="unknown memory 'redis'"):
        open_memory("redis", tmp_path, "x")
