"""The cells that have run, in the order that they ran."""

from typing import Any

from ipycudaguard.cell_files import FINISHED, RanCell
from ipycudaguard.compat.ipython import running_cells


def finished(shell: Any) -> list[RanCell]:
    """IPython's own history knows of no failures, so it only fills the gaps in our record."""
    recorded: list[RanCell] = shell.meta.get(FINISHED, list)()
    known, running = {cell.number for cell in recorded}, running_cells(shell)[-1]
    typed = shell.history_manager.input_hist_raw[:running] if shell.history_manager else []
    others = [RanCell(n, text) for n, text in enumerate(typed) if text and n not in known]
    return sorted([*others, *recorded], key=lambda cell: cell.number)
