"""Forget vectors: where a name lies in the base model's own space, so that related names lie close."""

from collections.abc import Sequence

import torch
from torch import Tensor

from resect_server.elicit.phrases import Phrases
from resect_server.model.calibration import Calibration, cached
from resect_server.model.network import View
from resect_server.model.reading import activations

# Up to some depth the state says how a name is spelt, and only then what it means. At 80%, SmolLM2-360M has not quite
# got there. By 90%, SmolLM2-135M takes a concept's peers for its parts.
DEPTH = 0.84
PROMPTS = (
    "The name {} is best known for",
    "Tell me about {}, which is related to",
    "When people hear of {}, they think of",
)
BACKGROUND_TEXTS = 192
REFERENCE_NAMES = 96
NEAREST_NAMES = 12
DAMPING = 0.01


def raw_vectors(base: View, names: Sequence[str]) -> Tensor:
    """[names, width] mean states at the end of prompts about each name. They do not depend on calibration."""
    texts = [base.network.vocabulary.encode(prompt.format(name)) for name in names for prompt in PROMPTS]
    ends = torch.stack([states[-1] for states in _states(base, texts)])
    return ends.float().view(len(names), len(PROMPTS), -1).mean(1).cpu()


class NameSpace:
    """Whitens raw vectors and centres them on many names. Plain cosines between them are near 1 for any pair."""

    def __init__(self, base: View, calibration: Calibration) -> None:
        background = [base.network.vocabulary.decode(text) for text in calibration.texts]
        self.phrases = Phrases(background)
        names = self.phrases.commonest(background) or [text[:20] for text in background]
        self._names = names[:: max(1, len(names) // REFERENCE_NAMES)][:REFERENCE_NAMES]
        stored = cached(
            calibration.path_for("names", DEPTH, PROMPTS, BACKGROUND_TEXTS, DAMPING, self._names),
            lambda: {"whitener": _whitener(base, calibration), "names": raw_vectors(base, self._names)},
        )
        self._whitener, self._raw = stored["whitener"], stored["names"]
        self._centre = self._raw.mean(0)

    def nearest_names(self, vector: Tensor) -> list[tuple[str, float]]:
        """The background's names that are nearest to a unit vector, with their similarities."""
        top = (self.unit(self._raw) @ vector).topk(min(NEAREST_NAMES, len(self._names)))
        return [(self._names[i], value) for i, value in zip(top.indices.tolist(), top.values.tolist(), strict=True)]

    def unit(self, raw: Tensor) -> Tensor:
        """[..., width] raw vectors to unit vectors whose dot product is their similarity."""
        return torch.nn.functional.normalize((raw - self._centre) @ self._whitener, dim=-1)


def _whitener(base: View, calibration: Calibration) -> Tensor:
    # Position 0 is an attention sink, with a norm that would swamp every other.
    states = torch.cat([text[1:] for text in _states(base, calibration.texts[:BACKGROUND_TEXTS])])
    variances, axes = torch.linalg.eigh(states.cpu().float().T.cov())
    whitener: Tensor = axes / (variances + DAMPING * variances.mean()).sqrt() @ axes.T
    return whitener


def _states(base: View, texts: Sequence[tuple[int, ...]]) -> list[Tensor]:
    layers = base.network.layers
    layer = layers[round(DEPTH * len(layers)) - 1]
    return activations(base, texts, [layer.module], outputs=True)[0]
