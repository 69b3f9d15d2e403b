"""A report as HTML: the whole static page, and the parts that the widget arranges."""

import itertools
from collections.abc import Iterator, Sequence

from ipycudaguard.notebook import values
from ipycudaguard.notebook.markup import ROOT_CLASSES, Content, Markup, join, prose, stylesheet, tag
from ipycudaguard.report import Frame, Hint, Offender, Report, SourceLine, wording
from ipycudaguard.report.markdown import render_markdown

VALUES = "Values"
_STATIC = "This is a saved report. Its other buttons need the kernel that made it."

# Only the browser can reach the clipboard, and only during the click. `navigator.clipboard` is
# missing over plain HTTP, which is how many reach a GPU machine; the copy command is not.
_COPY = (
    "const put = e => { e.clipboardData.setData('text/plain', this.value); e.preventDefault();"
    " e.stopImmediatePropagation(); };"
    "window.addEventListener('copy', put, true);"
    "this.textContent = document.execCommand('copy') ? 'Copied' : 'Copying was refused';"
    "window.removeEventListener('copy', put, true);"
    "setTimeout(() => { this.textContent = 'Copy as Markdown'; }, 2000);"
)


def render_html(report: Report) -> str:
    """The report with nothing left to a kernel or a script, so it reads in any saved notebook."""
    sections = []
    for title, body in panes(report):
        examples = _examples(report.offender) if title == VALUES and report.offender else None
        sections.append(tag("details.cg-section", tag("summary", title), body, examples, open=""))
    actions = tag("div.cg-actions", copy_button(report), tag("span.cg-quiet", _STATIC))
    page = [head(report), sections, actions, footer(report)]
    return join(stylesheet(), tag("div", page, **{"class": f"{ROOT_CLASSES} cg-report cg-static"}))


def render_notice(text: str) -> str:
    blocks: list[Markup] = []
    for paragraph in text.strip().split("\n\n"):
        for listed, run in itertools.groupby(paragraph.split("\n"), lambda x: x.startswith("- ")):
            if listed:
                blocks.append(tag("ul", (tag("li", prose(line[2:])) for line in run)))
            else:
                blocks.append(tag("p", prose("\n".join(run))))
    return join(stylesheet(), tag("div", blocks, **{"class": f"{ROOT_CLASSES} cg-notice"}))


def head(report: Report) -> Markup:
    """What comes first: the headline, the user's line, the hints and the notes."""
    verdict, context = wording.verdict(report), wording.context(report)
    lines, message = wording.source_lines(report), wording.message(report)
    return join(
        tag("p.cg-verdict", verdict) if verdict else None,
        tag("p.cg-headline", prose(report.headline), role="heading", aria_level="4"),
        tag("p.cg-quiet", prose(context)) if context else None,
        tag("div.cg-source", map(_source_line, lines)) if lines else None,
        _verbatim(message) if message else None,
        map(_hint, report.hints),
        (tag("p.cg-note", prose(note)) for note in report.notes),
    )


def panes(report: Report) -> Iterator[tuple[str, Markup]]:
    """The facts, as (title, body). The body under `VALUES` leaves the examples to the caller."""
    if report.trace:
        yield f"Trace ({len(report.trace)})", _trace(report)
    if report.offender:
        yield VALUES, values.summary(report.offender)
    if report.tensors:
        title = f"{wording.operands_title(report.tensors)} ({len(report.tensors)})"
        yield title, _table(wording.operand_table(report.tensors))
    if report.stack:
        yield f"Stack ({len(report.stack)})", _stack(report.stack)
    if report.native_stack:
        frames = _verbatim("\n".join(report.native_stack))
        yield f"Native stack ({len(report.native_stack)})", frames
    if report.asserts or report.log.strip():
        yield wording.log_title(report), _log(report)


def footer(report: Report) -> Markup:
    return tag("p.cg-quiet", wording.outcome(report))


def copy_button(report: Report) -> Markup:
    markdown = render_markdown(report)
    label = "Copy as Markdown"
    return tag("button.cg-button.cg-copy", label, type="button", value=markdown, onclick=_COPY)


def _verbatim(text: str) -> Markup:
    return tag("pre.cg-verbatim", text.strip("\n"))


def _source_line(line: SourceLine) -> Markup:
    code: Content = line.text
    if line.span:
        start, end = line.span
        code = [line.text[:start], tag("u.cg-span", line.text[start:end]), line.text[end:]]
    return tag("div.cg-line", tag("span.cg-number", f"{line.number} "), tag("code", code))


def _hint(hint: Hint) -> Markup:
    fix: Content = None
    if hint.fix and "\n" in hint.fix:
        fix = [tag("p", tag("b", "Try:")), _verbatim(hint.fix)]
    elif hint.fix:
        fix = tag("p", tag("b", "Try: "), tag("code.cg-fix", hint.fix))
    return tag("div.cg-hint", tag("p", tag("b", "Likely cause: "), prose(hint.cause)), fix)


def _examples(offender: Offender) -> Content:
    if not offender.examples:
        return None
    listed = tag("p.cg-quiet.cg-positions", "Bad values: ", prose(wording.positions(offender)), ".")
    return [
        tag("p.cg-caption", prose(wording.example_caption(offender, 0))),
        values.window(offender.examples[0]),
        listed if offender.bad_count > 1 else None,
    ]


def _table(rows: Sequence[Sequence[str]]) -> Markup:
    header = tag("tr", (tag("th", cell, scope="col") for cell in rows[0]))
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows[1:])
    return tag("div.cg-scroll", tag("table.cg-table", tag("thead", header), tag("tbody", body)))


def _frame(frame: Frame) -> Markup:
    place = tag("div.cg-quiet", wording.frame_place(frame), title=frame.file)
    return tag("div.cg-frame", place, tag("code", frame.source.strip()))


def _stack(stack: Sequence[Frame]) -> Markup:
    def run(user: bool, frames: list[Frame]) -> Content:
        if user:
            return map(_frame, frames)
        label = tag("summary", wording.fold_label(frames))
        return tag("details.cg-fold", label, map(_frame, frames))

    return tag("div.cg-stack", itertools.starmap(run, wording.frame_runs(stack)))


def _trace(report: Report) -> Markup:
    steps = []
    for step in report.trace:
        facts = tag("p.cg-quiet", prose(wording.step_facts(step)))
        frame = _frame(step.frame) if step.frame else None
        steps.append(tag("li", tag("p", prose(step.text)), facts, frame))
    return tag("ol.cg-trace", steps)


def _log(report: Report) -> Markup:
    asserts = []
    for failed in report.asserts:
        condition = tag("p", tag("b.cg-bad", f"{failed.count} × "), tag("code", failed.condition))
        meaning = tag("p", prose(failed.meaning)) if failed.meaning else None
        where = tag("p.cg-quiet", ", in ".join(filter(None, [failed.file, failed.function])))
        asserts.append(tag("div.cg-assert", condition, meaning, where))
    return join(asserts, _verbatim(report.log) if report.log.strip() else None)
