"""Follows each cell from IPython's `pre_run_cell` to its `post_run_cell`. Every kernel loads this.

Those events do not come in pairs: `run_cell_async` sends only the first, an empty cell only the
second, and a subshell's cells send theirs in between. So they are matched, and never counted.
"""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from ipycudaguard.compat.ipython import running_cells
from ipycudaguard.compat.methods import wrapped_method
from ipycudaguard.kernel import cell_output
from ipycudaguard.kernel.history import Entry, History, RunningCell


class CellTracker:
    def __init__(self, shell: Any, history: History) -> None:
        self._shell, self._history = shell, history

    def request(self, key: str) -> dict[str, Any]:
        """What a front end has put under this key, in the metadata of its request."""
        found = (self._message().get("metadata") or {}).get(key)
        return found if isinstance(found, dict) else {}

    def begin(self, info: Any, is_first_callback: bool) -> RunningCell | None:
        """None for a cell that another one runs, as `%%capture` does, or a task that it awaits."""
        number, *outer = running_cells(self._shell)
        request, running = self._message().get("msg_id"), self._history.cell
        if running and (outer or (request and request == running.request)):
            return None
        if running:
            self.forget(running)
        cell_output.mark(self._shell, is_first_callback)
        cell_id = getattr(info, "cell_id", None) or self.request("colab").get("cell_id")
        cell = RunningCell(Entry(info.raw_cell, number, cell_id), info, request)
        self._history.running[cell.thread] = cell
        return cell

    def ending(self, result: Any) -> RunningCell | None:
        """The cell that this result ends. ipykernel has none for a cell that it has cancelled."""
        cell = self._history.cell
        return cell if cell and (result is None or result.info is cell.info) else None

    def error_of(self, cell: RunningCell, result: Any) -> BaseException | None:
        """`%%capture` and `%run` show an error, but do not pass it on."""
        shown = getattr(sys, "last_value", None)
        errors = [result.error_in_exec, result.error_before_exec] if result else []
        errors.append(None if id(shown) == cell.earlier_error else shown)
        for other in list(self._history.running.values()):
            other.earlier_error = id(shown)
        return next((error for error in errors if error is not None), None)

    def forget(self, cell: RunningCell) -> None:
        cell.cleanup.close()
        del self._history.running[cell.thread]

    def take_over(self, cell: RunningCell, run: Callable[[Any], Awaitable[bool]]) -> None:
        """Run this one cell ourselves, with its source and its history left as they are.

        `run` takes the cell's result, and returns whether the cell has failed and shown its error.
        """

        async def run_ast_nodes(usual: Any, *args: Any, **kwargs: Any) -> Any:
            if self._history.cell is not cell:
                return await usual(*args, **kwargs)
            cell.cleanup.close()
            try:
                return await run(kwargs["result"])
            except BaseException as error:
                kwargs["result"].error_in_exec = error
                self._shell.showtraceback(exception_only=isinstance(error, SystemExit))
                return True

        cell.cleanup.enter_context(wrapped_method(self._shell, "run_ast_nodes", run_ast_nodes))

    def _message(self) -> dict[str, Any]:
        kernel: Any = getattr(self._shell, "kernel", None)
        return kernel.get_parent() if hasattr(kernel, "get_parent") else {}
