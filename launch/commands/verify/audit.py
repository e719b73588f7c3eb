"""Training once more, while watching for the habits that break the promise."""

import contextlib
import inspect
import io
import linecache
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from common.errors import Failure
from common.state.names import StateNames
from common.state.state import State
from common.step.micro_batch import MicroBatch
from common.step.step import Step
from common.torch_internals import buffers_written_by
from common.training import command
from common.training.trainer import AnyTrainer
from launch.commands.verify.comparing import same_bits

_MOST_ITEMS = 1000
_ASKS_FOR_RANK = re.compile(
    r"\bRANK\b|LOCAL_RANK|WORLD_SIZE|PROCID|get_rank|get_world_size|world\.(rank|size|is_main)"
)


@dataclass
class Evidence:
    """Names of what changed where it should not have."""

    tensors_in_a_pass: list[str] = field(default_factory=list)
    values_in_a_pass: list[str] = field(default_factory=list)
    values_in_a_step: list[str] = field(default_factory=list)
    values_in_a_preview: list[str] = field(default_factory=list)
    lines_about_rank: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)
    lost_at_a_restart: list[str] = field(default_factory=list)
    last_values: dict[str, object] = field(default_factory=dict)
    is_of_script: bool = False


def audit(trainer: type[AnyTrainer], flags: list[str]) -> Evidence:
    """In this process. The run that it leaves also shows whether the trainer repeats itself."""
    evidence = Evidence(lines_about_rank=list(lines_about_rank(inspect.getfile(trainer))))

    class Watched(trainer):  # type: ignore[valid-type, misc]
        def step(self, step: Step) -> None:
            for name in ("optimize", "gather"):
                setattr(step, name, _with_watched_passes(getattr(step, name), self, evidence))
            with _noting_values(self, evidence.values_in_a_step):
                super().step(step)
            evidence.last_values = _values(self)

        def preview(self, stem: Any) -> Any:
            found = evidence.values_in_a_preview
            with _noting_values(self, found), _noting_tensors(self, found):
                return super().preview(stem)

        @classmethod
        def presets(cls) -> Any:
            return trainer.presets()

    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = command.run(Watched, flags)
    if status:
        raise Failure("The run under observation did not finish:", output.getvalue().rstrip())
    evidence.unsaved = [
        line.removeprefix("Warning: ")
        for line in output.getvalue().splitlines()
        if line.startswith("Warning: self.")
    ]
    return evidence


def _with_watched_passes(
    phase: Callable[..., bool], trainer: AnyTrainer, evidence: Evidence
) -> Callable[..., bool]:
    def watched_phase(name: str, *arguments: Any, **options: Any) -> bool:
        work = arguments[0] if arguments else options.pop("loss", None) or options.pop("work")

        def watched_pass(micro: MicroBatch) -> Any:
            with (
                _noting_tensors(trainer, evidence.tensors_in_a_pass),
                _noting_values(trainer, evidence.values_in_a_pass),
            ):
                return work(micro)

        return phase(name, watched_pass, *arguments[1:], **options)

    return watched_phase


@contextlib.contextmanager
def _noting_tensors(trainer: AnyTrainer, found: list[str]) -> Iterator[None]:
    before = {name: tensor.clone() for name, tensor in _tensors(trainer).items()}
    yield
    for name, tensor in _tensors(trainer).items():
        if name not in found and not (name in before and same_bits(tensor, before[name])):
            found.append(name)


@contextlib.contextmanager
def _noting_values(trainer: AnyTrainer, found: list[str]) -> Iterator[None]:
    before = _values(trainer)
    yield
    found += [
        n for n, value in _values(trainer).items() if before.get(n) != value and n not in found
    ]


def _tensors(trainer: AnyTrainer) -> dict[str, Tensor]:
    state = State(trainer, trainer.state())
    modules = state.names.modules.items()
    handled = {f"{path}.{name}" for path, module in modules for name in buffers_written_by(module)}
    named = {f"{part}.{k}": t for part, of in state.weights().items() for k, t in of.items()}
    return {name: tensor for name, tensor in named.items() if name not in handled}


def _values(trainer: AnyTrainer) -> dict[str, object]:
    """What no checkpoint holds: the plain attributes of the trainer and of its modules."""
    parts = trainer.state()
    own = {
        key: value
        for key, value in vars(trainer).items()
        if key not in (*parts, "data", "settings")
    }
    values = {f"self.{key}": _summary(value) for key, value in own.items()}
    for path, module in StateNames(trainer, parts).modules.items():
        unsaved = {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
        internal = vars(nn.Module()).keys() - {"training"}
        # torch's older spectral norm and weight norm assign `weight` in every pass.
        derived = {"weight"} if module._forward_pre_hooks else set()
        for key, value in (vars(module) | unsaved).items():
            if key not in internal | derived:
                values[f"self.{path}.{key}"] = _summary(value)
    return values


def _summary(value: object, depth: int = 4) -> object:
    """Compares equal for as long as the value stays the same."""
    if not depth:
        return None
    match value:
        case bool() | int() | float() | str() | np.number() | None:
            return repr(value)
        case nn.Parameter() | nn.Module() | torch.optim.Optimizer():
            return None  # Held by a module or an optimiser, and so saved.
        case Tensor():
            return repr(value.sum().item())
        case np.ndarray():
            return value.shape, value.flat[:_MOST_ITEMS].tobytes()
        case torch.Generator():
            return value.get_state().tolist()
        case np.random.Generator():
            return repr(value.bit_generator.state)
        case random.Random():
            return value.getstate()
        case LRScheduler():
            return value.last_epoch
        case (list() | tuple()) as items:
            return [_summary(item, depth - 1) for item in items[:_MOST_ITEMS]], len(items)
        case dict() as entries:
            return _summary(list(entries.values()), depth)
    is_plain_object = hasattr(value, "__dict__") and not (
        callable(value) or inspect.ismodule(value)
    )
    return _summary(vars(value), depth - 1) if is_plain_object else None


def lines_about_rank(file: str) -> Iterator[str]:
    for number, line in enumerate(linecache.getlines(file), 1):
        if _ASKS_FOR_RANK.search(line.partition("#")[0]):
            yield f"{file}:{number}"
