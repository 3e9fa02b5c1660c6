"""Example sets: reading them from folders and files, decoding images, uploading, and the commands that take them."""

import asyncio
import hashlib
import io
import itertools
import json
import random

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save
from typer.testing import CliRunner

from resect import AsyncClient, Example, InputFileError, InvalidRequestError
from resect.cli.main import app
from resect.examples import read_examples
from resect_server.engine import examples as store
from resect_server.errors import InvalidRequest
from resect_server.model.images import decode
from tests import pictures


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return pictures.save_own(tmp_path_factory.mktemp("own"))


@pytest.fixture
def client(serve, own, tmp_path):
    with serve(tmp_path / "state", own, factory=pictures.FACTORY) as client:
        yield client


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def written(folder, examples):
    for index, example in enumerate(examples):
        (folder / example.label).mkdir(parents=True, exist_ok=True)
        (folder / example.label / f"{index if example.pair == '' else example.pair}.png").write_bytes(example.image)
    return str(folder)


def test_a_folder_is_labelled_by_its_subfolders_and_paired_by_name(tmp_path):
    written(tmp_path, pictures.specks(2))
    (tmp_path / "red" / "1.png").rename(tmp_path / "red" / "1.JPG")
    for litter in (".DS_Store", "red/Thumbs.db", "blue/._0.png"):
        (tmp_path / litter).write_bytes(b"\0")
    found = [(one.label, one.pair) for one in read_examples(tmp_path, paired=True)]
    assert found == [("blue", "0"), ("blue", "1"), ("red", "0"), ("red", "1")]
    assert not any(one.pair for one in read_examples(tmp_path))


def test_a_table_names_labels_and_groups_and_only_files_of_its_folder(tmp_path):
    (tmp_path / "metadata.csv").write_bytes("\ufeffFile name;Label;Group\r\nred\\0.png;0;by day\r\n".encode())
    [example] = read_examples(tmp_path)
    assert (example.image, example.label, example.group) == (tmp_path / "red" / "0.png", "0", "by day")
    (tmp_path / "metadata.csv").write_text("file_name\n../secret.png\n")
    with pytest.raises(InputFileError, match="outside it"):
        read_examples(tmp_path)


def test_images_as_people_save_them_decode_alike():
    grey = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
    plain, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    files = [encoded(plain.convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")]
    files += [encoded(plain, kind) for kind in ("BMP", "GIF", "TIFF")] + [encoded(plain, "WEBP", lossless=True)]
    files += [encoded(plain.convert("CMYK"), "TIFF"), encoded(Image.fromarray(grey.astype(np.uint16) * 257))]
    files.append(encoded(plain.rotate(90, expand=True), exif=turned))
    for data in files:
        assert np.array_equal(decode("it", data), np.stack([grey] * 3, -1))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_image_is_decoded_or_refused_and_nothing_else():
    draw, image = random.Random(0), Image.open(io.BytesIO(pictures.specks(1)[0].image))
    refused = 0
    for kind in ("PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF") * 30:
        data = bytearray(encoded(image, kind))
        data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            assert decode("it", bytes(data[: draw.randrange(len(data) // 2, 2 * len(data))])).mode == "RGB"
        except InvalidRequest:
            refused += 1
    assert refused > 30


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_is_refused_by_name_and_nothing_is_stored(client, tmp_path):
    good = pictures.specks(1)[0]
    cases = {
        "notes.png": (b"not an image", "cannot be decoded"),
        "cut.png": (good.image[:50], "cannot be decoded"),
        "vast.png": (encoded(Image.new("1", (9000, 9000))), "may have 64,000,000 pixels"),
        "strip.png": (encoded(Image.new("1", (9000, 1))), "over 50 times"),
    }
    for name, (data, cause) in cases.items():
        with pytest.raises(InvalidRequestError, match=f"{name}: .*{cause}"):
            client.upload_examples([good, Example(image=data, name=name)])
        (tmp_path / name).write_bytes(data)
        with pytest.raises(InvalidRequestError, match=f"{name}: .*{cause}"):
            client.probe(images=[tmp_path / name])
    with pytest.raises(InputFileError, match=r"huge\.bmp: an image may have 32 MiB"):
        client.upload_examples([good, Example(image=bytes(33 << 20), name="huge.bmp")])
    with pytest.raises(InputFileError, match=r"gone\.png"):
        client.upload_examples([good, Example(image=tmp_path / "gone.png")])
    with pytest.raises(InvalidRequestError, match="example 1: a classifier's example is an image"):
        client.upload_examples(["A text"])
    with pytest.raises(InvalidRequestError, match="no examples"):
        client.upload_examples([])
    assert not list((tmp_path / "state").glob("examples/*"))


def test_an_image_past_the_message_limit_arrives_whole(client):
    big = Image.open(io.BytesIO(pictures.labelled(1, 0)[0].image)).resize((1500, 1500), Image.Resampling.NEAREST)
    assert len(encoded(big, "BMP")) > 6 << 20
    assert client.upload_examples([Example(image=encoded(big, "BMP"))]) == client.upload_examples(
        [Example(image=encoded(big))]
    )


def test_the_async_client_uploads_the_same_set(client, tmp_path):
    async def upload(examples):
        async with AsyncClient(client.address) as other:
            return await other.upload_examples(examples)

    assert asyncio.run(upload(pictures.specks(2))) == client.upload_examples(pictures.specks(2))
    with pytest.raises(InputFileError, match="gone"):
        asyncio.run(upload([*pictures.specks(2), Example(image=tmp_path / "gone.png")]))


def test_only_sets_that_no_request_names_are_dropped(serve, own, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "UNUSED_SETS", 3)
    with serve(tmp_path, own, factory=pictures.FACTORY) as client:
        sets = map(client.upload_examples, (pictures.specks(30), pictures.labelled(100, 0)))
        concept = dict(zip(("positive", "training"), sets, strict=True))
        client.ablate("colour", concept=concept | {"steps": 150})
        spare = [client.upload_examples(pictures.specks(count)) for count in range(1, 6)]
        kept = {path.stem for path in (tmp_path / "examples").iterdir()}
        assert len(kept) == 5
        assert kept > {*concept.values(), spare[-1]}
    with serve(tmp_path, own, factory=pictures.FACTORY):
        assert {path.stem for path in (tmp_path / "examples").iterdir()} == set(concept.values())


def test_cleanup_deletes_only_uploaded_sets(serve, own, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "UNUSED_SETS", 1)
    directory, tensor_data = tmp_path / "examples", save({"weight": np.zeros(2)})
    user_files = {
        "mine.safetensors": tensor_data,
        f"{hashlib.sha256(tensor_data).hexdigest()}.safetensors": tensor_data,
        f"{'a' * 64}.safetensors": b"not a set",
        f"{'b' * 64}.partial": b"a download",
        "notes.partial": b"",
    }
    with serve(tmp_path, own, factory=pictures.FACTORY) as client:
        set_data = (directory / f"{client.upload_examples(pictures.specks(1))}.safetensors").read_bytes()
        user_files["copy.safetensors"] = set_data
        for name, data in user_files.items():
            (directory / name).write_bytes(data)
        latest = client.upload_examples(pictures.specks(2))
        assert {path.name for path in directory.iterdir()} == {*user_files, f"{latest}.safetensors"}
    (directory / f"{'c' * 64}.partial").write_bytes(set_data[:-10])
    with serve(tmp_path, own, factory=pictures.FACTORY):
        assert {path.name: path.read_bytes() for path in directory.iterdir()} == user_files


def test_image_counts_and_sizes_are_checked_before_decoding(client, monkeypatch):
    decoded_names, valid = [], pictures.specks(1)[0]
    monkeypatch.setattr(store, "decode", lambda name, *_, **__: decoded_names.append(name))
    oversized = encoded(Image.new("1", (8000, 8000)))
    with pytest.raises(InvalidRequestError, match="example 2: a PNG image may have 32,000,000 pixels"):
        client.upload_examples([valid, Example(image=oversized)])
    with pytest.raises(InvalidRequestError, match="a PNG image may have 32,000,000 pixels"):
        client.probe(images=[valid.image, oversized])
    monkeypatch.setattr(store, "MAX_EXAMPLES", 5)
    with pytest.raises(InvalidRequestError, match=r"example 6: .* may hold 5 examples"):
        client.upload_examples([valid] * 6)
    assert decoded_names == []


def test_text_count_is_checked_before_tokenizing(untouched, monkeypatch):
    tokenized_texts = []
    monkeypatch.setattr(store, "tokens_of", lambda _, text, __: tokenized_texts.append(text))
    for texts in (["A text"] * 100_001, itertools.repeat("A text")):
        with pytest.raises(InvalidRequestError, match="example 100001: a set may hold 100,000 examples"):
            untouched.upload_examples(texts)
    monkeypatch.setattr(store, "MAX_EXAMPLES", 50)
    with pytest.raises(InvalidRequestError, match=r"example 51: .* may hold 50 examples"):
        untouched.upload_examples(["A text"] * 60)
    assert tokenized_texts == []


def test_set_larger_than_read_ahead_buffer_is_stored_unchanged(untouched, monkeypatch):
    texts = [f"Text number {number}" for number in range(20)]
    expected = untouched.upload_examples(texts)
    monkeypatch.setattr(store, "READ_AHEAD_BYTES", 40)
    monkeypatch.setattr("resect.examples.READ_AHEAD_BYTES", 40)
    assert untouched.upload_examples(texts) == expected


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_large_image_is_reduced_and_stays_upright(image_format):
    original, exif = Image.linear_gradient("L").resize((2801, 3001)), Image.Exif()
    exif[0x0112] = 6
    data = encoded(original.rotate(90, expand=True), image_format, exif=exif)
    reduced = decode("photo", data)
    assert (reduced.size, decode("photo", data, allow_reduction=False).size) == ((1401, 1501), original.size)
    actual, expected = (np.array(image.convert("L").resize((224, 224)), dtype=int) for image in (reduced, original))
    assert np.abs(actual - expected).max() <= 2


def test_the_commands_find_and_remove_a_bias_from_folders(client, tmp_path):
    def run(*words):
        result = CliRunner().invoke(app, ["--address", client.address, *words], env={"COLUMNS": "200"})
        assert result.exit_code == 0, result.output
        return result.stdout

    colours = written(tmp_path / "colours", pictures.specks(60))
    concept = (
        "colour",
        "--positive",
        colours,
        "--paired",
        "--training",
        written(tmp_path / "t", pictures.labelled(200, 2)),
    )
    test = written(tmp_path / "test", pictures.labelled(20, 3, "reversed"))
    assert "The model mixes" in run("vectors", *concept)
    assert "upright" in run("steer", f"{test}/flat/0.png", "--positive", colours, "--value", "blue")
    assert json.loads(run("--json", "classify", test))["figures"]["accuracy"] < 0.4
    assert "Test: worst group" in run("debias", *concept, "--test", test, "--steps", "150")
    assert json.loads(run("--json", "classify", test))["figures"]["accuracy"] > 0.8
    assert "Test: accuracy" in run("evaluate")
    assert "image classifier" in run("status")
    assert "Operation" in run("debias", *concept, "--detach")
