"""What page.html shows of the runs."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jinja2
from PIL import Image

from common.pacing import duration
from common.settings.layers import show
from launch.commands.replay.command import command_for
from launch.commands.report import story
from launch.commands.report.charts import Line, axes_for, bars, line_of, short
from launch.commands.report.curves import Thinning
from launch.commands.report.reading import how_to_read
from launch.commands.report.record import Record
from launch.commands.status import warnings_in
from launch.ranking import Ranking

_SPEED = "samples_per_second"
_DEVIATION = "_std"
_MOST_PREVIEWS = 8
_LONGEST_SIDE = 720
_LARGEST_PNG = 300_000

Records = Sequence[Record]


def page(records: Records, ranking: Ranking | None = None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    templates.filters.update(short=short, thousands="{:,}".format)
    templates.globals.update(best=_best, attempts=_attempts, bars=bars)
    evaluations = [evaluation for record in records for evaluation in record.evaluations]
    return (
        templates.get_template("page.html")
        .render(
            runs=records,
            ranking=ranking,
            stories=list(map(_story, records)),
            previews=list(map(_previews, records)),
            reals=[_embedded(record.real) for record in records],
            how_to_read=lambda name: how_to_read(name, evaluations),
            scores=_charts(records, lambda record: record.scores),
            notes=_notes_on_scores(records),
            losses=_charts(records, _losses),
            speed=_charts(records, _speed),
            **_settings(records),
        )
        .lstrip()
    )


def _best(record: Record) -> str:
    if not (finite := [evaluation for evaluation in record.evaluations if evaluation.steers]):
        return ""
    last = finite[-1]
    alike = [e for e in finite if (e.method, e.ranking) == (last.method, last.ranking)]
    best, name = last.ranking.best_of(alike), last.ranking.score
    return f"{name} {best.scores[name]:.4g} at step {best.step or 0:,}"


def _charts(
    records: Records, curves_of: Callable[[Record], Mapping[str, Thinning]]
) -> list[object]:
    lines: dict[str, list[Line]] = {}
    for record in records:
        curves = curves_of(record)
        for name, curve in curves.items():
            if not (name.endswith(_DEVIATION) and name.removesuffix(_DEVIATION) in curves):
                lines.setdefault(name, []).append(
                    line_of(record, curve, curves.get(name + _DEVIATION))
                )
    return [(name, *axes_for(of_name), of_name) for name, of_name in lines.items()]


def _story(record: Record) -> dict[str, object]:
    status, attempts = record.status, record.attempts
    seconds, steps = story.seconds_run(attempts, status)
    shares, failures = record.times.shares(steps, seconds), story.failures(attempts, status)
    slow = [f"{text} That was so in {count:,} steps." for text, count in record.times.slow.values()]
    return {
        "ran": duration(seconds),
        "shares": shares,
        "training": f"{story.training_share(shares):.0%}" if shares else "",
        "failures": failures,
        "steps_lost": sum(failure.steps_lost for failure in failures),
        "warnings": [*warnings_in(status | {"slow_rank": None}), *slow],
        "spikes": [
            (spike, command_for(status["run"], status["trainer"], spike.step))
            for spike in record.spikes.largest
        ],
    }


def _notes_on_scores(records: Records) -> list[str]:
    methods = [e.method for record in records for e in record.evaluations]
    keys = dict.fromkeys(key for method in methods for key in method)
    mixed = [key for key in keys if len({show(method.get(key)) for method in methods}) > 1]
    notes = list(dict.fromkeys(w for r in records for e in r.evaluations for w in e.warnings))
    if mixed:
        notes.insert(0, f"These scores do not all compare: they differ in {', '.join(mixed)}.")
    return notes


def _losses(record: Record) -> dict[str, Thinning]:
    elsewhere = {"kimg", _SPEED, *record.scores}
    if not getattr(record.metrics.get("skipped_updates"), "latest", 0):
        elsewhere.add("skipped_updates")
    return {name: curve for name, curve in record.metrics.items() if name not in elsewhere}


def _speed(record: Record) -> dict[str, Thinning]:
    return {"samples per second": record.metrics[_SPEED]} if _SPEED in record.metrics else {}


def _previews(record: Record) -> list[tuple[int, str]]:
    steps = list(record.previews)
    spread = {n * (len(steps) - 1) // (_MOST_PREVIEWS - 1) for n in range(_MOST_PREVIEWS) if steps}
    sources = ((steps[n], _embedded(record.previews[steps[n]])) for n in sorted(spread))
    return [(step, source) for step, source in sources if source]


def _embedded(path: Path) -> str | None:
    """Encoded anew, so that nothing but pixels gets into the page. None if it is no picture."""
    try:
        with Image.open(path, formats=("PNG", "JPEG", "GIF", "WEBP")) as file:
            shown = file.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    picture = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    for kind in ("png", "jpeg"):
        encoded = io.BytesIO()
        picture.save(encoded, kind, quality=90)
        if encoded.tell() <= _LARGEST_PNG:
            break
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _attempts(record: Record) -> list[list[object]]:
    columns = ("attempt", "time", "step", "world_size", "launcher", "host", "torch")
    return [[*(a.get(key, "") for key in columns), _changes(a)] for a in record.attempts]


def _changes(attempt: Mapping[str, object]) -> str:
    changes = attempt.get("changes")
    pairs = changes.items() if isinstance(changes, dict) else ()
    return "; ".join(f"{key}: {' to '.join(map(show, values))}" for key, values in pairs)


def _settings(records: Records) -> dict[str, list[list[str]]]:
    keys = dict.fromkeys(key for record in records for key in record.settings)
    rows = [
        [key, *(show(r.settings[key]) if key in r.settings else "" for r in records)]
        for key in keys
    ]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return {"differing": differing, "shared": [row[:2] for row in rows if row not in differing]}
