"""Put a report or a notice in front of the user, in every form that a front end may want."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.getipython import get_ipython

from ipycudaguard.report import MIME_TYPE, Memory, Report, wording
from ipycudaguard.report.markdown import render_markdown
from ipycudaguard.report.messages import note
from ipycudaguard.report.text import memory_section, render_text
from ipycudaguard.views import front_end, html

if TYPE_CHECKING:
    from ipycudaguard.views.actions import Action, Actions

NOTICE_MIME_TYPE = "application/vnd.ipycudaguard.notice+json"
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def show_report(report: Report, actions: Actions | None = None, can_replay: bool = True) -> None:
    kernel = _kernel()
    if kernel is None:
        print(_with_commands(report, commands(report, actions) if actions else ""))
        return
    front_end.say_if_button_is_missing(kernel)
    output = _ReportOutput(report, actions, kernel)
    # A runner that takes no input (nbconvert, papermill) has nobody to press a button. It would
    # save the widget, and its export would then show that, or nothing offline, instead of the HTML.
    if not kernel.get_parent().get("content", {}).get("allow_stdin", True):
        output.publish()
    elif front_end.has_our_extension(kernel):
        output.widget = _widget(report, actions, can_replay, "")
        output.publish()
    else:
        # Other pages show only the widget of an output that has one, even when its kernel is gone.
        # So the HTML is an output of its own, which the widget hides for as long as it shows.
        widget = _widget(report, actions, can_replay, output.marker)
        output.publish()
        _publish({"text/plain": str(note("widget-without-kernel"))} | widget, kernel, {}, {})
    if actions:
        actions.watch(output.refresh)


def _widget(
    report: Report, actions: Actions | None, can_replay: bool, hides: str
) -> dict[str, Any]:
    from ipycudaguard.views.widget import report_widget

    model = report_widget(report, actions, can_replay, hides).model_id
    return {WIDGET_MIME_TYPE: {"version_major": 2, "version_minor": 0, "model_id": model}}


def _with_commands(report: Report, typed: str) -> str:
    return "\n".join(filter(None, [render_text(report), typed]))


class _ReportOutput:
    """A cell's output that follows its report, so that a saved notebook has the present state."""

    def __init__(self, report: Report, actions: Actions | None, kernel: Any) -> None:
        self._report, self._actions, self._kernel = report, actions, kernel
        self._id, self._shown = uuid.uuid4().hex, self._revision()
        self.marker = f"cg-{self._id}"
        self.widget: dict[str, Any] = {}

    def refresh(self) -> None:
        if self._shown != (now := self._revision()):
            self._shown = now
            self.publish(update=True)

    def _revision(self) -> tuple[object, ...]:
        return *self._report.revision, self._actions and self._actions.why_not("keep")

    def publish(self, update: bool = False) -> None:
        report = self._report
        typed = commands(report, self._actions) if self._actions else ""
        bundle = {
            "text/plain": _with_commands(report, typed),
            "text/html": html.render_html(report, typed, self.marker),
            MIME_TYPE: report.to_json(),
        }
        facts = {"id": self._id, "markdown": render_markdown(report), **_verdict(report)}
        options = {"transient": {"display_id": self._id}, "update": update}
        _publish(bundle | self.widget, self._kernel, facts, options)


def show_passed(report: Report) -> None:
    """A replay that passed has nothing to inspect, so it is shown as a notice."""
    _show_text(
        " ".join([f"Not reproduced. {report.headline}.", *report.notes]), {}, _verdict(report)
    )


def show_memory(cards: Sequence[Memory]) -> None:
    from ipycudaguard.views.memory_view import render_memory

    text = "\n\n".join("\n".join(memory_section(card)) for card in cards)
    _show_text(text, {"text/html": render_memory(cards)}, {})


def show_notice(text: str, offers: Sequence[str] = (), request: object = None) -> None:
    """Show a quiet message. In JupyterLab the offers become buttons, which send `request` back."""
    buttons = {NOTICE_MIME_TYPE: {"offers": list(offers), "request": request}} if offers else {}
    _show_text(text, buttons, {})


def _show_text(text: str, more: dict[str, Any], facts: dict[str, Any]) -> None:
    if kernel := _kernel():
        bundle = {"text/plain": wording.printable(text), "text/html": html.render_notice(text)}
        _publish(bundle | more, kernel, facts, {})
    else:
        print(wording.printable(text))


def _verdict(report: Report) -> dict[str, Any]:
    """From this the extension knows which outputs answer a replay, and when the cell has passed."""
    return {"verdict": report.replay and report.replay.verdict, "passed": report.state == "passed"}


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def _publish(
    bundle: dict[str, Any], kernel: Any, facts: dict[str, Any], options: dict[str, Any]
) -> None:
    # `%%capture` swaps the shell's publisher for its own. It lets errors through, and so must we.
    parts = kernel.shell.configurables
    publisher = next(part for part in parts if isinstance(part, DisplayPublisher))
    # The session changes at each restart, so a saved offer cannot act on a later kernel.
    metadata = {"ipycudaguard": {"session": kernel.session.session, **facts}}
    publisher.publish(bundle, metadata=metadata, **options)


def commands(report: Report, actions: Actions) -> str:
    """What to type for each button that can act now, or "" if none can."""
    purposes: dict[Action, str] = {"replay": "reruns the cell", "keep": "keeps its work so far"}
    if report.kind == "memory":
        purposes["free"] = "frees what no variable holds"
    purposes["scan"] = "reads the whole dataset"
    typed = {a: f"{a} {actions.number}" if a in ("replay", "keep") else a for a in purposes}
    able = [
        f"`%cudaguard {typed[a]}` {does}" for a, does in purposes.items() if not actions.why_not(a)
    ]
    return note("commands", commands=", ".join(able)) if able else ""
