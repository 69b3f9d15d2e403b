"""A report as plain text, for terminals, logs and front ends that show nothing richer."""

import textwrap
from collections.abc import Iterator, Sequence

from wcwidth import wcswidth

from ipycudaguard.report import Memory, Offender, Report, Window, origins, wording

_POSITIONS = 6
_LOG_LINES = 20


def render_text(report: Report) -> str:
    parts = [_findings(part) for part in (report, report.replayed) if part]
    return wording.printable(
        "\n\n".join([f"\n\n{'-' * 40}\n\n".join(parts), wording.outcome(report)])
    )


def _findings(report: Report) -> str:
    lead = [report.headline, wording.context(report), wording.verdict(report)]
    advice = []
    for hint in report.hints:
        advice.append(f"Likely cause: {hint.cause}")
        if hint.fix:
            advice.append("Try: " + hint.fix.replace("\n", "\n     "))
    blocks = [
        "\n".join(filter(None, lead)),
        source(report),
        "\n".join(origins.lines(report)),
        wording.message(report),
        wording.dataset_summary(report.dataset) if report.dataset else None,
        "\n".join([*advice, *report.notes]),
        *(f"{title}\n{textwrap.indent(body, '  ')}" for title, body in sections(report)),
    ]
    return "\n\n".join(filter(None, blocks))


def source(report: Report) -> str:
    """The cell's lines, with carets under the span."""
    digits = max((len(str(line.number)) for line in report.source), default=0)
    lines = []
    for line in wording.source_lines(report):
        lines.append(f"  {line.number:>{digits}} | {_shown(line.text)}".rstrip())
        if line.span:
            start, end = (_width(line.text[:edge]) for edge in line.span)
            lines.append(f"  {'':>{digits}} | {' ' * start}{'^' * max(1, end - start)}")
    return "\n".join(lines)


def sections(report: Report) -> Iterator[tuple[str, str]]:
    """The facts, as (title, text in fixed-width columns)."""
    if report.trace:
        yield "Trace", "\n".join(_trace(report))
    if report.memory:
        yield memory_section(report.memory)
    if (found := report.dataset) and (found.rows or found.errors):
        offers = (f"\n{title}\n{code}" for title, code in wording.dataset_code(found))
        yield "Dataset", "\n".join([_table(wording.row_table(found)), *offers])
    if report.offender:
        yield "Values", "\n".join(_values(report.offender))
    if report.tensors:
        yield wording.operands_title(report.tensors), _table(wording.operand_table(report.tensors))
    if report.stack:
        yield "Stack, innermost last", "\n".join(_stack(report))
    if report.native_stack:
        yield "Native stack", "\n".join(report.native_stack)
    if report.asserts or report.log.strip():
        yield wording.log_title(report), "\n".join(_log(report))


def memory_section(card: Memory) -> tuple[str, str]:
    from ipycudaguard.report import memory

    lines = [_table(memory.table(card)), memory.caveat(card)]
    return memory.title(card), "\n".join(filter(None, lines))


def _shown(text: str) -> str:
    return wording.printable(text).expandtabs(4)


def _width(text: str) -> int:
    return int(wcswidth(_shown(text).replace("\n", " ")))


def _table(rows: Sequence[Sequence[str]], right: bool = False) -> str:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def pad(cell: str, width: int) -> str:
        gap = " " * (width - _width(cell))
        return gap + cell if right else cell + gap

    return "\n".join("  ".join(map(pad, row, widths)).rstrip() for row in rows)


def _values(offender: Offender) -> Iterator[str]:
    yield _table(list(wording.offender_facts(offender).items()))
    if not offender.examples or not offender.shape:
        return
    yield "\n" + wording.positions(offender, _POSITIONS).replace("`", "")
    if window := offender.examples[0].window:
        yield "\n" + _window(window)


def _window(window: Window) -> str:
    plane, rows, columns = wording.window_axes(window)
    table = [[plane, *(f"{column} " for column in columns)]]
    for label, values, flags in zip(rows, window.values, window.bad, strict=True):
        cells = zip(map(wording.number, values), flags, strict=True)
        table.append([f"{label} |", *(f">{cell}<" if bad else f"{cell} " for cell, bad in cells)])
    return _table(table, right=True)


def _trace(report: Report) -> Iterator[str]:
    for index, step in enumerate(report.trace, 1):
        yield f"{index}. {step.text}"
        place = step.frame and wording.frame_place(step.frame)
        if facts := " · ".join(fact for fact in (place, wording.step_facts(step)) if fact):
            yield f"   {facts}"
        if step.frame and step.frame.source:
            yield f"     {step.frame.source.strip()}"


def _stack(report: Report) -> Iterator[str]:
    for user, frames in wording.frame_runs(report.stack):
        if not user:
            yield f"… {wording.fold_label(frames)}"
            continue
        for frame in frames:
            yield wording.frame_place(frame)
            if frame.source:
                yield f"  {frame.source.strip()}"


def _log(report: Report) -> Iterator[str]:
    for failed in report.asserts:
        yield f"{failed.count} × assertion failed: {failed.condition}"
        if failed.meaning:
            yield f"  {failed.meaning}"
        yield "  " + ", in ".join(filter(None, [failed.file, failed.function]))
    lines = report.log.strip("\n").splitlines()
    if len(lines) > _LOG_LINES:
        yield f"… {wording.count(len(lines) - _LOG_LINES, 'earlier line')} in `last_report().log`"
    yield from lines[-_LOG_LINES:]
