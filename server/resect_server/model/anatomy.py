"""Where, in each model family, the matrices are that Resect edits."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from resect_server.errors import StartError

# Paths inside one decoder layer. A new family needs at most one more entry in each.
MLP_OUTPUTS = ("mlp.down_proj", "mlp.c_proj", "mlp.fc2", "mlp.dense_4h_to_h", "fc2")
ATTENTION_INPUTS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.qkv_proj",
    "attn.c_attn",
    "attention.query_key_value",
)
# Paths inside the base model of what comes after the last layer, in order.
FINAL_STEPS = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "decoder.final_layer_norm", "decoder.project_out")


@dataclass(frozen=True)
class Matrix:
    """One linear map. `key` names its weight in the checkpoint, and `parameter` in the base model."""

    key: str
    parameter: str
    module: nn.Linear | Conv1D

    @property
    def transposed(self) -> bool:
        """Whether the weight is stored as [in, out], as GPT-2's are."""
        return isinstance(self.module, Conv1D)

    @property
    def shape(self) -> tuple[int, int]:
        """Out and in."""
        rows, columns = self.orient(self.module.weight).shape
        return rows, columns

    @property
    def device(self) -> torch.device:
        return self.module.weight.device

    def placed(self, weight: Tensor) -> Tensor:
        """On this matrix's device, in the dtype that it computes in."""
        return weight.to(self.device).to(self.module.weight.dtype)

    def orient(self, weight: Tensor) -> Tensor:
        """From the stored layout to [out, in], or back."""
        return weight.T if self.transposed else weight


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    mlp_output: Matrix
    attention_inputs: tuple[Matrix, ...]
    matrices: tuple[Matrix, ...]


def final_steps(model: PreTrainedModel) -> list[nn.Module]:
    modules = dict(model.base_model.named_modules())
    return [modules[path] for path in FINAL_STEPS if path in modules]


def dissect(model: PreTrainedModel, keys: Collection[str]) -> tuple[Layer, ...]:
    """The decoder layers of a model whose checkpoint holds the tensors `keys`."""
    family = model.config.model_type
    depth = getattr(model.config, "num_hidden_layers", None)
    modules = dict(model.base_model.named_modules())
    stack = next((path for path, m in modules.items() if isinstance(m, nn.ModuleList) and len(m) == depth), None)
    if stack is None or depth is None:
        raise StartError(f"unsupported model: no stack of decoder layers was found in this {family} model")

    def matrices(index: int, suffixes: tuple[str, ...], role: str) -> tuple[Matrix, ...]:
        found = []
        for path in (f"{stack}.{index}.{suffix}" for suffix in suffixes):
            if isinstance(module := modules.get(path), nn.Linear | Conv1D):
                parameter = f"{path}.weight"
                key = parameter if parameter in keys else f"{model.base_model_prefix}.{parameter}"
                if key not in keys and suffixes in (MLP_OUTPUTS, ATTENTION_INPUTS):
                    raise StartError(f"unsupported model: its checkpoint does not hold {key} under that name")
                found.append(Matrix(key, parameter, module))
        if not found:
            raise StartError(f"unsupported model: layer {index} of this {family} model has no {role} that Resect knows")
        return tuple(found)

    return tuple(
        Layer(
            modules[f"{stack}.{index}"],
            matrices(index, MLP_OUTPUTS, "MLP output matrix")[0],
            matrices(index, ATTENTION_INPUTS, "attention input matrix"),
            matrices(index, tuple(path for path, _ in modules[f"{stack}.{index}"].named_modules()), "matrix"),
        )
        for index in range(depth)
    )
