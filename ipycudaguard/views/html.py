"""A report as HTML: the whole static page, and the parts that the widget arranges.

The page uses only the few tags that nbconvert's sanitizer lets through, and reads well unstyled.
"""

import itertools
from collections.abc import Iterator, Sequence

from ipycudaguard.report import (
    Dataset,
    Frame,
    Hint,
    Offender,
    Origin,
    Report,
    SourceLine,
    origins,
    wording,
)
from ipycudaguard.report.markdown import render_markdown
from ipycudaguard.views import values
from ipycudaguard.views.markup import (
    ROOT_CLASSES,
    Content,
    Markup,
    code,
    join,
    prose,
    styled,
    table,
    tag,
    text,
    verbatim,
)

VALUES = "Values"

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


def render_html(report: Report, commands: str = "", marker: str = "") -> str:
    """The report with nothing left to a kernel or a script, so it reads in any saved notebook.

    `commands` stands in for the buttons, and `marker` is a class by which `hiding` finds the page.
    """
    replayed = tag("div.cg-replayed", _findings(report.replayed)) if report.replayed else None
    end = tag("div.cg-section", text(commands, "cg-commands") if commands else None, footer(report))
    classes = f"{ROOT_CLASSES} cg-report cg-static {marker}".strip()
    return styled(tag("div", _findings(report), replayed, end, **{"class": classes}))


def hiding(marker: str) -> Markup:
    return tag("style", f".{marker} {{ display: none !important; }}")


def _findings(report: Report) -> Iterator[Content]:
    yield head(report, live=False)
    for title, body in panes(report, live=False):
        examples = _examples(report.offender) if title == VALUES and report.offender else None
        yield tag("div.cg-section", tag("div.cg-title", tag("b", title)), body, examples)


def render_notice(notice: str) -> str:
    return styled(tag("div", paragraphs(notice), **{"class": f"{ROOT_CLASSES} cg-notice"}))


def paragraphs(notice: str) -> Markup:
    blocks: list[Markup] = []
    for paragraph in notice.strip().split("\n\n"):
        for listed, run in itertools.groupby(paragraph.split("\n"), lambda x: x.startswith("- ")):
            if listed:
                blocks.append(tag("ul.cg-list", (tag("li", prose(line[2:])) for line in run)))
            else:
                blocks.append(text("\n".join(run)))
    return join(blocks)


def head(report: Report, live: bool = True) -> Markup:
    """What comes first: the headline, the user's line, its origins, the hints and the notes."""
    verdict, context = wording.verdict(report), wording.context(report)
    lines, message = wording.source_lines(report), wording.message(report)
    return join(
        tag("div.cg-verdict", verdict) if verdict else None,
        tag("div.cg-headline", tag("b", prose(report.headline)), role="heading", aria_level="4"),
        text(context, "cg-quiet") if context else None,
        tag("div.cg-source", map(_source_line, lines)) if lines else None,
        (_origins(*group, live) for group in origins.groups(report)),
        verbatim(message) if message else None,
        text(wording.dataset_summary(report.dataset), "cg-note") if report.dataset else None,
        map(_hint, report.hints),
        (text(note, "cg-note") for note in report.notes),
    )


def panes(report: Report, live: bool = True) -> Iterator[tuple[str, Markup]]:
    """The facts, as (title, body). The body under `VALUES` leaves the examples to the caller."""
    if report.trace:
        yield f"Trace ({len(report.trace)})", _trace(report)
    if report.memory:
        from ipycudaguard.views import memory_view

        yield memory_view.pane(report.memory)
    if report.dataset and (report.dataset.histogram or report.dataset.errors):
        yield "Dataset", _dataset(report.dataset)
    if report.offender:
        yield VALUES, values.summary(report.offender)
    if report.tensors:
        title = f"{wording.operands_title(report.tensors)} ({len(report.tensors)})"
        yield title, table(wording.operand_table(report.tensors))
    if report.stack:
        yield f"Stack ({len(report.stack)})", _stack(report.stack, live)
    if report.native_stack:
        frames = verbatim("\n".join(report.native_stack))
        yield f"Native stack ({len(report.native_stack)})", frames
    if report.asserts or report.log.strip():
        yield wording.log_title(report), _log(report)


def footer(report: Report) -> Markup:
    return text(wording.outcome(report), "cg-quiet")


def copy_button(report: Report) -> Markup:
    markdown = render_markdown(report)
    label = "Copy as Markdown"
    return tag("button.cg-button.cg-copy", label, type="button", value=markdown, onclick=_COPY)


def _source_line(line: SourceLine) -> Markup:
    shown: Content = line.text
    if line.span:
        start, end = line.span
        shown = [line.text[:start], tag("b.cg-span", line.text[start:end]), line.text[end:]]
    return tag("pre.cg-line", tag("span.cg-number", f"{line.number:>3}  "), tag("span", shown))


def _origins(title: str, found: list[Origin], live: bool) -> Markup:
    """Our extension takes a press on a row to its cell. It finds the origin by the row's place."""

    def row(origin: Origin) -> Markup:
        is_link, remarks = origin.cell is not None, origins.remarks(origin)
        return tag(
            "div.cg-origin" + ".cg-in-cell" * is_link,
            tag("span.cg-origin-place", origins.place(origin), " ", title=origin.frame.file),
            tag("span", code(origin.frame.source), remarks and [" ", _remarks(remarks)]),
            tabindex="0" if live and is_link else None,
        )

    return tag("div.cg-note", text(title), tag("div.cg-origins", map(row, found)))


def _remarks(said: str) -> Markup:
    return tag("span.cg-quiet.cg-remarks", "← ", prose(said))


def _hint(hint: Hint) -> Markup:
    fix: Content = None
    if hint.fix and "\n" in hint.fix:
        fix = [tag("div", tag("b", "Try:")), verbatim(hint.fix)]
    elif hint.fix:
        fix = tag("div", tag("b", "Try: "), tag("code.cg-code.cg-fix", hint.fix))
    return tag(
        "div.cg-hint", tag("div.cg-text", tag("b", "Likely cause: "), prose(hint.cause)), fix
    )


def _examples(offender: Offender) -> Content:
    if not offender.examples:
        return None
    listed = text(f"Bad values: {wording.positions(offender)}.", "cg-quiet")
    return [
        text(wording.example_caption(offender, 0), "cg-note"),
        values.window(offender.examples[0]),
        listed if offender.bad_count > 1 else None,
    ]


def _dataset(found: Dataset) -> Markup:
    listed = len(found.rows) + len(found.errors)
    left_out = found.bad_count + found.error_count - listed
    return join(
        values.plot(found.histogram, found.valid) if found.histogram else None,
        tag("div.cg-note", table(wording.row_table(found))) if listed else None,
        text(f"{left_out:,} more rows are not listed.", "cg-quiet") if left_out else None,
        ([text(title, "cg-note"), verbatim(lines)] for title, lines in wording.dataset_code(found)),
    )


def _frame(frame: Frame) -> Markup:
    place = tag("div.cg-quiet", wording.frame_place(frame), title=frame.file)
    return tag("div.cg-frame", place, tag("div.cg-indented", code(frame.source.strip())))


def _stack(stack: Sequence[Frame], live: bool) -> Markup:
    def run(user: bool, frames: list[Frame]) -> Content:
        label = wording.fold_label(frames)
        if user:
            return map(_frame, frames)
        if not live:  # A sanitizer would show the tags of a fold as text.
            return tag("div.cg-frame.cg-quiet", f"… {label}")
        return tag("details.cg-fold", tag("summary", label), map(_frame, frames))

    return tag("div.cg-stack", itertools.starmap(run, wording.frame_runs(stack)))


def _trace(report: Report) -> Markup:
    steps = []
    for step in report.trace:
        facts = text(wording.step_facts(step), "cg-quiet")
        frame = _frame(step.frame) if step.frame else None
        steps.append(tag("li.cg-step", text(step.text), facts, frame))
    return tag("ol.cg-trace", steps)


def _log(report: Report) -> Markup:
    asserts = []
    for failed in report.asserts:
        condition = tag("div", tag("b.cg-bad", f"{failed.count} × "), code(failed.condition))
        meaning = text(failed.meaning) if failed.meaning else None
        where = tag("div.cg-quiet", ", in ".join(filter(None, [failed.file, failed.function])))
        asserts.append(tag("div.cg-step", condition, meaning, where))
    return join(asserts, verbatim(report.log) if report.log.strip() else None)
