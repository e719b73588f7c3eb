"""TrainingArguments, which would otherwise start a process group and take every card."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from anyrank.adapters.accelerate.state import refuse_engine
from anyrank.adapters.joining import joined, refuse
from anyrank.adapters.patching import around, require_on

_ENGINES = {
    "deepspeed": "DeepSpeed",
    "fsdp": "transformers' FSDP",
    "parallelism_config": "Tensor or context parallelism",
}
# What cannot keep the promise, with the reason and the remedy.
_REFUSED = {
    "auto_find_batch_size": "changes the global batch. Lower the batch size, and accumulate more",
    "enable_jit_checkpoint": "takes the signals on which anyrank saves. Leave it out",
}


def adapt(module: Any) -> None:
    kind = module.TrainingArguments
    require_on("transformers", kind, "__post_init__ _setup_devices main_process_first")
    around(kind, "__post_init__", _post_init)
    kind._setup_devices = cached_property(_setup_devices)
    kind._setup_devices.__set_name__(kind, "_setup_devices")
    kind.main_process_first = _main_process_first


def _post_init(stock: Any, self: Any) -> None:
    joined("cpu" if self.use_cpu else None)
    for name, engine in _ENGINES.items():
        if getattr(self, name, None):
            refuse_engine(engine)
    for name, why in _REFUSED.items():
        if getattr(self, name, None):
            refuse(f"{name} {why.partition('. ')[0]}.", f"{why.partition('. ')[2]}.")
    optimizer = str(getattr(self.optim, "value", self.optim))
    if "lomo" in optimizer or "layerwise" in optimizer:
        refuse(
            f"{optimizer} updates within the backward pass, before any sum.",
            "Choose another optim.",
        )
    stock(self)


def _setup_devices(self: Any) -> torch.device:
    from accelerate.state import AcceleratorState, PartialState

    if not getattr(self.accelerator_config, "__dict__", {}).pop("use_configured_state", False):
        AcceleratorState._reset_state(reset_partial_state=True)
    self.distributed_state, device = PartialState(cpu=self.use_cpu), joined().device
    self._n_gpu = int(device.type == "cuda")
    return device


@contextmanager
def _main_process_first(self: Any, local: bool = True, desc: str = "work") -> Iterator[None]:
    state = self.distributed_state
    with state.local_main_process_first() if local else state.main_process_first():
        yield
