"""The geometry of curves and timelines. charts.html draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launch.commands.report.curves import Curve, Thinning
from launch.commands.report.record import Record

_LOGARITHMIC_FROM = 100
# In the pixels of charts.html.
_ACROSS, _UP, _TIMELINE, _TALLEST_BAR = (62, 346), (178, 8), (20, 1080), 50


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def place(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, smallest: float = 0) -> list[float]:
        if self.logarithmic:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: 1 + len(powers) // 6]]
        rough = max((self.high - self.low) / 5, smallest)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        return [gap * n for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


class Line(NamedTuple):
    run: Record
    points: Curve
    latest: float
    # Round the points, at one standard deviation: out above them, and back below.
    band: Curve


def line_of(run: Record, curve: Thinning, deviation: Thinning | None) -> Line:
    widths = dict(deviation.points) if deviation else {}
    known = [(step, value, widths[step]) for step, value in curve.points if step in widths]
    band = [(s, v + width) for s, v, width in known] + [(s, v - w) for s, v, w in reversed(known)]
    return Line(run, curve.points, curve.latest, band)


def axes_for(lines: Sequence[Line]) -> tuple[Axis, Axis]:
    x = Axis(0, max(1, *(step for line in lines for step, _ in line.points)), *_ACROSS)
    return x, _value_axis([value for line in lines for _, value in (*line.points, *line.band)])


def bars(record: Record) -> tuple[Axis, Sequence[tuple[float, ...]]]:
    """One for each attempt, over the steps that were kept. Its height is its process count."""
    reached, attempts, found = record.status["step"], record.attempts, []
    x = Axis(0, max(reached, record.status["total_steps"], 1), *_TIMELINE)
    counts = [n if isinstance(n := a.get("world_size"), int) else 1 for a in attempts]
    for index, (attempt, count) in enumerate(zip(attempts, counts, strict=True)):
        end = min([later["step"] for later in attempts[index + 1 :]] + [reached])
        left, height = x.place(min(attempt["step"], end)), _TALLEST_BAR * count / max(*counts, 1)
        width = max(x.place(end) - left - 2, 1)
        found.append((attempt["step"], count, left, round(width, 1), round(height, 1)))
    return x, found


def _value_axis(values: list[float]) -> Axis:
    low, high = min(values), max(values)
    if low > 0 and high / low > _LOGARITHMIC_FROM:
        return Axis(low, high, *_UP, logarithmic=True)
    margin = max(0.05 * (high - low), 1e-3 * abs(high)) or 1
    return Axis(low - margin, high + margin, *_UP)


def short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
