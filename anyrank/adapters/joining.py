"""The process's one run, which it joins when a library first asks where it stands."""

import random
from types import ModuleType
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

import anyrank

OWN_LOOP = "write a loop of your own with anyrank.Run() (docs/own-loop.md)"

_run: "anyrank.LibraryRun | None" = None
_has_begun = False


def adapt(_torch: ModuleType) -> None:
    """A script that seeds nothing must still build the same model and data at each start."""
    _seed(0)
    register_optimizer_step_pre_hook(_require_a_run)


def joined(device: str | None = None) -> "anyrank.LibraryRun":
    global _run
    if _run is None:
        if dist.is_available() and dist.is_initialized():
            raise anyrank.Refusal(
                "The script has started torch.distributed by itself.",
                "Leave out init_process_group(): anyrank joins the ranks.",
            )
        is_unseeded = torch.initial_seed() == 0
        _run = anyrank.LibraryRun(device=device) if device else anyrank.LibraryRun()
        if is_unseeded:
            _seed(_run.settings.seed)
    return _run


def for_training() -> "anyrank.LibraryRun":
    """A script's next training, as of another fold, is a run with a folder of its own."""
    global _run
    if (earlier := joined()).is_finished:
        _run = anyrank.LibraryRun(device=earlier.settings.device)
        _run.propose_processes(earlier.nominal_processes)
    return joined()


def note_beginning() -> None:
    global _has_begun
    _has_begun = True


def refuse(cause: str, remedy: str) -> NoReturn:
    joined().refuse(cause, remedy)


def seed_of_the_script() -> int:
    """Rank 0's, since a script may add its rank."""
    return joined().world.on_main(torch.initial_seed)


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _require_a_run(optimizer: object, *_: object) -> None:
    if not _has_begun:
        refuse(
            f"The script steps {type(optimizer).__name__} outside the loops that anyrank adapts, "
            "so each process would train alone, and nothing would be saved.",
            "Train with Trainer.train(), Lightning's fit(), or an optimiser and a DataLoader that "
            f"went through Accelerate's prepare(); or {OWN_LOOP}.",
        )
