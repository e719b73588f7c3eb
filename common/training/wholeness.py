"""Telling whether the state is still that of the last whole step, so that a failure can save it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.step.digests import summary_of
from common.step.parts import has_state_dict
from common.step.stock_layers import written_by
from common.training.session import Session

log = logging.getLogger("anyrank")


class Wholeness:
    """It goes by torch's count of the writes to each tensor, which costs next to nothing.

    That misses writes through `.data`. So some steps, and all previews, compare contents too.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.state = state = session.state
        self.first_step = session.progress.step
        modules = state.addresses.modules.values()
        stock = {id(m.get_buffer(name)) for m in modules for name in written_by(m)}
        self._counters = [b for m in modules for b in m.buffers(False) if id(b) in stock]
        self._tensors = [b for m in modules for b in m.buffers(False) if id(b) not in stock]
        self._tensors += state.addresses.parameters
        self._marks: object = None
        self._counts: list[int] | None = None
        self._summaries: list[Tensor] | None = None
        self._scored: list[Tensor] | None = []
        self._changes_early = False
        # The same, as tensors that are read only after a failure: no step waits for them.
        self._early_differences: list[Tensor] = []

    def begin_step(self) -> None:
        taken = self.session.progress.step - self.first_step
        self._marks, self._counts = self._read_marks(), _versions(self._counters)
        # At doubling distances, so that it costs little in a long run.
        is_probed = taken & (taken - 1) == 0 and not self._changes_early
        self._summaries = self._read_summaries() if is_probed else None

    def begin_first_phase(self) -> None:
        """From here on the phase itself undoes what stock layers write."""
        self._changes_early |= self._counts not in (None, _versions(self._counters))
        self._early_differences += self._differences()
        self._counts = self._summaries = None

    def end_step(self) -> None:
        self._marks = self._counts = self._summaries = None

    def is_unchanged(self, in_step: bool) -> bool:
        changes_early = self._changes_early or any(self._early_differences)
        if in_step and (changes_early or self._marks != self._read_marks()):
            return False
        return self._counts in (None, _versions(self._counters)) and self.has_same_weights()

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Round work that may swap weights, and fail before it has swapped them back."""
        outer = self._summaries
        self._summaries = outer or self._read_summaries()
        yield
        self._summaries = outer

    def note_scored(self) -> None:
        if self._scored is not None:
            self._scored = self._read_summaries()

    def warn_unless_as_scored(self) -> None:
        """Once. Swapping in an average for the evaluation is usual, but easily forgotten later."""
        if self._scored and not all(map(torch.equal, self._scored, self._read_summaries())):
            self._scored = None
            log.warning(
                "The weights changed after run.evaluate(best=...), and checkpoints hold those of "
                "the step's end. After run.restore(), repeat any swap such as optimizer.eval()."
            )

    def has_same_weights(self) -> bool:
        return not any(self._differences())

    def _differences(self) -> list[Tensor]:
        if self._summaries is None:
            return []
        return [
            (old != new).any() if old.shape == new.shape else torch.tensor(True)
            for old, new in zip(self._summaries, self._read_summaries(), strict=False)
        ]

    def _read_summaries(self) -> list[Tensor]:
        """One for each device."""
        by_device: dict[torch.device, list[Tensor]] = {}
        for tensor in self._tensors:
            by_device.setdefault(tensor.device, []).append(summary_of(tensor))
        return [torch.cat(summaries) for summaries in by_device.values()]

    def _read_marks(self) -> object:
        marks: list[object] = [_versions(self._tensors)]
        for part in self.session.trainer.state().values():
            if isinstance(part, Optimizer):
                marks += [
                    _marks_of({**group, "params": len(group["params"])})
                    for group in part.param_groups
                ]
            elif not isinstance(part, nn.Module):
                marks.append(_marks_of(part.state_dict() if has_state_dict(part) else part))
        return marks


def _versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def _marks_of(value: object) -> object:
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value._version
    if isinstance(value, Mapping):
        return [(key, _marks_of(inner)) for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_marks_of, value))
    return value.tobytes() if hasattr(value, "tobytes") else repr(value)
