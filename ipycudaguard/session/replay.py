"""Reruns a failed cell, to find out more."""

import argparse
import copy
import dataclasses
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError

from ipycudaguard.diagnose import health
from ipycudaguard.diagnose.exceptions import is_about_device
from ipycudaguard.guard.plan import Plan
from ipycudaguard.guard.run import WorkerRun
from ipycudaguard.kernel import cells
from ipycudaguard.kernel.failure import Failure
from ipycudaguard.kernel.history import Source
from ipycudaguard.kernel.on_screen import OnScreen, find_run
from ipycudaguard.kernel.options import Options, ReplayMode
from ipycudaguard.report import Replay, Report
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import Note, note
from ipycudaguard.report.model import State
from ipycudaguard.session import history_replay, second_run
from ipycudaguard.session.history_replay import Choices
from ipycudaguard.session.session import Session
from ipycudaguard.session.survivors import makers
from ipycudaguard.session.verdict import verdict


def by_command(
    session: Session, asked: argparse.Namespace, options: Options
) -> BaseException | None:
    """`%cudaguard replay`."""
    try:
        skip = history_replay.cell_numbers(" ".join(asked.skip))
    except ValueError as error:
        return UsageError(f"--skip: {error}. Nothing ran.")
    choices = Choices(asked.mode or "plain", asked.yes, skip, asked.keep_going)
    if health.context_error():
        return history_replay.replay(session, options, choices)
    if failure := session.failures.latest(options, asked.cell):
        return CellReplay(session, failure, choices.mode).run()
    if asked.cell is not None:
        return GuardRefused(f"No cell [{asked.cell}] has failed in this kernel. Nothing ran.")
    return GuardRefused("No cell has failed in this kernel, so there is nothing to replay.")


def by_button(
    session: Session, request: dict[str, Any], shown: OnScreen, options: Options
) -> BaseException | None:
    """A cell's button has sent its present source. docs/contributing/formats.md has the keys."""
    source, mode, is_dead = Source(shown.raw), request["replay"], health.context_error()
    try:
        skip = history_replay.cell_numbers(" ".join(map(str, request.get("skip", ()))))
    except ValueError as error:
        return GuardRefused(f"{error}. Nothing ran.")
    choices = Choices(mode, bool(request.get("yes")), skip, bool(request.get("keep_going")), True)
    if request.get("history") and is_dead:
        return history_replay.replay(session, options, choices)
    run = find_run(shown, session.history.entries, session.shell.history_manager.input_hist_raw)
    if not source.has_code or (run and not run.is_failure):
        return GuardRefused(note("replay-of-command"))
    if run is None and not request.get("anyway"):
        return GuardRefused(note("failure-unknown"))
    if run and is_dead and is_about_device(run.message):  # Its cause may lie in any cell.
        return history_replay.replay(session, options, choices)
    unknown = Failure(source, shown.number or session.history.number, options, None)
    failure = session.failures.of(run, options) if run else unknown
    failure.options = failure.options if source.raw == failure.source.raw else options
    return CellReplay(session, failure, mode, source).run()


class CellReplay:
    """`present` is the cell's source on screen. Only the cell's own button knows that."""

    def __init__(
        self, session: Session, failure: Failure, mode: ReplayMode, present: Source | None = None
    ) -> None:
        self.session, self.failure, self.mode, self.present = session, failure, mode, present
        self.source = present or failure.source

    def run(self) -> BaseException | None:
        session, failure = self.session, self.failure
        try:
            if error := health.context_error():
                raise GuardRefused(note("replay-when-dead", error=error))
            cell = cells.prepare(session.shell, self.source.without_commands(), failure.number)
            options = failure.options._replace(inline=False, checks=True)
            plan = Plan([cell], options, self.mode, failure.random)
            return self._sanitize(plan) if self.mode == "sanitizer" else self._rerun(plan)
        except (GuardRefused, KeyboardInterrupt, SyntaxError) as error:
            return session.refuse(error)

    def _rerun(self, plan: Plan) -> BaseException | None:
        session, failure = self.session, self.failure
        with session.running(plan) as run:
            report, launch, notes = run.outcome.report, run.outcome.failed_launch, self._notes(run)
            if run.monitor.could_not_prompt:
                raise GuardRefused(note("replay-needs-input", number=failure.number))
            if failure.digest is None:  # Later replays can be faithful to this one.
                failure.random, failure.digest = run.sent.random, run.sent.digest
            if report:
                self._judge(report, notes)
            if self.mode == "plain":
                error = session.conclude(run, failure, self.source)
                if error is None:
                    failure.settle("passed")
                    self._passed("passed-and-kept", notes)
                return error
            session.say(run.notes)
        if report is None:
            if run.outcome.ending == "error":
                return GuardRefused(note("replay-stopped"))
            self._passed("passed-unchanged", notes)
            return None
        if launch is not None:
            report = second_run.before_launch(session, plan, report, launch)
        self._trace_into_earlier_cells(report)
        return session.screen.fail(report, failure)

    def _trace_into_earlier_cells(self, report: Report) -> None:
        first = report.trace[0].text if report.trace else ""
        if isinstance(first, Note) and first.code == "held-before":
            name = re.split(r"[.\[]", first.fields["name"])[0]
            if made := makers(self.session).get(name):
                report.trace[0].text = f"{first} {note('trace-ends-here', name=name, made=made)}"

    def _sanitize(self, plan: Plan) -> BaseException | None:
        from ipycudaguard.diagnose import sanitizer

        session = self.session
        original = self.failure.report or Report("error", "The cell failed")
        tool = sanitizer.choose(original)
        if not tool.available:
            raise GuardRefused(tool.missing)
        print(f"cudaguard: {note('sanitizer-slow', tool=tool.name)}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")
            plan.tool = tool.command(str(log)), tool.environment
            plan.options = plan.options._replace(timeout=None)
            with session.running(plan) as run:
                text = log.read_text(errors="replace") if log.exists() else ""
        if reason := tool.failure(text):
            raise GuardRefused(note("sanitizer-failed", tool=tool.name, reason=reason))
        report = run.outcome.report or copy.deepcopy(dataclasses.replace(original, replayed=None))
        if not tool.annotate(report, text) and not run.outcome.report:
            self._passed("passed-unchanged", [report.notes[-1], *self._notes(run)])
            return None
        self._judge(report, self._notes(run))
        return session.screen.fail(report, self.failure)

    def _judge(self, report: Report, notes: list[str]) -> None:
        report.replay = Replay(self.mode, verdict(self.failure, report, self.source))
        report.notes += notes

    def _passed(self, code: str, notes: list[str]) -> None:
        state: State = "passed" if self.mode == "plain" else "rolled_back"
        report = Report("passed", note(code), notes=notes, state=state)
        report.replay = Replay(self.mode, "not reproduced")
        self.session.screen.passed(report)

    def _notes(self, run: WorkerRun) -> list[str]:
        """Which source ran, and from which state."""
        failure, notes = self.failure, list[str]()
        if failure.entry is None and not failure.reports:
            return [note("nothing-to-compare")]
        if self.present is None:
            notes.append(note("replay-of-old-source", number=failure.number))
        elif self.present.raw != failure.source.raw:
            # An edited cell uses other variables, so their digests would differ in any case.
            return [note("replay-of-edit")]
        if failure.digest is None:
            later = (e for e in self.session.history.entries if e.number > failure.number)
            has_moved_on = any(e.source.has_code and not e.rolled_back for e in later)
            return [*notes, note("replay-from-later" if has_moved_on else "replay-from-today")]
        same = failure.digest == run.sent.digest
        return [*notes, note("replay-from-same" if same else "replay-from-changed")]
