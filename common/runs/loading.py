"""Putting one stored part into an object, outside any run."""

from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from common.distributed.slices import fitted
from common.runs.tensor_files import read_records
from common.step.parts import module_state
from common.step.state import frozen_in, require_frozen
from common.step.values import decode

T = TypeVar("T")


def load_into(held: T, folder: Path, part: str, tensors: dict[str, Tensor]) -> T:
    record, host, target = read_records(folder).get(part, {}), torch.device("cpu"), cast(Any, held)
    if not isinstance(held, nn.Module):
        target.load_state_dict(decode(record["state"], tensors, host) if record else tensors)
        return held
    whole = frozen_in(held.state_dict(), record, without=tensors) | tensors
    require_frozen(part, record, whole)
    live = held.state_dict()
    whole = {key: fitted(tensor, live.get(key)) for key, tensor in whole.items()}
    held.load_state_dict(module_state(whole, record, host))
    held.eval().requires_grad_(False)
    return held
