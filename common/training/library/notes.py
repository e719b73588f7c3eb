"""What a library needs to find its place again. It may hold timings, so no rank compares it."""

import base64
import json
from typing import Any, NamedTuple

import safetensors.torch
import torch

from common.state.values import Encoder, decode


class Notes(NamedTuple):
    values: Any = None
    # Whether they were saved without the first rank 0, which alone writes the library's files.
    has_lost_main: bool = False
    may_be_last: bool = False

    def as_text(self, device: torch.device) -> str:
        encoder = Encoder("The library's state", device)
        tree = encoder.encode(self.values)
        tensors = {key: t.cpu().contiguous().clone() for key, t in encoder.tensors.items()}
        packed = base64.b64encode(safetensors.torch.save(tensors)).decode()
        return json.dumps([tree, packed, self.has_lost_main, self.may_be_last])

    @classmethod
    def of(cls, text: str, device: torch.device) -> "Notes":
        tree, packed, *flags = json.loads(text)
        tensors = safetensors.torch.load(base64.b64decode(packed))
        return cls(decode(tree, tensors, device), *flags)
