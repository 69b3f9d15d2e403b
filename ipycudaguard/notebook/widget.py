"""A report as an ipywidgets view: tabs, a stepper over the bad values, and the buttons."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ipycudaguard.notebook import html, values
from ipycudaguard.notebook.actions import Action, Actions
from ipycudaguard.notebook.main_thread import run_on_main_thread
from ipycudaguard.notebook.markup import ROOT_CLASSES, Content, join, prose, stylesheet, tag
from ipycudaguard.report import Offender, Report, wording
from ipycudaguard.session.options import ReplayMode

_MODES: dict[str, ReplayMode] = {
    "as it ran": "plain",
    "and trace the bad value": "trace",
    "on the CPU": "cpu",
    "under a sanitizer": "sanitizer",
}

# ipywidgets keeps a widget until it is closed, and a kernel never learns that an output was
# cleared. Older reports turn into their static form.
LIVE_LIMIT = 20
_live: list[widgets.Widget] = []


def report_widget(report: Report, actions: Actions | None) -> widgets.Widget:
    parts = [_html(stylesheet(), html.head(report))]
    if panes := dict(html.panes(report)):
        bodies = {title: _html(body) for title, body in panes.items()}
        if report.offender and report.offender.examples:
            bodies[html.VALUES] = _box("cg-pane", bodies[html.VALUES], *_stepper(report.offender))
        parts.append(widgets.Tab(list(bodies.values()), titles=list(bodies)).add_class("cg-tabs"))
    output = widgets.Output()
    if actions:
        parts += _Controls(report, actions, output).parts
    else:
        parts.append(_html(tag("div.cg-actions", html.copy_button(report)), html.footer(report)))
    whole = _box("cg-with-replay", _box(f"{ROOT_CLASSES} cg-report cg-live", *parts), output)
    _live.append(whole)
    if len(_live) > LIVE_LIMIT:
        _close(_live.pop(0))
    return whole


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


def _stepper(offender: Offender) -> list[widgets.Widget]:
    caption, window = widgets.HTML(), widgets.HTML()
    total, index = len(offender.examples), 0
    cut = f" (the report holds the first {total})" if total < offender.bad_count else ""

    def step(by: int) -> None:
        nonlocal index
        # Wrapping round keeps both buttons enabled, so the keyboard never loses its place.
        index = (index + by) % total
        text = prose(wording.example_caption(offender, index))
        caption.value = join(text, tag("span.cg-quiet", cut))
        window.value = values.window(offender.examples[index])

    step(0)
    if total == 1:
        return [_box("cg-stepper", caption), window]
    back = _button("‹ Previous", lambda: step(-1), tooltip="Show the previous bad value")
    forth = _button("Next ›", lambda: step(1), tooltip="Show the next bad value")
    return [_box("cg-stepper", back, forth, caption), window]


class _Controls:
    """The buttons, the reasons why some cannot act, and what pressing them produced."""

    def __init__(self, report: Report, actions: Actions, output: widgets.Output) -> None:
        self._report, self._actions, self._output = report, actions, output
        self._busy = False
        self._answer = ""
        self._buttons: dict[Action, widgets.Button] = {
            "replay": _button("Replay", lambda: self._press("replay")).add_class("cg-primary"),
            "keep": _button("Keep the work so far", lambda: self._press("keep")),
        }
        self._mode = widgets.Dropdown(options=_MODES, description="Replay mode")
        self._status, self._footer = widgets.HTML(), widgets.HTML()
        replay, keep = self._buttons.values()
        row = _box("cg-actions", replay, self._mode, keep, _html(html.copy_button(report)))
        self.parts = [row, self._status, self._footer]
        self._refresh()
        actions.watch(self._refresh)

    def _refresh(self) -> None:
        reasons = {action: self._actions.why_not(action) for action in self._buttons}
        for action, button in self._buttons.items():
            button.disabled = self._busy or reasons[action] is not None
            button.tooltip = wording.printable(reasons[action] or "").replace("`", "")
        self._mode.disabled = self._buttons["replay"].disabled
        lines = [tag("p", prose(self._answer))] if self._answer else []
        for reason in dict.fromkeys(reasons.values()):
            if reason and reason != self._answer and not self._busy:
                names = [action.title() for action in reasons if reasons[action] == reason]
                off = f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} off: "
                lines.append(tag("p.cg-quiet", off, prose(reason)))
        self._status.value = tag("div", lines, role="status")
        self._footer.value = html.footer(self._report)

    def _press(self, action: Action) -> None:
        if self._busy:
            return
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
            with self._output:
                if action == "keep":
                    answer = self._actions.keep()
                else:
                    self._output.clear_output()
                    self._say("Replaying… Interrupt the kernel to stop.")
                    self._actions.replay(self._mode.value)
        self._answer = answer

    def _say(self, answer: str) -> None:
        self._answer = answer
        self._refresh()
