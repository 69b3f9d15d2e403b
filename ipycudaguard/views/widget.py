"""A report as an ipywidgets view: tabs, a stepper over the bad values, and the buttons."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from ipycudaguard.kernel.options import ReplayMode
from ipycudaguard.report import Offender, Report, wording
from ipycudaguard.views import html, values
from ipycudaguard.views.markup import ROOT_CLASSES, Content, join, prose, stylesheet, tag, text

if TYPE_CHECKING:
    from ipycudaguard.views.actions import Action, Actions

_MODES: dict[str, ReplayMode] = {
    "as it ran": "plain",
    "and trace the bad value": "trace",
    "and stop at the first NaN": "nan",
    "on the CPU": "cpu",
    "under a sanitizer": "sanitizer",
}
_WHICH_SOURCE = "Replay runs the cell as it was when it failed. To try an edit, run the cell."

# ipywidgets keeps a widget until it is closed, and a kernel never learns that an output was
# cleared. Older reports turn into their static form.
LIVE_LIMIT = 20
_live: list[widgets.Widget] = []


def report_widget(
    report: Report, actions: Actions | None, can_replay: bool, hides: str = ""
) -> widgets.Widget:
    """`hides` is the marker of a static page, which is hidden for as long as the widget shows."""
    view = _View(report, actions, can_replay)
    if hides:
        view.whole.children += (_html(html.hiding(hides)).add_class("cg-unseen"),)
    _live.append(view.whole)
    if len(_live) > LIVE_LIMIT:
        _close(_live.pop(0))
    return view.whole


def _close(widget: widgets.Widget) -> None:
    widget.close()
    owned = [getattr(widget, name, None) for name in ("layout", "style")]
    for part in filter(None, [*getattr(widget, "children", ()), *owned]):
        _close(part)


def _html(*content: Content) -> widgets.HTML:
    return widgets.HTML(join(*content))


def _box(classes: str, *children: widgets.Widget) -> widgets.Box:
    return widgets.Box(children, _dom_classes=classes.split())


def _button(label: str, press: Callable[[], None], **traits: Any) -> widgets.Button:
    button = widgets.Button(description=label, **traits).add_class("cg-button")
    button.on_click(lambda _: press())
    return button


def _findings(report: Report) -> list[widgets.Widget]:
    parts = [_html(html.head(report))]
    if panes := dict(html.panes(report)):
        bodies = {title: _html(body) for title, body in panes.items()}
        if report.offender and report.offender.examples:
            bodies[html.VALUES] = _box("cg-pane", bodies[html.VALUES], *_stepper(report.offender))
        tabs = widgets.Tab(list(bodies.values()))
        for index, title in enumerate(bodies):  # ipywidgets 7 takes no `titles`.
            tabs.set_title(index, title)
        parts.append(tabs.add_class("cg-tabs"))
    return parts


def _stepper(offender: Offender) -> list[widgets.Widget]:
    caption, window = widgets.HTML(), widgets.HTML()
    total, index = len(offender.examples), 0
    cut = f" (the report holds {total}, the rare ones first)" if total < offender.bad_count else ""

    def step(by: int) -> None:
        nonlocal index
        # Wrapping round keeps both buttons enabled, so the keyboard never loses its place.
        index = (index + by) % total
        said = prose(wording.example_caption(offender, index))
        caption.value = join(said, tag("span.cg-quiet", cut))
        window.value = values.window(offender.examples[index])

    step(0)
    if total == 1:
        return [_box("cg-stepper", caption), window]
    back = _button("‹ Previous", lambda: step(-1), tooltip="Show the previous bad value")
    forth = _button("Next ›", lambda: step(1), tooltip="Show the next bad value")
    return [_box("cg-stepper", back, forth, caption), window]


class _View:
    """Follows the report, which a replay or `keep` can change after it has been shown."""

    def __init__(self, report: Report, actions: Actions | None, can_replay: bool) -> None:
        self._report, self._revision = report, tuple[object, ...]()
        self._findings, self._copy, self._footer = _box("cg-pane"), _html(), _html()
        controls = _Controls(report, actions, can_replay) if actions else None
        row = _box("cg-actions", *(controls.row if controls else ()), self._copy)
        status = [controls.status] if controls else []
        parts = [_html(stylesheet()), self._findings, row, *status, self._footer]
        card = _box(f"{ROOT_CLASSES} cg-report cg-live", *parts)
        self.whole = _box("cg-with-replay", card, *([controls.printed] if controls else []))
        self._refresh()
        if actions:
            actions.watch(self._refresh)

    def _refresh(self) -> None:
        report, old = self._report, self._findings.children
        if self._revision == report.revision or self.whole.comm is None:
            return
        if not self._revision or self._revision[1:] != report.revision[1:]:
            replayed = [_box("cg-replayed", *_findings(r)) for r in [report.replayed] if r]
            self._findings.children = [*_findings(report), *replayed]
            for part in old:
                _close(part)
        self._revision = report.revision
        self._copy.value, self._footer.value = html.copy_button(report), html.footer(report)


class _Controls:
    """The buttons, the reasons why some cannot act, and what pressing them produced."""

    def __init__(self, report: Report, actions: Actions, can_replay: bool) -> None:
        self._report, self._actions = report, actions
        # Notebook 6 with widgetsnbextension 3.6.10 cannot make an `Output`, and then shows nothing
        # that holds one. So it gets a box of its own, and joins that only at the first press.
        self._output, self.printed = widgets.Output(), _box("cg-printed")
        self.printed.observe(lambda _: _close(self._output), "comm")
        self._busy = False
        # The last press's answer, and why Keep could not act just after it.
        self._answer, self._answered_at = "", actions.why_not("keep")
        self._buttons: dict[Action, widgets.Button] = {}
        self._menus: list[widgets.Dropdown] = []
        if can_replay:
            self._add("replay", "Replay").add_class("cg-primary")
            self._menus.append(widgets.Dropdown(options=_MODES, description="Replay mode"))
        self.row = [
            *self._buttons.values(),
            *self._menus,
            self._add("keep", "Keep the work so far"),
        ]
        if report.kind == "memory":
            self.row.append(self._add("free", "Free what no variable holds"))
        if not actions.why_not("scan"):
            self.row.append(self._add("scan", "Scan the dataset"))
        self.status = widgets.HTML()
        self._refresh()
        actions.watch(self._refresh)

    def _add(self, action: Action, label: str) -> widgets.Button:
        self._buttons[action] = _button(label, lambda: self._press(action))
        return self._buttons[action]

    def _refresh(self) -> None:
        reasons = {action: self._actions.why_not(action) for action in self._buttons}
        for action, button in self._buttons.items():
            button.disabled = self._busy or reasons[action] is not None
            button.tooltip = wording.printable(reasons[action] or "").replace("`", "")
        for menu in self._menus:
            menu.disabled = self._buttons["replay"].disabled
        if not self._busy and self._answered_at != reasons["keep"]:  # A command has outdated it.
            self._answer, self._answered_at = "", reasons["keep"]
        kept = self._report.kept  # The footer says that already.
        is_news = self._answer and not (kept and self._answer.startswith(kept))
        lines = [html.paragraphs(self._answer)] if is_news else []
        lines += map(text, self._actions.held())
        if self._menus and not self._menus[0].disabled:
            lines.append(text(_WHICH_SOURCE, "cg-quiet"))
        for reason in dict.fromkeys(reasons.values()):
            if reason and reason != self._answer and not self._busy:
                names = [action.title() for action in reasons if reasons[action] == reason]
                off = f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} off: "
                lines.append(text(off + reason, "cg-quiet"))
        self.status.value = tag("div", lines, role="status")

    def _press(self, action: Action) -> None:
        if self._busy or self._actions.why_not(action):  # It may be half of a double click.
            return
        from ipycudaguard.views.main_thread import run_on_main_thread

        self._busy = True
        self._say("Waiting for the kernel…")
        try:
            run_on_main_thread(lambda: self._act(action))
        finally:
            self._busy = False
            self._refresh()

    def _act(self, action: Action) -> None:
        answer = ""
        # A cell may have run while this press waited for its turn.
        if self._actions.why_not(action) is None:
            self.printed.children = [self._output]
            with self._output:
                if action != "replay":
                    answer = getattr(self._actions, action)()
                else:
                    # Where the page has no `Output`, `clear_output` would clear the report.
                    self._output.outputs = ()
                    self._say("Replaying… Interrupt the kernel to stop.")
                    self._actions.replay(self._menus[0].value)
        self._answer, self._answered_at = answer, self._actions.why_not("keep")

    def _say(self, answer: str) -> None:
        self._answer = answer
        self._refresh()
