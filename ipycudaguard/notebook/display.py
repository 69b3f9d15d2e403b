"""Put a report or a notice in front of the user, in every form that a front end may want."""

from collections.abc import Sequence
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.getipython import get_ipython

from ipycudaguard.notebook import html
from ipycudaguard.notebook.actions import Actions
from ipycudaguard.report import MIME_TYPE, Report, wording
from ipycudaguard.report.text import render_text

NOTICE_MIME_TYPE = "application/vnd.ipycudaguard.notice+json"
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def show_report(report: Report, actions: Actions | None = None) -> None:
    kernel = _kernel()
    if kernel is None:
        print(render_text(report))
        return
    bundle: dict[str, Any] = {
        "text/plain": render_text(report),
        "text/html": html.render_html(report),
        MIME_TYPE: report.to_json(),
    }
    # A runner that takes no input (nbconvert, papermill) has nobody to press a button. It would
    # save the widget, and its export would then show that, or nothing offline, instead of the HTML.
    if kernel.get_parent().get("content", {}).get("allow_stdin", True):
        from ipycudaguard.notebook.widget import report_widget

        model = report_widget(report, actions).model_id
        bundle[WIDGET_MIME_TYPE] = {"version_major": 2, "version_minor": 0, "model_id": model}
    _publish(bundle, kernel)


def show_notice(text: str, offers: Sequence[str] = ()) -> None:
    """Show a quiet message. In JupyterLab, "recover" and "replay-history" become buttons."""
    kernel = _kernel()
    if kernel is None:
        print(wording.printable(text))
        return
    bundle: dict[str, Any] = {"text/plain": wording.printable(text)}
    bundle["text/html"] = html.render_notice(text)
    if offers:
        bundle[NOTICE_MIME_TYPE] = {"offers": list(offers)}
    _publish(bundle, kernel)


def _kernel() -> Any:
    return getattr(get_ipython(), "kernel", None)


def _publish(bundle: dict[str, Any], kernel: Any) -> None:
    # `%%capture` swaps the shell's publisher for its own. It lets errors through, and so must we.
    parts = kernel.shell.configurables
    publisher = next(part for part in parts if isinstance(part, DisplayPublisher))
    # The session changes at each restart, so a saved offer cannot act on a later kernel.
    publisher.publish(bundle, metadata={"ipycudaguard": {"session": kernel.session.session}})
