"""Data is made on the host, whatever default device a script has set."""

from contextlib import AbstractContextManager, nullcontext

import torch


def on_the_host() -> AbstractContextManager[object]:
    # The context slows every call to torch, so it is entered only under a mode, which a default
    # device is. Asking for that device would start CUDA, which a fork cannot.
    return torch.device("cpu") if torch.overrides.has_torch_function((None,)) else nullcontext()
