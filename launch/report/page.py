"""What page.html shows of the runs."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jinja2
from PIL import Image

from common.settings.layers import show
from launch.ranking import Ranking
from launch.report.charts import bars, chart, short
from launch.report.record import Curve, Record

_SPEED = "samples_per_second"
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
    templates.globals.update(best=_best, previews=_previews, attempts=_attempts, bars=bars)
    return (
        templates.get_template("page.html")
        .render(
            runs=records,
            ranking=ranking,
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


def _charts(records: Records, curves_of: Callable[[Record], Mapping[str, Curve]]) -> list[object]:
    curves: dict[str, list[tuple[Record, Curve]]] = {}
    for record in records:
        for name, curve in curves_of(record).items():
            curves.setdefault(name, []).append((record, curve))
    return [chart(*titled) for titled in curves.items()]


def _notes_on_scores(records: Records) -> list[str]:
    methods = [e.method for record in records for e in record.evaluations]
    keys = dict.fromkeys(key for method in methods for key in method)
    mixed = [key for key in keys if len({show(method.get(key)) for method in methods}) > 1]
    notes = list(dict.fromkeys(w for r in records for e in r.evaluations for w in e.warnings))
    if mixed:
        notes.insert(0, f"These scores do not all compare: they differ in {', '.join(mixed)}.")
    return notes


def _losses(record: Record) -> dict[str, Curve]:
    elsewhere = {"kimg", _SPEED, *record.scores}
    if not any(value for _, value in record.metrics.get("skipped_updates", ())):
        elsewhere.add("skipped_updates")
    return {name: curve for name, curve in record.metrics.items() if name not in elsewhere}


def _speed(record: Record) -> dict[str, Curve]:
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
            picture = file.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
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
