"""Telling whether the state is still that of the last whole step, so that a failure can save it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from common.step.digests import digest_of
from common.step.parts import has_state_dict
from common.step.stock_layers import written_by
from common.training.session import Session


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
        self._digests: list[str] | None = None
        self._changes_early = False

    def begin_step(self) -> None:
        taken = self.session.progress.step - self.first_step
        self._marks, self._counts = self._read_marks(), _versions(self._counters)
        # At doubling distances, so that it costs little in a long run.
        is_probed = taken & (taken - 1) == 0 and not self._changes_early
        self._digests = self._read_digests() if is_probed else None

    def begin_first_phase(self) -> None:
        """From here on the phase itself undoes what stock layers write."""
        self._changes_early |= not self._has_same_contents()
        self._counts = self._digests = None

    def end_step(self) -> None:
        self._marks = self._counts = self._digests = None

    def is_unchanged(self, in_step: bool) -> bool:
        if in_step and (self._changes_early or self._marks != self._read_marks()):
            return False
        return self._has_same_contents()

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Round work that may swap weights, and fail before it has swapped them back."""
        outer = self._digests
        self._digests = outer or self._read_digests()
        yield
        self._digests = outer

    def has_same_weights(self) -> bool:
        return self._digests is None or self._digests == self._read_digests()

    def _has_same_contents(self) -> bool:
        return self._counts in (None, _versions(self._counters)) and self.has_same_weights()

    def _read_digests(self) -> list[str]:
        return [digest_of(tensor) for tensor in self._tensors]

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
    if isinstance(value, Tensor):
        return value.data_ptr(), value._version
    if isinstance(value, Mapping):
        return [(key, _marks_of(inner)) for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_marks_of, value))
    return value.tobytes() if hasattr(value, "tobytes") else repr(value)
