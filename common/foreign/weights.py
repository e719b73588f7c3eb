"""Reading a file of weights into CPU memory, without running anything that it holds."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from common.errors import Refusal
from common.foreign.pickles import require_uncompressed
from common.foreign.plain_tensors import load_unzipped, require_backed

_MOST_EXPANSION = 100
_REMEDY = "Name a .safetensors file, or a state dict of plain tensors written by torch.save."


def load_plain(path: Path) -> Any:
    """Tensors, numbers and containers of them."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path, device="cpu")
        with path.open("rb") as file:
            if file.peek(1).startswith(pickle.PROTO):
                return load_unzipped(file, path.stat().st_size)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                require_uncompressed(archive, path, _MOST_EXPANSION)
        contents = torch.load(path, map_location="cpu", weights_only=True)
        _require_all_backed(contents, set())
        return contents
    except pickle.UnpicklingError:
        raise Refusal(f"{path} is damaged, or holds more than plain tensors.", _REMEDY) from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise Refusal(f"Cannot read weights from {path}: {error}", _REMEDY) from None
    except Exception as error:  # A damaged pickle can raise anything.
        cause = str(error) or type(error).__name__
        raise Refusal(
            f"{path} is damaged, or holds more than plain tensors ({cause:.200}).", _REMEDY
        ) from None


def _require_all_backed(value: object, seen: set[int]) -> None:
    if isinstance(value, Tensor):
        require_backed(value)
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for inner in value.values() if isinstance(value, dict) else value:
            _require_all_backed(inner, seen)


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a state dict, without the prefix that DistributedDataParallel adds."""
    weights = load_plain(path)
    items = weights.items() if isinstance(weights, dict) else [(None, None)]
    if not all(isinstance(name, str) and torch.is_tensor(tensor) for name, tensor in items):
        raise Refusal(f"{path} is not a state dict.", _REMEDY)
    if all(name.startswith("module.") for name in weights):
        return {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights
