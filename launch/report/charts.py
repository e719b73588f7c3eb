"""Curves and timelines, as inline SVG."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launch.report.markup import Markup, tag
from launch.report.record import Curve, Record

_WIDTH, _HEIGHT = 360, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 18, 8, 22
_MOST_POINTS = 300
_MOST_DOTS = 30
_LOGARITHMIC_FROM = 100
_COLOURS = 8
_TIMELINE_WIDTH = 1100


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


def colour_of(number: int) -> str:
    return f"run{number % _COLOURS}"


def chart(title: str, curves: Mapping[int, Curve], records: Sequence[Record]) -> Markup:
    """`curves` are by the number of their run. The marks on the step axis are restarts."""
    thinned = {number: _thinned(curve) for number, curve in curves.items()}
    last = max(curve[-1][0] for curve in curves.values())
    x = Axis(0, max(last, 1), _LEFT, _WIDTH - _RIGHT)
    y = _value_axis([value for curve in thinned.values() for _, value in curve])
    shapes = [_label(x.place(t), _HEIGHT - 5, _short(t), "middle") for t in x.ticks(smallest=1)]
    for tick in y.ticks():
        level = y.place(tick)
        shapes += [tag("path", d=f"M{x.start} {level}H{x.end}", kind="grid")]
        shapes += [_label(_LEFT - 6, level + 4, _short(tick), "end")]
    for number, curve in thinned.items():
        points = [(x.place(step), y.place(value)) for step, value in curve]
        marks = [tag("polyline", points=" ".join(f"{a},{b}" for a, b in points))]
        for (a, b), (step, value) in (
            zip(points, curve, strict=True) if len(curve) <= _MOST_DOTS else ()
        ):
            marks.append(
                tag("circle", tag("title", f"{value:.5g} at step {step:,}"), cx=a, cy=b, r=2.5)
            )
        for restart in records[number].attempts[1:]:
            if restart["step"] <= last:
                marks.append(
                    tag("path", d=f"M{x.place(restart['step'])} {y.start}v5", kind="restart")
                )
        shapes.append(tag("g", tag("title", records[number].name), *marks, kind=colour_of(number)))
    latest = (tag("span", f"{c[-1][1]:.4g}", kind=colour_of(n)) for n, c in curves.items())
    caption = tag("figcaption", tag("b", title, " (log scale)" * y.logarithmic), *latest)
    drawing = tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", caption, drawing)


def timeline(record: Record, number: int) -> Markup:
    """A bar for each attempt, over the steps that were kept. Its height is its process count."""
    reached, attempts = record.status["step"], record.attempts
    x = Axis(0, max(reached, record.status["total_steps"], 1), 20, _TIMELINE_WIDTH - 20)
    counts = [n if isinstance(n := a.get("world_size"), int) else 1 for a in attempts]
    shapes = [_label(x.place(tick), 88, _short(tick), "middle") for tick in x.ticks(smallest=1)]
    shapes.append(tag("path", d=f"M{x.start} 70H{x.end}", kind="grid"))
    for index, (attempt, count) in enumerate(zip(attempts, counts, strict=True)):
        end = min([later["step"] for later in attempts[index + 1 :]] + [reached])
        left, height = x.place(min(attempt["step"], end)), round(50 * count / max(*counts, 1), 1)
        width = round(max(x.place(end) - left - 2, 1), 1)
        hint = tag(
            "title", f"Attempt {index + 1}: {count} process(es), from step {attempt['step']:,}"
        )
        shapes.append(tag("rect", hint, x=left, y=70 - height, width=width, height=height))
        if width > 20:
            words = f"{count} process{'es' * (count != 1)}" if width > 80 else count
            shapes.append(_label(left + width / 2, 65 - height, words, "middle"))
    box = f"0 0 {_TIMELINE_WIDTH} 94"
    return tag(
        "svg", *shapes, viewBox=box, kind=colour_of(number), role="img", aria_label="Attempts"
    )


def _value_axis(values: list[float]) -> Axis:
    low, high, ends = min(values), max(values), (_HEIGHT - _BOTTOM, _TOP)
    if low > 0 and high / low > _LOGARITHMIC_FROM:
        return Axis(low, high, *ends, logarithmic=True)
    margin = max(0.05 * (high - low), 1e-3 * abs(high)) or 1
    return Axis(low - margin, high + margin, *ends)


def _thinned(curve: Curve) -> Curve:
    """Neighbours are averaged, so that a long run makes no large file."""
    size = math.ceil(len(curve) / _MOST_POINTS)
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(group[-1][0], statistics.fmean(value for _, value in group)) for group in groups]


def _label(x: float, y: float, text: object, anchor: str) -> Markup:
    return tag("text", text, x=round(x, 1), y=round(y, 1), text_anchor=anchor)


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
