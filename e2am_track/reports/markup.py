"""HTML in which every string is text unless it was built here."""

from collections.abc import Iterable
from html import escape
from pathlib import Path


class Html(str):
    """Markup that is safe as it stands."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: object) -> Html:
    """`tag("p", text, class_="note")`. Children and attribute values are escaped; a None attribute is left out."""
    opening = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    flat = (each for child in children for each in ([child] if isinstance(child, str) else child))
    inside = "".join(each if isinstance(each, Html) else escape(each) for each in flat)
    return Html(f"<{name}{opening}>" + ("" if name in ("meta", "input") else f"{inside}</{name}>"))


def asset(name: str) -> Html:
    return Html(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def whole_page(title: str, *body: Html, style: str = "", allow: str = "") -> str:
    """A page that the browser itself keeps from loading anything, beyond the policy directives in `allow`."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content=f"default-src 'none'; style-src 'unsafe-inline'{allow}",
        ),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", asset("page.css"), Html(style)),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', body), lang='en')}\n"
