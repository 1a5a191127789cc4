"""HTML in which a string is text unless `tag` made it."""

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    __slots__ = ()


def tag(name: str, *children: object, **attributes: object) -> Html:
    """A trailing underscore is dropped from an attribute's name, and the others become hyphens."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    return Html(f"<{name}{written}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Html:
    return Html("".join(child if isinstance(child, Html) else escape(str(child)) for child in children))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], words: int = 1) -> Html:
    """The first `words` columns are aligned left."""

    def line(cell: str, values: Sequence[object]) -> Html:
        texts = (f"{value:,}" if isinstance(value, int) else value for value in values)
        return tag("tr", *(tag(cell, text, class_="word" if n < words else "number") for n, text in enumerate(texts)))

    return tag("div", tag("table", line("th", header), *(line("td", row) for row in rows)), class_="scroll")
