"""HTML in which every string is text, unless it was made here."""

import html
from collections.abc import Iterable


class Markup(str):
    pass


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An attribute's underscores become hyphens, and `kind` is its class."""
    pairs = "".join(
        f' {"class" if key == "kind" else key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    closing = "" if name in ("img", "meta") else f"</{name}>"
    return Markup(f"<{name}{pairs}>{joined(children)}{closing}")


def joined(children: Iterable[object]) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else html.escape(str(c)) for c in children))


def table(headings: Iterable[object], rows: Iterable[Iterable[object]]) -> Markup:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body), kind="scrolls")
