"""Deltas replay to the same bits, however they are computed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load
from transformers.pytorch_utils import Conv1D

from resect_server.ledger.files import encode_delta
from resect_server.model.anatomy import Matrix
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.delta import Dense, LowRank, added, from_tensors, rounded
from resect_server.model.devices import choose_devices
from resect_server.model.network import Network
from resect_server.model.weights import Weights

CPU = torch.device("cpu")
LINEAR = Matrix("w", "w", torch.nn.Linear(96, 40))


def factors(seed, rank=16, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(40, rank, generator=generator) * scale, torch.randn(rank, 96, generator=generator)


@given(seed=st.integers(0, 2**31), rank=st.integers(1, 128), power=st.integers(-12, 6))
def test_the_product_is_the_exact_integer_product_and_close_to_what_was_fitted(device, seed, rank, power):
    outputs, inputs = factors(seed, rank, 10.0**power)
    change = LowRank.of(LINEAR, outputs, inputs)
    dense = change.dense(choose_devices(device)[0]).cpu()
    assert torch.equal(dense, (change.left.long() @ change.right.long()).double() * 2.0**change.exponent)
    assert (dense - outputs @ inputs).norm() < 1e-3 * (outputs @ inputs).norm()


def test_the_order_of_summation_changes_a_float_product_but_not_a_delta():
    outputs, inputs = factors(0, 128)
    change = LowRank.of(LINEAR, outputs, inputs)
    assert not torch.equal(outputs @ inputs, outputs.flip(1) @ inputs.flip(0))
    flipped = LowRank(change.left.flip(1), change.right.flip(0), change.exponent)
    assert torch.equal(change.dense(CPU), flipped.dense(CPU))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_changes_too_small_to_survive_alone_add_up_before_rounding(dtype):
    ones = torch.ones(40, 96, dtype=dtype)
    quarter = LowRank.of(LINEAR, torch.full((40, 1), torch.finfo(dtype).eps / 4), torch.ones(1, 96))
    assert torch.equal(rounded(added(ones, [quarter]), dtype), ones)
    assert torch.equal(rounded(added(ones, [quarter] * 4), dtype), ones + torch.finfo(dtype).eps)


def test_a_conv1d_change_is_stored_transposed():
    outputs, inputs = factors(1)
    transposed = LowRank.of(Matrix("w", "w", Conv1D(40, 96)), outputs, inputs)
    assert torch.equal(transposed.dense(CPU), LowRank.of(LINEAR, outputs, inputs).dense(CPU).T)


def test_a_delta_survives_its_file_format():
    change = LowRank.of(LINEAR, *factors(2))
    [(key, read)] = from_tensors(load(encode_delta({"model.a.weight": change}))).items()
    assert key == "model.a.weight"
    assert torch.equal(read.dense(CPU), change.dense(CPU))


def test_empty_delta_survives_its_file_format():
    assert from_tensors(load(encode_delta({}))) == {}


def test_zero_factors_change_nothing_and_nan_factors_are_refused():
    outputs, inputs = factors(3)
    assert not LowRank.of(LINEAR, outputs * 0, inputs).dense(CPU).any()
    with pytest.raises(FloatingPointError):
        LowRank.of(LINEAR, outputs * torch.nan, inputs)


def test_one_more_delta_on_kept_sums_gives_the_bits_of_a_replay(tiny):
    network = Network(Checkpoint(str(tiny)), CPU)
    matrix = network.layers[0].mlp_output
    deltas = [{matrix.key: LowRank.of(matrix, torch.randn(96, 2) / 50, torch.randn(2, 256) / 50)} for _ in range(9)]
    weights = Weights(network)
    for count in range(1, 10):
        weights = weights.recomposed(deltas[:count])
    assert weights.sums
    for some in (deltas, deltas[:8], deltas[1:], deltas + deltas[:1]):
        assert weights.recomposed(some).digest == Weights(network).recomposed(some).digest


def test_a_dense_change_is_stored_exactly_and_near_what_was_fitted():
    fitted = torch.randn(4, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    change = from_tensors(load(encode_delta({"conv:weight": Dense.of(fitted)})))["conv:weight"]
    assert torch.equal(change.dense(fitted.device), Dense.of(fitted).dense(fitted.device))
    assert (change.dense(fitted.device) - fitted).abs().max() <= fitted.abs().max() * 2**-15
