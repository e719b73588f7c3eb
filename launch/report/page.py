"""The report's sections, in order."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from PIL import Image

from common.settings.layers import show
from launch.report.charts import chart, colour_of, timeline
from launch.report.markup import Markup, joined, table, tag
from launch.report.record import Curve, Record

_STYLE = Path(__file__).with_name("style.css")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_SPEED = "samples_per_second"
_MOST_PREVIEWS = 8
_LONGEST_SIDE = 720
_LARGEST_PNG = 300_000

Records = Sequence[Record]


def page(records: Records) -> str:
    title = records[0].name if len(records) == 1 else f"{len(records)} runs"
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - anyrank"),
        tag("style", Markup(_STYLE.read_text())),
    )
    sections = {
        "Scores": _scores(records),
        "Losses and schedules": _charts([_losses(record) for record in records], records),
        "Samples over time": joined(_samples(records)),
        "Speed": _charts([_speed(record) for record in records], records),
        "Restarts and processes": joined(_attempts(records)),
        "Settings": _settings(records),
    }
    filled = (tag("section", tag("h2", name), body) for name, body in sections.items() if body)
    body = tag("body", tag("h1", title), _overview(records), *filled)
    return "<!DOCTYPE html>" + tag("html", tag("head", *head), body, lang="en")


def _name(record: Record, number: int) -> Markup:
    return tag("span", record.name, kind=f"name {colour_of(number)}")


def _overview(records: Records) -> Markup:
    def row(number: int, record: Record) -> list[object]:
        status = record.status
        state = status["state"] + (f" ({status['reason']})" if status["reason"] else "")
        steps = f"{status['step']:,} of {status['total_steps']:,}"
        return [
            _name(record, number),
            status["trainer"],
            state,
            steps,
            status["restarts"],
            _best(record),
        ]

    headings = ("Run", "Trainer", "State", "Step", "Restarts", "Best score")
    return table(headings, (row(*pair) for pair in enumerate(records)))


def _best(record: Record) -> str:
    if not record.evaluations:
        return ""
    last = record.evaluations[-1]
    alike = [e for e in record.evaluations if (e.method, e.ranking) == (last.method, last.ranking)]
    best, name = last.ranking.best_of(alike), last.ranking.score
    return f"{name} {best.scores[name]:.4g} at step {best.step or 0:,}"


def _charts(curves: Sequence[Mapping[str, Curve]], records: Records) -> Markup:
    names = dict.fromkeys(name for of_run in curves for name in of_run)
    figures = [
        chart(name, {n: of_run[name] for n, of_run in enumerate(curves) if name in of_run}, records)
        for name in names
    ]
    return tag("div", *figures, kind="charts") if figures else Markup()


def _scores(records: Records) -> Markup:
    methods = [e.method for record in records for e in record.evaluations]
    keys = dict.fromkeys(key for method in methods for key in method)
    mixed = [key for key in keys if len({show(method.get(key)) for method in methods}) > 1]
    notes = list(dict.fromkeys(w for r in records for e in r.evaluations for w in e.warnings))
    if mixed:
        notes.insert(0, f"These scores do not all compare: they differ in {', '.join(mixed)}.")
    charts = _charts([record.scores for record in records], records)
    return joined([charts, *(tag("p", note, kind="note") for note in notes)])


def _losses(record: Record) -> dict[str, Curve]:
    elsewhere = {"kimg", _SPEED, *record.scores}
    if not any(value for _, value in record.metrics.get("skipped_updates", ())):
        elsewhere.add("skipped_updates")
    return {name: curve for name, curve in record.metrics.items() if name not in elsewhere}


def _speed(record: Record) -> dict[str, Curve]:
    return {"samples per second": record.metrics[_SPEED]} if _SPEED in record.metrics else {}


def _samples(records: Records) -> Iterator[Markup]:
    for number, record in enumerate(records):
        steps = list(record.previews)
        spread = (n * (len(steps) - 1) // (_MOST_PREVIEWS - 1) for n in range(_MOST_PREVIEWS))
        sources = {steps[n]: _embedded(record.previews[steps[n]]) for n in set(spread) if steps}
        figures = [
            tag("figure", tag("img", src=source, alt=""), tag("figcaption", f"step {step:,}"))
            for step, source in sorted(sources.items())
            if source
        ]
        if figures:
            yield joined([tag("h3", _name(record, number)), tag("div", *figures, kind="samples")])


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


def _attempts(records: Records) -> Iterator[Markup]:
    columns = {
        "attempt": "Attempt",
        "time": "Began",
        "step": "From step",
        "world_size": "Processes",
    }
    columns |= {"launcher": "Launcher", "host": "Host", "torch": "torch"}
    for number, record in enumerate(records):
        rows = [[*(a.get(key, "") for key in columns), _changes(a)] for a in record.attempts]
        if rows:
            listing = table([*columns.values(), "Changed"], rows)
            yield tag("h3", _name(record, number))
            yield timeline(record, number)
            if error := record.status["last_error"]:
                yield tag("p", f"Last error: {error}", kind="note")
            yield tag("details", tag("summary", f"{len(rows)} attempt(s)"), listing)


def _changes(attempt: Mapping[str, object]) -> str:
    changes = attempt.get("changes")
    pairs = changes.items() if isinstance(changes, dict) else ()
    return "; ".join(f"{key}: {' to '.join(map(show, values))}" for key, values in pairs)


def _settings(records: Records) -> Markup:
    keys = dict.fromkeys(key for record in records for key in record.settings)
    rows = [
        [key, *(show(r.settings[key]) if key in r.settings else "" for r in records)]
        for key in keys
    ]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = [row[:2] for row in rows if row not in differing]
    names = (_name(record, number) for number, record in enumerate(records))
    summary = tag("summary", f"{len(shared)} settings" + " in common" * (len(records) > 1))
    listing = tag("details", summary, table(["Setting", "Value"], shared))
    if differing:
        return joined(
            [tag("div", table(["Differs", *names], differing), id="differences"), listing]
        )
    return listing if rows else Markup()
