"""HTML building blocks. A `str` is always text; only `Markup` passes through as it is."""

import functools
import html
from collections.abc import Iterable
from importlib import resources

from ipycudaguard.report import wording

# MathJax would typeset whatever lies between two dollar signs in a user's text.
ROOT_CLASSES = "cg tex2jax_ignore mathjax_ignore"


class Markup(str):
    """Finished HTML."""


Content = str | None | Iterable["Content"]


def join(*children: Content) -> Markup:
    return Markup("".join(map(_render, children)))


def tag(selector: str, *children: Content, **attributes: str | None) -> Markup:
    """`tag("td.cg-bad", value, title=why)`. An underscore in an attribute's name is a hyphen."""
    name, *classes = selector.split(".")
    pairs = {"class": " ".join(classes) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(wording.printable(value))}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def prose(text: str) -> Markup:
    return join(tag("code", piece) if code else piece for piece, code in wording.split_code(text))


@functools.cache
def stylesheet() -> Markup:
    css = resources.files("ipycudaguard.notebook").joinpath("report.css").read_text("utf-8")
    return tag("style", Markup(" ".join(css.split())))


def _render(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    if isinstance(content, str):
        return html.escape(wording.printable(content), quote=False)
    return join(*content)
