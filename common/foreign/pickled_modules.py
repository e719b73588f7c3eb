"""Pickles that hold tensors among other objects, which torch's own safe loader refuses.

StyleGAN2-ADA's hold the source of their classes, which the original runs. Here it is only text.
"""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.foreign.pickles import Inert, read_pickle, read_zipped_pickle
from common.foreign.plain_tensors import REBUILDERS, STORAGES, load_unzipped

_INERT = re.compile(
    r"torch\.device"
    r"|torch\.nn\.parallel\.distributed\.(DistributedDataParallel|_\w+)"
    r"|torch\.distributed\.algorithms\.join\._JoinConfig"
    r"|omegaconf\.(base\.(Container)?Metadata|dictconfig\.DictConfig|listconfig\.ListConfig)"
    r"|omegaconf\.nodes\.\w+Node|typing\.Any|builtins\.(dict|list|int|str|float|bool|object)"
    r"|(pg_modules|timm|torch\.ao)\.[\w.]+|torch\.nn\.utils\.spectral_norm\.\w+"
    r"|training\.(diffusion\.Identity|augment\.Identity|diffaug\.DiffAugment)"
)


class _Persistent(Inert):
    """A module that came with its source."""

    def __init__(self, meta: dict[str, Any]) -> None:
        self.name = meta["class_name"]
        self.state = meta["state"]


class _AttributeDict(dict[str, Any]):
    """A plain dictionary has no attributes for the pickle to set."""


def _storage(raw: bytes) -> Tensor:
    return load_unzipped(io.BytesIO(raw), len(raw))


def _flat(raw: bytes, dtype: torch.dtype) -> Tensor:
    return (
        torch.frombuffer(bytearray(raw), dtype=dtype)
        if raw
        else torch.empty(0, dtype=dtype, device="cpu")
    )


def _dictionary(*_: Any) -> dict[Any, Any]:
    return {}


def _named_type(name: str) -> object:
    """dill writes even a set's type as a call."""
    return {"set": set, "dict": _dictionary}.get(name, Inert)


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "torch_utils.persistence._reconstruct_persistent_obj": _Persistent,
    "dnnlib.util.EasyDict": _AttributeDict,
    "torch.storage._load_from_bytes": _storage,
    **REBUILDERS,
    "collections.defaultdict": _dictionary,
    "collections.Counter": _dictionary,
    "dill._dill._load_type": _named_type,
    "dill._dill._create_array": Inert,
}


def _substitute(name: str) -> Callable[..., Any] | None:
    if name == "dnnlib.tflib.network.Network":
        raise ValueError(f"it holds TensorFlow's {name}; the original's legacy.py converts those")
    return Inert if _INERT.fullmatch(name) else _SUBSTITUTES.get(name)


def read_modules(path: Path) -> Any:
    """The file's contents, in which `PickledModule` makes sense of each module."""
    return read_pickle(path, _substitute)


def read_torch_archive(path: Path) -> Any:
    """What torch.save wrote, with optimisers and their schedulers left inert."""

    def substitute(name: str) -> Callable[..., Any] | None:
        if dtype := STORAGES.get(name):
            return lambda raw: _flat(raw, dtype)
        return Inert if name.startswith(("torch.optim.", "__builtin__.dict")) else _substitute(name)

    return read_zipped_pickle(path, substitute)


@dataclass(frozen=True)
class PickledModule:
    pickled: Inert

    @property
    def name(self) -> str:
        return getattr(self.pickled, "name", "")

    @property
    def attributes(self) -> dict[str, Any]:
        return self.pickled.state

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords that it was built with."""
        return _plain(self.attributes.get("_init_kwargs", {}))

    @property
    def children(self) -> dict[str, "PickledModule"]:
        modules = self.attributes.get("_modules", {})
        return {name: PickledModule(m) for name, m in modules.items() if m is not None}

    def unwrapped(self) -> "PickledModule":
        """Without DistributedDataParallel around it."""
        return self.children["module"] if list(self.children) == ["module"] else self

    def state_dict(self) -> dict[str, Tensor]:
        own = {**self.attributes["_parameters"], **self.attributes["_buffers"]}
        tensors = {key: tensor for key, tensor in own.items() if tensor is not None}
        for name, child in self.children.items():
            tensors |= {f"{name}.{key}": tensor for key, tensor in child.state_dict().items()}
        return tensors


def _plain(value: Any) -> Any:
    """With Hydra's containers as plain ones, less the entries that refer to other entries."""
    if isinstance(value, Inert) and isinstance(value.state, dict):
        return _plain(value.state.get("_content", value.state.get("_val")))
    if isinstance(value, dict):
        entries = ((key, _plain(entry)) for key, entry in value.items())
        return {key: e for key, e in entries if not (isinstance(e, str) and "${" in e)}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
