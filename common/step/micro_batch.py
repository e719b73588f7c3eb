"""One micro-batch of a phase: its data, its backward passes and what it logs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from common.errors import Failure
from common.step.effects import Effects

Loss = Tensor | Mapping[str, Tensor]

# These start the keys of rows that the phase itself reads. No method's address does.
LOGGED, WEIGHTED, MARK = "=", "*", "#"
WEIGHT = MARK + "weight"
# The program has given a micro-batch its weight; the weight of one that had no backward pass.
WEIGHED, UNUSED = MARK + "weighed", MARK + "unused"
# The micro-batch may have read what another left behind, so its phase is computed again.
PROVISIONAL = MARK + "provisional"
# A short cut has failed, so the phase is computed again without any.
REPEAT = MARK + "repeat"


@dataclass
class MicroBatch:
    """Set `weight`, to a count of tokens say, for a weighted mean over the global batch."""

    index: int
    size: int
    data: Any
    _effects: Effects
    weight: float | Tensor = 1
    # A draft is computed only for its output, and then once more.
    _is_draft: bool = False
    # Whether a weight that is on a GPU stays there, which spares a wait.
    _defers_weight: bool = False
    # Whether a backward pass was given a weight, and whether it counts even without a loss.
    _is_weighed: bool = False
    _counts: bool = False
    _logged: list[tuple[str, Tensor]] = field(default_factory=list)
    _losses: dict[str, Tensor] = field(default_factory=dict)

    def log(self, name: str, value: Tensor | float) -> None:
        """Add the mean of `value` over all micro-batches to the metrics."""
        self._logged.append((name, torch.as_tensor(value).detach().float().mean()))

    def _total_of(self, loss: Loss | None, name_of: Callable[[str], str]) -> Tensor:
        """The sum of the terms. Those of several backward passes are logged as their sum too."""
        terms = {"loss": loss} if isinstance(loss, Tensor) else dict(loss or {})
        if not terms or any(term.numel() != 1 for term in terms.values()):
            raise TypeError(f"{name_of('loss')} must be one number, or a dictionary of them")
        for name, term in terms.items():
            earlier, value = (
                self._losses.get(name_of(name)),
                term.detach().reshape(()).to(torch.float32, copy=True),
            )
            self._losses[name_of(name)] = value if earlier is None else earlier + value
        return _sum_of([term.reshape(()) for term in terms.values()])

    @property
    def factor(self) -> float | Tensor:
        weight = self.weight
        is_deferred = self._defers_weight and isinstance(weight, Tensor) and weight.is_cuda
        return weight if is_deferred else float(weight)

    def _weigh(self, weight: float | Tensor | None, usual: float) -> None:
        """For each of its backward passes."""
        if weight is None and not self._is_weighed:
            weight = self.weight
        else:
            weight, self._is_weighed = usual if weight is None else weight, True
        earlier, self.weight = self.factor, weight
        if isinstance(now := self.factor, Tensor):
            now = now.detach().reshape(()).to(torch.float64, copy=True)
        self.weight = earlier if self._losses else now
        if self._losses and isinstance(differs := now != earlier, Tensor):
            self._effects.add_rows(REPEAT, differs)
        elif self._losses and differs:
            raise Failure(
                f"One micro-batch was given the weights {earlier:g} and {now:g}.",
                "Give every step.backward() call the same one, since a call without any counts "
                "by its samples. Multiply a term by its own factor.",
            )

    def _file(self, total_key: str, usual: float) -> float | Tensor:
        """Hand over what was logged, and return the weight."""
        weight, add = self.factor, self._effects.add_rows
        total = [(total_key, _sum_of(list(self._losses.values())))] if self._losses else []
        if self._is_weighed or isinstance(weight, Tensor) or weight != usual:
            add(WEIGHED, torch.empty(0, dtype=torch.uint8, device=self._effects.device))
        elif weight and not (total or self._counts):
            add(UNUSED, torch.tensor([weight], dtype=torch.float64, device="cpu"))
        if isinstance(weight, Tensor):
            # The weights that are treated otherwise below show only at the phase's wait.
            add(WEIGHT, wide := weight.detach().reshape(()).double())
            add(REPEAT, ~((wide > 0) & (wide != 1) & wide.isfinite()))
            narrow = wide.float()
            for name, value in (*self._losses.items(), *total, *self._logged):
                add(WEIGHTED + name, torch.stack([value * narrow, narrow])[None])
            return weight
        if not 0 <= weight < math.inf:
            raise Failure(f"A micro-batch's weight is {weight}.", "Give a count, or 0 or more.")
        if weight != 1:
            add(WEIGHT, torch.tensor([weight], dtype=torch.float64, device="cpu"))
        for name, value in (*self._losses.items(), *total, *self._logged):
            if weight == 1:
                add(LOGGED + name, value)
            # A mean over no tokens is NaN, and counts for nothing.
            elif weight:
                add(
                    WEIGHTED + name,
                    torch.stack([value * weight, torch.full_like(value, weight)])[None],
                )
        return weight


def _sum_of(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else torch.stack(terms).sum()


def total_weight(rows: dict[str, Tensor], count: int) -> float | Tensor:
    """Of all micro-batches. It takes the rows about weights out."""
    weights, weighed, unused = (rows.pop(key, None) for key in (WEIGHT, WEIGHED, UNUSED))
    total = count if weights is None else count - len(weights) + weights.sum()
    # In a mean over tokens, a micro-batch that the program passes over has none.
    return total if weighed is None or unused is None else total - unused.sum()


def means_of(rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of all micro-batches' rows. What was logged with weights joins what was logged without."""
    plain = {key: r for key, r in rows.items() if r.numel() and not key.startswith(WEIGHTED)}
    means = {key: of_key.float().mean() for key, of_key in plain.items()}
    for key in (key for key in rows if key.startswith(WEIGHTED)):
        name = LOGGED + key.removeprefix(WEIGHTED)
        (total, weight), others = rows[key].sum(0), plain.get(name, rows[key][:0])
        means[name] = (total + others.sum()) / (weight + len(others))
    return means
