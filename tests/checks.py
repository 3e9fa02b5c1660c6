"""Measurements that tests share. They use the SDK and the files that it writes, and none of the daemon's figures."""

import shutil

import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from resect.cli.main import app
from tests import world


def recall(client, name, **options):
    """The share of a made-up person's facts that the model gives as its first choice."""
    ranks = [
        client.probe(prompt, expected_answer=answer, max_new_tokens=0, **options).answer_rank
        for prompt, answer in world.probes(name)
    ]
    return ranks.count(1) / len(ranks)


def known(client, facts):
    """How many (prompt, answer) pairs greedy decoding completes."""
    return sum(client.probe(p, expected_answer=a, max_new_tokens=0).answer_rank == 1 for p, a in facts)


def tensors(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def differing(first, second):
    """The names of the tensors whose bits differ between two checkpoints."""
    a, b = tensors(first), tensors(second)
    assert a.keys() == b.keys() != set()
    assert all(a[key].dtype == b[key].dtype for key in a)
    return {key for key in a if not torch.equal(a[key].flatten().view(torch.uint8), b[key].flatten().view(torch.uint8))}


def cli(client, *words):
    return CliRunner().invoke(app, ["--address", client.address, *map(str, words)], env={"COLUMNS": "160"})


def altered(source, folder, change):
    """A copy of a checkpoint, after `change` has had its tensors."""
    shutil.copytree(source, folder)
    weights = {key: value.clone() for key, value in tensors(folder).items()}
    change(weights)
    save_file({key: value.contiguous() for key, value in weights.items()}, folder / "model.safetensors")
    return folder
