"""For counting: CPU tensors whose memory is marked as being on `cuda:N`.

It notes what would make the host wait. Unlike the tests' simulated cards, it lets large
operations be left out, and Inductor's CPU scheduler count kernels.
"""

import contextlib
import traceback
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
_READS_VALUES = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "equal"),
    *("nonzero", "masked_select", "bincount", "unique"),
}


def place_of(tensor: Tensor) -> torch.device:
    return getattr(tensor.untyped_storage(), "place", HOST)


def tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class PretendGPU(TorchFunctionMode):
    """`waits` names the function behind each wait."""

    def __init__(self) -> None:
        super().__init__()
        self.current = torch.device("cuda", 0)
        self.waits: list[str] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda"):
            place = place_of(args[0])
            return place if function.__self__.__name__ == "device" else place != HOST
        if name in ("to", "cpu") and isinstance(args[0], Tensor):
            return self._moved(args[0], *(args[1:] if name == "to" else [HOST]), **kwargs)
        tensors = tensors_in((args, kwargs))
        place = next((place_of(t) for t in tensors if place_of(t) != HOST), HOST)
        if place != HOST:
            self._note_waits(name, args, kwargs)
        if kwargs.get("device") and name != "_parse_to":
            place = self._resolved(kwargs["device"])
            kwargs["device"] = HOST if place.type == "cuda" else place
            if place.type == "cuda" and name in ("tensor", "as_tensor"):
                self._wait()
        result = function(*args, **kwargs)
        return result if name == "copy_" else self._marked(result, place)

    def _moved(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        device, dtype, queued, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = place_of(args[0])
        source = place_of(tensor)
        target = self._resolved(device) if device else source
        if source != target and not (queued and source == HOST):
            self._wait()
        layout = layout or torch.preserve_format
        moved = tensor.to(
            dtype or tensor.dtype, copy=copy or source != target, memory_format=layout
        )
        return self._marked(moved, target)

    def _note_waits(self, name: str, args: Any, kwargs: Any) -> None:
        if name in ("__getitem__", "__setitem__") and place_of(args[0]) != HOST:
            indices = tensors_in(args[1])
            if any(index.dtype == torch.bool or place_of(index) == HOST for index in indices):
                self._wait()
        elif name == "copy_" and not kwargs.get("non_blocking"):
            if place_of(args[0]) != place_of(args[1]):
                self._wait()
        elif name in _READS_VALUES:
            self._wait()

    def _resolved(self, device: torch.device | str) -> torch.device:
        return (
            self.current if torch.device(device) == torch.device("cuda") else torch.device(device)
        )

    def _marked(self, result: Any, place: torch.device) -> Any:
        for tensor in tensors_in(result) if place.type == "cuda" else ():
            vars(tensor.untyped_storage())["place"] = place
        return result

    def _wait(self) -> None:
        for frame, _ in traceback.walk_stack(None):
            module = frame.f_globals["__name__"]
            if module == "torch.nn.utils.clip_grad":
                return  # It asks torch's C++ where the gradients are, which knows the truth.
            if module != __name__ and not module.startswith("torch"):
                self.waits.append(f"{module}.{frame.f_code.co_name}")
                return


@contextlib.contextmanager
def pretend_gpu() -> Iterator[PretendGPU]:
    gpu = PretendGPU()
    runtime = mock.patch.multiple(
        torch.cuda,
        device_count=lambda: 1,
        set_device=lambda device: setattr(gpu, "current", torch.device(device)),
        get_device_properties=lambda device: SimpleNamespace(uuid=str(device), name="pretend"),
        get_device_capability=lambda device: (9, 0),
        device=lambda device: contextlib.nullcontext(),
        manual_seed=lambda seed: None,
        get_rng_state=lambda device: torch.zeros(16, dtype=torch.uint8),
        set_rng_state=lambda state, device: None,
    )
    with (
        runtime,
        mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor),
        torch.backends.cudnn.flags(enabled=True),
        gpu,
    ):
        try:
            yield gpu
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False
