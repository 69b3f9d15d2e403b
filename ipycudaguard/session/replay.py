"""Reruns a failed cell, or the kernel's whole history, to find out more."""

import copy
import dataclasses
import re
import sys
import tempfile
from pathlib import Path
from typing import Literal

from IPython.core.error import StdinNotImplementedError

from ipycudaguard.report import Replay, Report
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note
from ipycudaguard.session import cells, health
from ipycudaguard.session.history import Entry
from ipycudaguard.session.options import Options, ReplayMode
from ipycudaguard.session.plan import Plan
from ipycudaguard.session.session import Failure, Session

Verdict = Literal["reproduced", "a different failure"]

_UNTOUCHED = "Nothing was changed."


def replay(
    session: Session,
    failure: Failure,
    mode: ReplayMode,
    yes: bool = False,
    skip: frozenset[int] = frozenset(),
) -> BaseException | None:
    try:
        if health.context_error():
            return _history(session, failure.options, mode, yes, skip)
        cell = cells.prepare(session.shell, failure.source, session.number)
        options = failure.options._replace(inline=False, checks=True)
        plan = Plan([cell], options, mode, failure.random)
        if mode == "sanitizer":
            return _sanitize(session, failure, plan)
        return _rerun(session, failure, plan)
    except (GuardRefused, KeyboardInterrupt, SyntaxError) as error:
        return session.refuse(error)


def _rerun(session: Session, failure: Failure, plan: Plan) -> BaseException | None:
    mode = plan.mode
    assert mode != "run"
    with session.running(plan) as run:
        report, launch = run.outcome.report, run.outcome.failed_launch
        start = _starting_point(failure, run.state)
        if failure.state is None:  # later replays can be faithful to this one
            failure.random, failure.state = run.random, run.state
        if mode == "plain" and not report:
            error = session.conclude(run, failure)
            if error is None:
                session.screen.notice(note("passed-and-kept", start=start))
            return error
        if report:
            report.replay = Replay(mode, _verdict(failure, report))
            report.notes.append(start)
        if mode == "plain":
            return session.conclude(run, failure)
        session.say(run.notes)
    if session.entry:
        session.entry.rolled_back = True
    if report is None:
        if run.outcome.ending == "error":
            return GuardRefused(f"The replay was stopped before it ended. {_UNTOUCHED}")
        session.screen.notice(f"Not reproduced: the cell passed. {_UNTOUCHED} {start}")
        return None
    if launch is not None:
        report = _before_launch(session, plan, report, launch)
    # The held work belongs to the failure that was replayed.
    return session.fail(report, failure)


def _before_launch(session: Session, plan: Plan, report: Report, launch: int) -> Report:
    """The context died with the operands in it. Run again, and stop one launch earlier."""
    quiet = dataclasses.replace(plan, stop_before=launch, shows_output=False)
    with session.running(quiet) as run:
        stopped = run.outcome.report
    if stopped is None or (stopped.line, stopped.op) != (report.line, report.op or stopped.op):
        report.notes.append(note("second-run-differs"))
        return report
    stopped.asserts, stopped.log, stopped.message = report.asserts, report.log, report.message
    stopped.replay, stopped.notes = report.replay, [*stopped.notes, *report.notes]
    stopped.notes = list(dict.fromkeys(stopped.notes))
    return stopped


def _sanitize(session: Session, failure: Failure, plan: Plan) -> BaseException | None:
    from ipycudaguard.diagnose import sanitizer

    original = failure.report or Report("error", "The cell failed")
    tool = sanitizer.choose(original)
    if not tool.available:
        raise GuardRefused(tool.missing)
    print(f"cudaguard: replaying under {tool.name}, which is many times slower.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        plan.tool = tool.command(str(log)), tool.environment
        plan.options = plan.options._replace(timeout=None)
        with session.running(plan) as run:
            session.pool.retire()
        text = log.read_text(errors="replace") if log.exists() else ""
    if session.entry:
        session.entry.rolled_back = True
    report = run.outcome.report or copy.deepcopy(original)
    if not tool.annotate(report, text) and not run.outcome.report:
        session.screen.notice(f"Not reproduced: the cell passed under {tool.name}. {_UNTOUCHED}")
        return None
    report.replay = Replay("sanitizer", _verdict(failure, report))
    report.notes.append(_starting_point(failure, run.state))
    return session.fail(report, failure)


def _starting_point(failure: Failure, state: int | None) -> str:
    if failure.state is None:
        return note("replay-from-today")
    return note("replay-from-same" if failure.state == state else "replay-from-changed")


def _verdict(failure: Failure, report: Report) -> Verdict:
    before, entry = failure.report, failure.entry
    if before is None:
        line = entry and entry.line and entry.line + failure.source.offset
        same = line in (None, report.line)
        if report.kind == "error" and entry and entry.error:
            same = same and entry.error in f"{report.headline} {report.message}"
    else:
        same = before.line == report.line and (before.kind == "error") == (report.kind == "error")
        if before.offender and report.offender:
            one, other = before.offender, report.offender
            same = same and (one.seen, one.bad_count) == (other.seen, other.bad_count)
    return "reproduced" if same else "a different failure"


def _history(
    session: Session, options: Options, mode: ReplayMode, yes: bool, skip: frozenset[int]
) -> BaseException | None:
    """The surviving variables have passed the bad batch, so start again from nothing."""
    if mode == "sanitizer":
        raise GuardRefused(note("history-without-sanitizer"))
    end = session.history.index(session.death) + 1 if session.death else len(session.history)
    entries = [
        entry
        for entry in session.history[:end]
        if not (entry.rolled_back or entry is session.entry)
        and entry.source.has_code
        and entry.error not in ("SyntaxError", "IndentationError", "UsageError")
    ]
    endless = frozenset(entry.number for entry in entries if entry.error == "KeyboardInterrupt")
    print(_listing(entries, skip | endless))
    skip = _confirm(entries, skip) | endless if not yes else skip | endless
    entries = [entry for entry in entries if entry.number not in skip]
    if not entries:
        raise GuardRefused("No cell is left to replay.")
    prepared = [
        cells.prepare(session.shell, e.source.without_commands(), e.number) for e in entries
    ]
    for cell, entry in zip(prepared, entries, strict=True):
        cell.may_raise = entry.error is not None and entry is not session.death
    reached: list[Entry] = []

    def announce(position: int) -> None:
        reached.append(entries[position])
        print(f"Replaying [{entries[position].number}]", flush=True)

    session.pool.retire()  # an empty worker, which has imported none of the user's modules
    options = options._replace(checks=True, lend=False, timeout=None)
    plan = Plan(prepared, options, mode, from_nothing=True, shows_output=False, announce=announce)
    with session.running(plan) as run:
        session.pool.retire()
    if (report := run.outcome.report) is None:
        if run.outcome.ending == "error" and not prepared[len(reached) - 1].may_raise:
            return GuardRefused(f"The replay was stopped before it ended. {_UNTOUCHED}")
        session.screen.notice(f"Not reproduced: every cell passed in a fresh worker. {_UNTOUCHED}")
        return None
    verdict: Verdict = "a different failure" if report.kind == "error" else "reproduced"
    report.replay = Replay("history", verdict)
    report.state, report.gpu = "kept", "lost"
    if reached:
        code = "fault-in-cell" if reached[-1] is entries[-1] else "fault-in-earlier-cell"
        report.notes.insert(0, note(code, number=reached[-1].number))
    return session.fail(report, None)


def _listing(entries: list[Entry], skipped: frozenset[int]) -> str:
    rows = ["These cells will run again, in order, in an empty worker with checks on:"]
    for entry in entries:
        first, *more = entry.source.body.strip().splitlines()
        text = first[:70] + " ..." * bool(more or first[70:])
        why = "interrupted, so skipped" if entry.error == "KeyboardInterrupt" else "skipped"
        mark = f"  ({why})" if entry.number in skipped else ""
        rows.append(f"  {f'[{entry.number}]':>6} {entry.seconds:8.1f} s  {text}{mark}")
    total = sum(entry.seconds for entry in entries if entry.number not in skipped)
    rows.append(note("side-effects-repeat", seconds=total))
    return "\n".join(rows)


def _confirm(entries: list[Entry], skip: frozenset[int]) -> frozenset[int]:
    while True:
        try:
            answer = input("Replay them? y, n, or the cells to skip (such as 3 7-9): ")
        except (StdinNotImplementedError, EOFError):
            raise GuardRefused("Nothing ran. `%cudaguard replay --yes` needs no answer.") from None
        answer = answer.strip().lower()
        if answer in ("y", "yes"):
            return skip
        if answer in ("", "n", "no"):
            raise GuardRefused("Nothing was replayed.")
        try:
            chosen = cell_numbers(answer.removeprefix("skip"))
            if chosen.isdisjoint(entry.number for entry in entries):
                raise ValueError(f"{answer!r} names none of the cells above")
        except ValueError as error:
            print(f"{error}.")
        else:
            return skip | chosen


def cell_numbers(text: str) -> frozenset[int]:
    """Numbers and ranges, as people type them: `3, 7-9`, `[3] [4]`."""
    chosen: set[int] = set()
    for part in re.findall(r"[^\s,;\[\]]+", re.sub(r"\s*[-\u2013]\s*", "-", text)):
        if not (match := re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part)):
            raise ValueError(f"{part!r} is not a cell number or a range such as 7-9")
        low, high = sorted((int(match[1]), int(match[2] or match[1])))
        chosen.update(range(low, high + 1))
    return frozenset(chosen)
