"""Which devices a model runs on, in which dtype, and how its layers are shared out among them."""

from collections.abc import Iterator, Sequence

import torch
from accelerate import dispatch_model
from torch import Tensor, nn

from resect_server.errors import StartError

EDITABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The memory that an edit may take at its peak, as a multiple of the weights.
HEADROOM = 2


def choose_devices(names: str, weight_bytes: int = 0) -> list[torch.device]:
    """Those named, with commas between. For "auto", the first GPU if it has room, else all, and with none the CPU."""
    if names == "auto" and not torch.cuda.is_available():
        names = "cpu"
    elif names == "auto":
        count = 1 if HEADROOM * weight_bytes <= torch.cuda.mem_get_info(0)[0] else torch.cuda.device_count()
        names = ",".join(f"cuda:{index}" for index in range(count))
    return [_usable(name.strip()) for name in names.split(",")]


def _usable(name: str) -> torch.device:
    try:
        return torch.empty(0, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise StartError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error


def compute_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The stored dtype where the hardware is quick at it, else float32, which holds the same values exactly."""
    if stored not in EDITABLE_DTYPES:
        raise StartError(f"unsupported model: its weights are stored as {stored}")
    if device.type == "cpu" and not (stored == torch.bfloat16 and is_quick_at_bfloat16(device)):
        return torch.float32
    return stored


def is_quick_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def spread(model: nn.Module, layers: Sequence[nn.Module], devices: Sequence[torch.device]) -> None:
    """Gives each device an even run of the layers, and the first all else. Nothing is offloaded."""
    places = {layer: devices[index * len(devices) // len(layers)] for index, layer in enumerate(layers)}

    def parts(parent: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
        for name, child in parent.named_children():
            if child not in places and layers[0] in child.modules():
                yield from parts(child, f"{prefix}{name}.")
            else:
                yield prefix + name, str(places.get(child, devices[0]))

    # With any other main device, accelerate takes the CPU for a place to offload to.
    dispatch_model(model, dict(parts(model, "")), main_device="cpu", force_hooks=True)


def on_host(tensor: Tensor, device: torch.device) -> Tensor:
    """In the host's memory, of the kind from which `device` reads fastest."""
    if device.type != "cuda":
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
