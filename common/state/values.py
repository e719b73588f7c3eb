"""Nested state as JSON beside named tensors, from which every value returns with its own type."""

import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.distributed.slices import is_sharded
from common.errors import Refusal

# JSON. A list or a plain value stands for itself; a dictionary's "type" says what it stands for.
Tree = Any
# What state.json says of one part. Empty in format 1.
Record = dict[str, Any]

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
# For each type that is written as text: there and back.
_AS_TEXT: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    float: (repr, float),
    complex: (repr, complex),
    bytes: (bytes.hex, bytes.fromhex),
    PosixPath: (str, PosixPath),
    range: (lambda r: f"{r.start} {r.stop} {r.step}", lambda t: range(*map(int, t.split()))),
    torch.device: (str, torch.device),
    torch.dtype: (str, {str(d): d for d in vars(torch).values() if type(d) is torch.dtype}.get),
}
_FROM_TEXT = {kind.__name__: read for kind, (_, read) in _AS_TEXT.items()}


class Encoder:
    """Collects the `tensors` of one part, under keys that follow from their paths."""

    def __init__(self, part: str, device: torch.device) -> None:
        self.part = part
        self.device = device
        self.tensors: dict[str, Tensor] = {}
        self._nodes: dict[int, tuple[Tensor, Tree]] = {}
        self._within: set[int] = set()

    def encode(self, value: Any, path: str = "") -> Tree:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in _AS_TEXT:
            return {"type": kind.__name__, "text": _AS_TEXT[kind][0](value)}
        if kind in (Tensor, nn.Parameter) or is_sharded(value):
            return self._tensor(value, path)
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        if id(value) in self._within:
            raise self._refusal(path, "contains itself")
        self._within.add(id(value))
        tree = self._container(value, path)
        self._within.remove(id(value))
        return tree

    def _container(self, value: Any, path: str) -> Tree:
        kind, prefix = type(value), path and f"{path}/"
        node: dict[str, Any] = {"type": kind.__name__}
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            node["factory"] = getattr(value.default_factory, "__name__", None)
        elif kind is deque:
            node["maxlen"] = value.maxlen
        elif kind not in (list, *_SEQUENCES.values(), *_MAPPINGS.values()):
            raise self._refusal(path, f"is a {kind.__qualname__}")
        if isinstance(value, dict):
            if any(isinstance(key, Tensor) for key in value):
                raise self._refusal(path, "has tensors as keys")
            pairs = (
                (self.encode(k, path), self.encode(v, f"{prefix}{k}")) for k, v in value.items()
            )
            return node | {"pairs": list(map(list, pairs))}
        # A set's own order depends on the process's hash seed.
        ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        items = [self.encode(item, f"{prefix}{n}") for n, item in enumerate(ordered)]
        return items if isinstance(value, list) else node | {"items": items}

    def _tensor(self, tensor: Tensor, path: str) -> Tree:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise self._refusal(path, "is a sparse, quantised or meta tensor")
        if id(tensor) not in self._nodes:
            plain = tensor.detach()
            plain = torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain
            marks = {
                "complex": tensor.is_complex(),
                "parameter": isinstance(tensor, nn.Parameter),
                "requires_grad": tensor.requires_grad and tensor.is_leaf,
                "on_host": tensor.device.type != self.device.type,
                # A learning rate is a hyperparameter also where it is a tensor.
                "rate": path.endswith(("/lr", "_lr"))
                and tensor.numel() == 1
                and repr(plain.item()),
            }
            node = {"type": "tensor", "key": self._keep(plain, path)}
            self._nodes[id(tensor)] = tensor, node | {k: v for k, v in marks.items() if v}
        return self._nodes[id(tensor)][1]

    def _array(self, value: np.ndarray | np.generic, path: str) -> Tree:
        if value.dtype.kind not in "biufcSUMm":
            raise self._refusal(path, f"is an array of {value.dtype}")
        if isinstance(value, np.generic):
            return {"type": "scalar", "dtype": value.dtype.str, "text": value.tobytes().hex()}
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape, key = list(value.shape), self._keep(raw, path)
        return {"type": "array", "key": key, "dtype": value.dtype.str, "shape": shape}

    def _keep(self, tensor: Tensor, path: str) -> str:
        key = path or "value"
        while key in self.tensors:
            key += "'"
        self.tensors[key] = tensor
        return key

    def _refusal(self, path: str, what: str) -> Refusal:
        return Refusal(
            f"{'/'.join(filter(None, [self.part, path]))} {what}, which no checkpoint can hold.",
            "Have its state_dict() give tensors, arrays, numbers, text and plain containers.",
        )


def decode(tree: Tree, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    """Tensors are copied. Only the types named in this file are ever built."""
    made: dict[str, Tensor] = {}

    def tensor_of(node: dict[str, Any]) -> Tensor:
        tensor = tensors[node["key"]].to("cpu" if node.get("on_host") else device, copy=True)
        tensor = torch.view_as_complex(tensor) if node.get("complex") else tensor
        tensor = nn.Parameter(tensor, requires_grad=False) if node.get("parameter") else tensor
        return tensor.requires_grad_(node.get("requires_grad", False))

    def value_of(node: Tree) -> Any:
        if not isinstance(node, dict):
            return list(map(value_of, node)) if isinstance(node, list) else node
        kind = node["type"]
        if kind == "tensor":
            return (
                made[key] if (key := node["key"]) in made else made.setdefault(key, tensor_of(node))
            )
        if kind == "array":
            raw = tensors[node["key"]].numpy().tobytes()
            return np.frombuffer(raw, node["dtype"]).reshape(node["shape"]).copy()
        if kind == "scalar":
            return np.ndarray((), _plain(node["dtype"]), bytes.fromhex(node["text"]).ljust(4))[()]
        if "text" in node:
            return _FROM_TEXT[kind](node["text"])
        if "items" in node:
            items = value_of(node["items"])
            return deque(items, node["maxlen"]) if kind == "deque" else _SEQUENCES[kind](items)
        pairs = dict(value_of(node["pairs"]))
        if kind == "defaultdict":
            return defaultdict(_FACTORIES.get(node["factory"]), pairs)
        return _MAPPINGS[kind](pairs)

    return value_of(tree)


def special_numbers(
    tree: Tree, tensors: Mapping[str, Tensor], path: str
) -> Iterator[tuple[str, Any]]:
    """The numbers and arrays that are no plain JSON, and so may not be finite, by their paths."""
    if not isinstance(tree, dict | list):
        return
    if isinstance(tree, list) or "items" in tree:
        inner = list(enumerate(tree if isinstance(tree, list) else tree["items"]))
    else:
        inner = tree.get("pairs", [])
        if tree["type"] in ("float", "complex") or tree.get("dtype", "  ")[1] in "fc":
            yield path, decode(tree, tensors, torch.device("cpu"))
    for key, value in inner:
        yield from special_numbers(value, tensors, f"{path}.{key}")


def without_tensors(tree: Tree) -> Tree:
    """What is left of a state when only its hyperparameters count."""
    if isinstance(tree, list):
        return list(map(without_tensors, tree))
    if not isinstance(tree, dict):
        return tree
    if "key" in tree:
        return {"type": "tensor", "key": None, "rate": tree.get("rate")}
    return {name: without_tensors(inner) for name, inner in tree.items()}


def alike(a: Tree, b: Tree) -> bool:
    return json.dumps(without_tensors(a)) == json.dumps(without_tensors(b))


def _plain(dtype: str) -> np.dtype[Any]:
    if np.dtype(dtype).hasobject:
        raise ValueError("a checkpoint holds no objects")
    return np.dtype(dtype)
