"""Checks in the kernel itself: nothing is copied, and nothing is rolled back."""

import contextlib
from typing import Any

from ipycudaguard.children.environment import checking_children
from ipycudaguard.children.kernel import cell_inbox
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.diagnose.nan.watch import watching
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.kernel import cells
from ipycudaguard.kernel.history import History, Inline, Source
from ipycudaguard.kernel.options import Options
from ipycudaguard.notebook.faults import FaultHandler
from ipycudaguard.rules.wrapping import unprotected


def checking_rest(shell: Any) -> checking:
    """For the code below a `%cudaguard on`, which may compile what later cells run."""
    return checking(Scope(shell.user_ns, None))


async def run(
    shell: Any,
    history: History,
    faults: FaultHandler,
    source: Source,
    options: Options,
    result: Any,
) -> bool:
    """Stands in for the shell's `run_ast_nodes`, and like it returns whether the cell failed."""
    cell = cells.prepare(shell, source, history.number)
    tree = shell.transform_ast(shell.compile.ast_parse(cell.source, cell.filename))
    with contextlib.ExitStack() as stack:
        if running := history.cell:
            stack.callback(setattr, running, "inline", running.inline)
            running.inline = Inline(source, options, cell.filename)
        if options.checks:
            stack.enter_context(checking(Scope(shell.user_ns, cell.filename)))
            stack.enter_context(checking_children(cell_inbox.open()))
        else:
            stack.enter_context(unprotected())
        if options.nan:
            stack.enter_context(watching(Scope(shell.user_ns, cell.filename)))
        stack.enter_context(faults.showing_reports())
        nodes = tree.body, cell.filename, cell.interactivity, shell.compile, result
        return bool(await shell.run_ast_nodes(*nodes))
