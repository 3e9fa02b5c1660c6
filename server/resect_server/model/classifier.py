"""An image classifier as the resident model, and views of it with some tensors substituted."""

import json
import pkgutil
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModelForImageClassification, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from resect.audit.digests import weight_files
from resect_server.errors import StartError
from resect_server.model.checkpoint import PREPROCESSOR, Checkpoint
from resect_server.model.images import Lens

# After a transformer's last block the head may read one token alone, so a vector added to the others does nothing.
TRANSFORMER_DEPTH = 0.75

type Tap = Callable[[Tensor], Tensor]
"""Takes a module's output as [images, positions, channels], and gives what stands in for it."""


def is_classifier(checkpoint: Checkpoint) -> bool:
    """Whether its config is that of a Hugging Face or a timm image classifier."""
    config = _config(checkpoint)
    return "pretrained_cfg" in config or any("ForImageClassification" in a for a in config.get("architectures") or ())


class Classifier:
    """It computes in float32 and stays in evaluation mode, so no pass moves a BatchNorm's statistics.

    layers: the modules that run once and give a tensor, in the order in which they finish, with their outputs' shapes.
    parameters: the module's name of each parameter that may be edited, by its key in the checkpoint.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, factory: str = "", like: Classifier | None = None
    ) -> None:
        self.checkpoint, self.device = checkpoint, device
        config = _config(checkpoint)
        try:
            self.module = _from_factory(checkpoint, factory) if factory else _pretrained(checkpoint)
            self.module.to(device, torch.float32).eval().requires_grad_(False)
            self.parameters = _editable(self.module, checkpoint)
            self.lens: Lens = like.lens if like else Lens(_processor(checkpoint, config), config.get("num_channels", 3))
            self.layout = torch.channels_last
            try:
                self.layers, scores = self._trace()
            except RuntimeError:
                # That layout is much the quicker on a CPU, but a network that calls `view` cannot take it.
                self.layout = torch.contiguous_format
                self.layers, scores = self._trace()
        except (OSError, ValueError, RuntimeError, ImportError, AttributeError, TypeError) as error:
            raise StartError(f"cannot load {checkpoint.name} as an image classifier: {error}") from error
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise StartError(f"{checkpoint.name} does not give a score for each of two or more classes")
        if like and like.layers != self.layers:
            raise StartError(f"{checkpoint.name} is not the resident model's shape")
        names = config.get("id2label") or getattr(getattr(self.module, "config", None), "id2label", None) or {}
        labels = [str(names.get(str(index), names.get(index, index))) for index in range(scores.shape[1])]
        uses = Counter(labels)
        own = tuple(label if uses[label] == 1 else f"{label} ({index})" for index, label in enumerate(labels))
        self.classes: tuple[str, ...] = like.classes if like else own
        self.bottleneck = self._bottleneck()

    def install(self, tensors: Mapping[str, Tensor]) -> None:
        """Make these the resident values. Only a commit does."""
        for key, tensor in tensors.items():
            self.module.get_parameter(self.parameters[key]).data = tensor.to(self.device, torch.float32)

    def _trace(self) -> tuple[dict[str, torch.Size], Tensor]:
        seen: list[tuple[str, torch.Size]] = []

        def note(name: str, module: nn.Module, given: object, output: object) -> None:
            if name and isinstance(output, Tensor) and 2 <= output.ndim <= 4 and len(output) == len(blank):
                seen.append((name, by_position(output).shape[1:]))

        blank = torch.zeros(3, *self.lens.shape)
        with ExitStack() as hooks:
            for name, module in self.module.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
            scores = ClassifierView(self).run(blank)
        calls = Counter(name for name, _ in seen)
        return {name: shape for name, shape in seen if calls[name] == 1}, scores

    def _bottleneck(self) -> str:
        """The last module with weights whose output still has positions; in a transformer, a late block."""
        modules = dict(self.module.named_modules())
        weighted = [name for name in self.layers if any(True for _ in modules[name].parameters())]
        if not weighted:
            raise StartError(f"{self.checkpoint.name} has no layer with weights whose output Resect can read")
        blocks = [
            name
            for name in weighted
            if name.rpartition(".")[2].isdigit()
            and any("Attention" in type(m).__name__ for m in modules[name].children())
        ]
        if blocks:
            return blocks[max(0, int(TRANSFORMER_DEPTH * len(blocks)) - 1)]
        return next((name for name in reversed(weighted) if self.layers[name][0] > 1), weighted[0])


@dataclass(frozen=True)
class ClassifierView:
    """The classifier with `tensors` standing in for its own, for one pass at a time. See `View`."""

    classifier: Classifier
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    pause: Callable[[], None] = lambda: None

    def substitute(self, tensors: Mapping[str, Tensor]) -> ClassifierView:
        placed = {key: tensor.to(self.classifier.device, torch.float32) for key, tensor in tensors.items()}
        return replace(self, tensors={**self.tensors, **placed})

    def weight(self, key: str) -> Tensor:
        return self.tensors.get(key, self.classifier.module.get_parameter(self.classifier.parameters[key]))

    def run(self, pixels: Tensor, layer: str = "", tap: Tap | None = None) -> Tensor:
        """[n, classes] logits of [n, channels, height, width] pixels."""
        self.pause()
        model = self.classifier
        given = model.lens.normalise(pixels.to(model.device)).contiguous(memory_format=model.layout)
        parameters = {model.parameters[key]: tensor for key, tensor in self.tensors.items()}
        with ExitStack() as hooks:
            if tap:
                hooks.enter_context(model.module.get_submodule(layer).register_forward_hook(partial(_hook, tap)))
            output = torch.func.functional_call(model.module, parameters, (given,), tie_weights=False)
        logits: Tensor = getattr(output, "logits", output)
        return logits


def by_position(output: Tensor) -> Tensor:
    """A module's output as [n, positions, channels]."""
    return (output.flatten(2).mT if _has_channels_first(output) else output).reshape(len(output), -1, _channels(output))


def _has_channels_first(output: Tensor) -> bool:
    return output.ndim == 4 and not output.shape[1] == output.shape[2] != output.shape[3]


def _channels(output: Tensor) -> int:
    return output.shape[1 if _has_channels_first(output) else -1]


def _hook(tap: Tap, module: nn.Module, given: object, output: Tensor) -> Tensor:
    """A copy goes on, since the next step may work in place."""
    changed = tap(by_position(output))
    return torch.empty_like(output).copy_(
        (changed.mT if _has_channels_first(output) else changed).reshape(output.shape)
    )


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    path = checkpoint.folder / "config.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartError(f"cannot read the config.json of {checkpoint.name}: {error}") from error


def _pretrained(checkpoint: Checkpoint) -> nn.Module:
    loaded = checkpoint.load_model(AutoModelForImageClassification, dtype=torch.float32, output_loading_info=True)
    if missing := loaded[1]["missing_keys"]:
        raise StartError(f"{checkpoint.name} lacks weights, among them {min(missing)}")
    module: nn.Module = loaded[0]
    return module


def _from_factory(checkpoint: Checkpoint, factory: str) -> nn.Module:
    module = pkgutil.resolve_name(factory)()
    if not isinstance(module, nn.Module):
        raise StartError(f"the factory {factory} did not return a torch.nn.Module")
    module.load_state_dict(
        {k: t.clone() for path in weight_files(checkpoint.folder) for k, t in load_file(path).items()}
    )
    return module


def _processor(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Any:
    if "pretrained_cfg" not in config and not (checkpoint.folder / PREPROCESSOR).exists():
        raise StartError(f"{checkpoint.name} has no {PREPROCESSOR}, which says how images are resized and normalised")
    return AutoImageProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)


def _editable(module: nn.Module, checkpoint: Checkpoint) -> dict[str, str]:
    """transformers renames some tensors as it loads them. One that it splits or joins, or that is tied, stays fixed."""
    own = dict(module.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, own.values()))
    names = {id(tensor): name for name, tensor in own.items() if uses[id(tensor)] == 1}
    saved = revert_weight_conversion(module, dict(own)) if isinstance(module, PreTrainedModel) else own
    keys = {key.removeprefix("timm_model.") if key not in checkpoint.hashes else key: t for key, t in saved.items()}
    return {key: names[id(tensor)] for key, tensor in keys.items() if key in checkpoint.hashes and id(tensor) in names}
