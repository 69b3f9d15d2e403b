"""Joins what the user asks, by magic or by button, to the session, and shows the answers."""

import argparse
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError

from ipycudaguard.notebook.actions import Action
from ipycudaguard.notebook.display import show_notice, show_report
from ipycudaguard.report import GuardError, Report
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note
from ipycudaguard.session import health, recovery, replay, status
from ipycudaguard.session.history import Entry, Source
from ipycudaguard.session.options import Options, ReplayMode
from ipycudaguard.session.session import Failure, Session

_OFFERS = ("replay-history", "recover")
_MODES = {
    None: "only the cells that start with %%cudaguard",
    True: "every cell, inline",
    False: "every cell, in the worker",
}


class Commands:
    """Methods that can end a cell return its exception."""

    def __init__(self, shell: Any, history: list[Entry], protection: Callable[[], str]) -> None:
        self.shell, self.history, self._describe_protection = shell, history, protection
        self.session = Session(shell, history, self)

    def report(self, report: Report, failure: Failure | None) -> None:
        show_report(report, _Buttons(self.session, failure) if failure else None)

    def notice(self, text: str, offers: tuple[str, ...] = ()) -> None:
        show_notice(text, offers)

    def guard(self, source: Source, options: Options) -> BaseException | None:
        if not options.inline:
            return self.session.run(source, options)
        # Under another magic, or called as a function.
        result = types.SimpleNamespace(error_in_exec=None, error_before_exec=None)
        running = self.inline(source, options, result)
        if next(running.__await__(), StopIteration) is not StopIteration:
            running.close()
            return UsageError(str(note("await-needs-inline")))
        if result.error_in_exec:
            return GuardRefused("The cell ended with the error above.")
        return None

    async def inline(self, source: Source, options: Options, result: Any) -> bool:
        from ipycudaguard.session import inline  # which imports torch

        return await inline.run(self.session, source, options, result)

    def fail_plain_cell(self, report: Report, options: Options) -> None:
        entry = self.session.entry
        assert entry
        entry.error = GuardError.__name__  # `%%capture` keeps it from the cell's result
        self.session.fail(report, Failure(entry.source, options, entry))

    def perform(
        self, asked: argparse.Namespace, options: Options, always: bool | None
    ) -> BaseException | None:
        session = self.session
        try:
            if asked.command == "keep":
                show_notice(session.keep(asked.force))
            elif asked.command == "replay":
                return self._replay_last(asked, options)
            elif asked.command in ("recover", "restore"):
                path = Path(asked.path or recovery.default_path(self.shell)).expanduser().absolute()
                show_notice(getattr(recovery, asked.command)(session, path))
            else:
                print(status.describe(session, self._describe_protection(), _MODES[always]))
        except GuardRefused as error:
            return error.with_traceback(None)
        return None

    def replay_request(self, request: dict[str, Any], options: Options) -> BaseException | None:
        """The Replay button has sent the cell's source again."""
        session, entry = self.session, self.session.entry
        assert entry
        if entry.source.is_command:
            failure = self._last_failure(options)
        else:
            failure = self._last_failure(options, entry.source.raw)
            failure = failure or Failure(entry.source, options, None)
        if failure is None:
            return GuardRefused("No cell has failed in this kernel.")
        error = replay.replay(session, failure, request["replay"], bool(request.get("yes")))
        if session.death and not isinstance(error, GuardError):  # the cell's notice has been wiped
            show_notice(note("after-death"), _OFFERS)
        return error

    def after_cell(self) -> None:
        session, entry = self.session, self.session.entry
        if entry and entry.error and not session.death and (error := health.context_error()):
            session.death = entry if entry in self.history else self.history[-1]
            session.discard("The kernel's CUDA context has died.")
            show_notice(recovery.death_notice(session, error), _OFFERS)
        session.after_cell()
        session.entry = None

    def _replay_last(self, asked: argparse.Namespace, options: Options) -> BaseException | None:
        try:
            skip = replay.cell_numbers(" ".join(asked.skip))
        except ValueError as error:
            return UsageError(f"--skip: {error}. Nothing ran.")
        failure = self._last_failure(options)
        if failure is None and (death := self.session.death):
            failure = Failure(death.source, options, death)
        if failure is None:
            return GuardRefused("No cell has failed in this kernel, so there is nothing to replay.")
        return replay.replay(self.session, failure, asked.mode or "plain", asked.yes, skip)

    def _last_failure(self, options: Options, raw: str | None = None) -> Failure | None:
        """The latest failed cell, or the latest with this source."""
        known = self.session.failure
        for entry in reversed(self.history):
            if entry.error and not entry.source.is_command and raw in (None, entry.source.raw):
                if known and known.source.body.strip() == entry.source.body.strip():
                    return known
                return Failure(entry.source, options, entry)
        return None


class _Buttons:
    """What a report's buttons can do about its failure."""

    def __init__(self, session: Session, failure: Failure) -> None:
        self.session, self.failure = session, failure

    def why_not(self, action: Action) -> str | None:
        session = self.session
        if session.death:
            return "The kernel's CUDA context is dead."
        if self.failure.kept and action == "keep":
            return "The work has been kept."
        if session.failure is not self.failure:
            return "A later failure has taken this one's place."
        if action == "keep" and self.failure.options.inline:
            return "The cell ran in the kernel, so its work is there already."
        if action == "keep" and not (session.held and session.held[1] is self.failure):
            return session.why_no_work
        return None

    def replay(self, mode: ReplayMode) -> None:
        with self.session.shell.builtin_trap:
            error = replay.replay(self.session, self.failure, mode)
        if error and not isinstance(error, GuardError):
            print(error or type(error).__name__, file=sys.stderr)
        self.session.after_cell()

    def keep(self) -> str:
        try:
            return self.session.keep()
        except GuardRefused as refusal:
            return str(refusal)

    def watch(self, callback: Callable[[], None]) -> None:
        self.session.watch(self.failure, callback)
