"""Where two runs that saved every step first part ways."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from common.runs.folder import RunFolder
from common.runs.frozen import CHECKSUM
from common.runs.tensor_files import read_parts, read_records
from common.state.progress import ATTRIBUTES

_TIMED = "samples_per_second"


@dataclass(frozen=True)
class Difference:
    """`tensors` has each one's largest gap, or NaN for other values. `metrics` has both values."""

    step: int
    tensors: dict[str, float]
    metrics: dict[str, tuple[object, object]]


def first_difference(run: RunFolder, reference: RunFolder) -> Difference | None:
    """Over the steps that both have saved."""
    ours, theirs = ({line["step"]: line for line in r.metrics.read()} for r in (run, reference))
    for step in sorted(set(run.checkpoints.steps()) & set(reference.checkpoints.steps())):
        a, b = _tensors(run, step), _tensors(reference, step)
        tensors = {name: _gap(a.get(name), b.get(name)) for name in b | a if _differ(a, b, name)}
        now, then = ours.get(step, {}), theirs.get(step, {})
        metrics = {
            name: (now.get(name), then.get(name))
            for name in then | now
            if name != _TIMED and repr(now.get(name)) != repr(then.get(name))
        }
        values, other_values = _values(run, step), _values(reference, step)
        tensors |= {
            part: math.nan
            for part in other_values
            if values.get(part) != other_values[part] and not tensors
        }
        if tensors or metrics:
            return Difference(step, tensors, metrics)
    return None


def _tensors(run: RunFolder, step: int) -> dict[str, Tensor]:
    """Weights come before the optimisers' moments, whose names have a slash."""
    checkpoint = run.checkpoints.choose(str(step), verify_files=False)
    assert checkpoint
    parts = read_parts(checkpoint)
    tensors = {f"{part}.{key}": t for part, of_part in parts.items() for key, t in of_part.items()}
    return dict(sorted(tensors.items(), key=lambda item: "/" in item[0]))


def _values(run: RunFolder, step: int) -> dict[str, object]:
    """The state that is no tensors. Attributes may be timers, so only their effect counts."""
    records, ignored = (
        read_records(run.checkpoints.path(step)),
        {"constructed": None, CHECKSUM: None},
    )
    return {part: record | ignored for part, record in records.items() if part != ATTRIBUTES}


def _differ(a: dict[str, Tensor], b: dict[str, Tensor], name: str) -> bool:
    return name not in a or name not in b or not same_bits(a[name], b[name])


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(*(t.detach().flatten().contiguous().view(torch.uint8) for t in (a, b)))


def _gap(a: Tensor | None, b: Tensor | None) -> float:
    if a is None or b is None or a.shape != b.shape:
        return float("inf")
    return float((a.double() - b.double()).abs().max())
