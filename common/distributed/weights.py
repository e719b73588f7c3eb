"""Reading a file of weights into CPU memory, without running anything that it holds."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from common.errors import Refusal
from common.foreign.plain_tensors import load_unzipped

_REMEDY = "Name a .safetensors file, or a state dict of plain tensors written by torch.save."


def load_plain(path: Path) -> Any:
    """Tensors, numbers and containers of them."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path, device="cpu")
        with path.open("rb") as file:
            if file.peek(1).startswith(pickle.PROTO):
                return load_unzipped(file, path.stat().st_size)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, LookupError, ValueError, TypeError, AttributeError):
        raise Refusal(f"{path} is damaged, or holds more than plain tensors.", _REMEDY) from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise Refusal(f"Cannot read weights from {path}: {error}", _REMEDY) from None


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a state dict, without the prefix that DistributedDataParallel adds."""
    weights = load_plain(path)
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise Refusal(f"{path} is not a state dict.", _REMEDY)
    if all(name.startswith("module.") for name in weights):
        return {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights
