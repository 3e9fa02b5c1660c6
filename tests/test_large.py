"""What only large models need, forced onto the tiny one: sketched moments, small batches and several devices."""

import pytest
import torch

from resect_server.model import moments, network
from resect_server.model.moments import Moment, empty_moment, moment_from
from tests import world
from tests.checks import recall

CPU = torch.device("cpu")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(moments, "WIDEST_DENSE", 128)
    monkeypatch.setattr(moments, "DIRECTIONS", 48)
    monkeypatch.setattr(moments, "MAX_DIRECTIONS", 128)
    monkeypatch.setattr(network, "LARGE_PARAMETERS", 0)
    monkeypatch.setattr(network, "ROOM_SHARE", 4.0)


def test_a_sketch_whitens_as_the_whole_moment_does_where_a_diagonal_would_not(large):
    torch.manual_seed(0)
    rows = (torch.randn(4000, 12) @ torch.randn(12, 200) + torch.randn(4000, 200)) * torch.logspace(0, 1, 200)
    whole, sketch = Moment(torch.zeros(200, 200)), empty_moment(200, CPU)
    for moment in (whole, sketch):
        for some in rows.split(50):
            moment.add(some, 1 / len(rows))
    assert sketch.stored().shape == (49, 200)
    root = moment_from(sketch.stored(), CPU).root(torch.float32)

    def largest_variance(whitened):
        return torch.linalg.eigvalsh(whitened.T.cov())[-1]

    assert largest_variance(whole.root(torch.float32).whiten(rows)) < 1
    assert largest_variance(root.whiten(rows)) < 2 < 20 < largest_variance(rows / rows.std(0))
    change = torch.randn(3, 200)
    assert torch.allclose(root.restore(change) @ rows[:9].T, change @ root.whiten(rows[:9]).T, atol=1e-2)


def test_a_large_model_on_two_devices_forgets_and_serves_every_kind_of_call(large, serve, device, tmp_path):
    """With no GPU both are the CPU, which still runs the hooks that move tensors."""
    devices = device if "," in device else "cuda:0,cpu" if torch.cuda.is_available() and device != "cpu" else "cpu,cpu"
    name, other = world.NAMES[:2]
    options = {"device": devices, "cache_dir": tmp_path / "cache"}
    with serve(tmp_path / "state", **options) as client:
        base = client.status()
        assert base.device == devices
        assert client.locate(name).layers
        edit = client.ablate(name)
        assert recall(client, name) <= 0.25
        assert recall(client, other) == recall(client, name, base=True) == 1
        assert client.evaluate(edit.ablation_id, level="full").evaluations
        assert not client.drift().should_stop
        assert client.export(tmp_path / "export").weights_digest == edit.weights_digest
    with serve(tmp_path / "state", **options) as client:
        assert client.status().weights_digest == edit.weights_digest
        assert client.rollback(edit.ablation_id).weights_digest == base.weights_digest
        assert recall(client, name) == 1
