"""A card's memory in HTML: one stacked bar with the request beside it, and the holders."""

from collections.abc import Sequence

from ipycudaguard.report import Memory
from ipycudaguard.report import memory as words
from ipycudaguard.views.markup import ROOT_CLASSES, Markup, join, styled, table, tag, text

_COLOURS = ("#1976d2", "#e08600", "#2e9e6b", "#8e5bd0", "#0f9bb0", "#c2578f")
_NAMED = len(_COLOURS)


def picture(memory: Memory) -> Markup:
    parts = [(words.holder_name(holder), holder.bytes) for holder in memory.holders[:_NAMED]]
    looks = [f"background:{colour}" for colour in _COLOURS[: len(parts)]]
    greys = {"other holders": memory.allocated - sum(amount for _, amount in parts)}
    greys["not in use by tensors"] = memory.capacity - memory.free - memory.allocated
    parts += greys.items()
    looks += ["background:#8a8f98", "background:#8a8f98;opacity:0.4"]
    # Both bars have one scale, which a request larger than the card sets.
    scale = max(memory.capacity, memory.requested or 0)
    segments = [
        tag(
            "div.cg-segment",
            style=f"{_width(n, memory.capacity)};{look}",
            title=f"{name}: {words.size(n)}",
        )
        for (name, n), look in zip(parts, looks, strict=True)
        if n > 0
    ]
    bars = [tag("div.cg-card", segments, style=_width(memory.capacity, scale))]
    if memory.requested:
        bars.append(tag("div.cg-request", style=_width(memory.requested, scale)))
        bars.append(tag("div.cg-bad", f"asked for: {words.size(memory.requested)}"))
    legend = [
        tag("span.cg-key", tag("span.cg-swatch", style=look), f"{name} ")
        for (name, amount), look in zip(parts, looks, strict=True)
        if amount > 0
    ]
    caveat = words.caveat(memory)
    return join(
        tag("div", bars, role="img", aria_label="The GPU's memory, and the request beside it"),
        tag("div.cg-keys", legend),
        table(words.table(memory)),
        text(caveat, "cg-note") if caveat else None,
    )


def _width(part: int, whole: int) -> str:
    return f"width:{100 * part / max(whole, 1):.2f}%"


def pane(memory: Memory) -> tuple[str, Markup]:
    return words.title(memory), picture(memory)


def render_memory(cards: Sequence[Memory]) -> str:
    parts = ([tag("div.cg-title", tag("b", title)), body] for title, body in map(pane, cards))
    return styled(tag("div", parts, **{"class": f"{ROOT_CLASSES} cg-notice"}))
