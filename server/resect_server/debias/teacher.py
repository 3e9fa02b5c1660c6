"""A teacher's view of a concept, carried into the student's channels by a small autoencoder (Gupta et al., 2023)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate, mse_loss
from transformers import AutoImageProcessor, AutoModel

from resect_server.debias.examples import unpadded
from resect_server.debias.texts import TextLearner
from resect_server.errors import StartError
from resect_server.model.checkpoint import Checkpoint
from resect_server.model.images import Lens
from resect_server.model.network import Network, View
from resect_server.progress import Report

CHANNELS = 64
GRID = 8
"""An image teacher sees this many patches a side."""

TEACHER_ROWS = 16
STEPS, ROWS, RATE = 400, 256, 3e-3

type Teacher = Callable[[Tensor], Tensor]
"""The student's inputs to the teacher's [n, positions, channels] states."""


def image_teacher(checkpoint: Checkpoint, device: torch.device, pause: Callable[[], None]) -> Teacher:
    """The patch tokens of a vision transformer, such as DINOv2."""
    try:
        model = checkpoint.load_model(AutoModel, dtype=torch.float32)
        lens = Lens(AutoImageProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False), 3)
        side = GRID * model.config.patch_size
    except (OSError, ValueError, RuntimeError, AttributeError, TypeError) as error:
        raise StartError(f"{checkpoint.name} is not a vision transformer: {error}") from error
    model.to(device).eval().requires_grad_(False)

    def states(pixels: Tensor) -> Tensor:
        pause()
        resized = interpolate(pixels.to(device).float().expand(-1, 3, -1, -1), side, mode="bilinear", antialias=True)
        tokens: Tensor = model(lens.normalise(resized), interpolate_pos_encoding=True).last_hidden_state
        return tokens[:, -(GRID**2) :]

    return states


def text_teacher(network: Network, student: TextLearner) -> Teacher:
    """Another language model, read at the same share of its depth."""
    own = student.view.network
    index = math.ceil((student.index + 1) * len(network.layers) / len(own.layers)) - 1
    teacher = TextLearner(View(network, pause=student.view.pause), index)

    def states(tokens: Tensor) -> Tensor:
        texts = [network.vocabulary.encode(own.vocabulary.decode(text))[: network.context] for text in unpadded(tokens)]
        return teacher.last_states(texts)[0][:, None].float()

    return states


@torch.no_grad()
def taught_states(teacher: Teacher, inputs: Tensor, report: Report) -> Tensor:
    """[n, positions, at most 64]: the teacher's states on their main components, with unit variance."""
    found = []
    for start in range(0, len(inputs), TEACHER_ROWS):
        report("asking the teacher", start / len(inputs))
        found.append(teacher(inputs[start : start + TEACHER_ROWS]).cpu())
    states = torch.cat(found)
    states = states - states.mean((0, 1))
    rows = states.flatten(0, 1)
    reduced: Tensor = states @ torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -CHANNELS:]
    return reduced / reduced.std().clamp(min=1e-12)


def carried(taught: Tensor, own: Tensor, generator: torch.Generator) -> Tensor:
    """[n, positions, channels]: the teacher's states in the channels of the student's `own`, on the coarser grid.

    The encoder learns to come near the student's states, while the decoder must get the teacher's back from it.
    """
    positions = math.isqrt(min(taught.shape[1], own.shape[1])) ** 2
    taught, own = _on_grid(taught, positions), _on_grid(own, positions)
    centre = own.mean((0, 1))
    scale = (own - centre).std().clamp(min=1e-12)
    sources, goals = taught.flatten(0, 1), ((own - centre) / scale).flatten(0, 1)
    with torch.random.fork_rng([]):
        torch.manual_seed(int(torch.randint(2**31, (), generator=generator)))
        encoder, decoder = _map(sources.shape[1], goals.shape[1]), _map(goals.shape[1], sources.shape[1])
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], RATE)
    for rows in torch.randint(len(sources), (STEPS, min(ROWS, len(sources))), generator=generator):
        codes = encoder(sources[rows])
        optimiser.zero_grad()
        (mse_loss(decoder(codes), sources[rows]) + mse_loss(codes, goals[rows])).backward()
        optimiser.step()
    states: Tensor = encoder(taught).detach() * scale + centre
    return states


def _map(given: int, made: int) -> nn.Module:
    return nn.Sequential(nn.Linear(given, CHANNELS), nn.ReLU(), nn.Linear(CHANNELS, made))


def _on_grid(states: Tensor, positions: int) -> Tensor:
    """Pools [n, positions, channels] states to a square grid. Tokens before a square number of patches are left out."""
    if states.shape[1] == positions:
        return states
    side = math.isqrt(states.shape[1])
    grid = states[:, -(side**2) :].mT.unflatten(2, (side, side))
    return adaptive_avg_pool2d(grid, math.isqrt(positions)).flatten(2).mT
