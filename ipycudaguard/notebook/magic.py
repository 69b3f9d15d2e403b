"""`%%cudaguard` and `%cudaguard`. Every kernel loads this, so the rest is imported on first use."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_args

from IPython.core.error import UsageError
from IPython.core.magic import cell_magic, line_magic, magics_class

from ipycudaguard.children.kernel import cell_inbox
from ipycudaguard.kernel.history import History, RunningCell, Source
from ipycudaguard.kernel.options import Options, ReplayMode
from ipycudaguard.log import only_logged
from ipycudaguard.notebook.settings import CudaGuardSettings
from ipycudaguard.notebook.switch import Switch
from ipycudaguard.notebook.tracker import CellTracker

if TYPE_CHECKING:
    from ipycudaguard.kernel.on_screen import OnScreen
    from ipycudaguard.notebook.faults import FaultHandler
    from ipycudaguard.notebook.reporter import Reporter

_CALL = "get_ipython().run_cell_magic('cudaguard'"
_ONE_SIGN = (
    "cudaguard: `%cudaguard` with one sign only shows the status, and the code below it runs as in "
    "any other cell. To guard the cell, type `%%cudaguard`, with two."
)
# By the value of `always`.
_GUARDED = {
    None: "only the cells that start with %%cudaguard",
    True: "every cell, inline",
    False: "every cell, in the worker",
}
_SPACED = re.compile(r"^([ \t]*%%?cudaguard)\xa0")
_AWAITS = re.compile(r"await\b|async\b")


@magics_class
class CudaGuard(CudaGuardSettings):
    """The magics, and the hooks that watch every cell."""

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.history = History(shell)
        # None, or whether `%cudaguard on` guards inline.
        self.always: bool | None = None
        self._pid = os.getpid()  # A forked child may be the first to use CUDA.
        self._reporter: Reporter | None = None
        self._faults: FaultHandler | None = None
        self._rest_of_cell = contextlib.ExitStack()
        self._tracker = CellTracker(shell, self.history)
        self._switch = Switch(lambda: self.faults)
        self._switch.set(self.protect)
        self.observe(self._on_switch, "protect")

    def _on_switch(self, change: Any) -> None:
        self.always = self.always if change.new else None
        self._rest_of_cell.close()
        self._switch.set(change.new)

    @cell_magic("cudaguard")  # type: ignore[arg-type]
    def guard_cell(self, line: str, cell: str) -> None:
        """Run the cell in a worker process, with blocking launches and checks.

        A bad index, a device-side assert or a native crash ends in a report. The kernel, its
        variables and its GPU go on as they were before the cell. Otherwise the cell acts as a
        plain one: its changes come back, also after an exception or one interrupt.

        ::

          %%cudaguard [--inline] [--no-checks] [--no-blocking] [--timeout SECONDS]
                      [--lend | --no-lend] [--save-every SECONDS] [--nan]

        --inline        Only check, in the kernel. Nothing is copied, and nothing is rolled back.
        --nan           Stop at the first NaN or infinite loss or gradient, before the optimizer's
                        step, and name the op that made it.
        --no-checks     Let the device assert.
        --no-blocking   For code that blocking launches hang (DataParallel, some NCCL).
        --timeout SECONDS
                        Stop the cell after this long. It rolls back, and `keep` adopts its work.
        --lend          Free the kernel's copies on the GPU while the worker runs. It moves their
                        addresses, which CUDA graphs and DLPack consumers do not survive.
        --no-lend       Refuse a cell whose copy does not fit, instead of lending unasked.
        --save-every SECONDS
                        Take a snapshot after a training step, at most this often. After an assert,
                        a crash or a kill, `%cudaguard keep` adopts the last one.

        `%config CudaGuard` lists the defaults. `%cudaguard?` covers replay and recovery.
        """
        entry = self.history.entry
        options, raw = self._options(line), entry.source.raw if entry else ""
        above = raw[: raw.rfind(cell.rstrip())] if cell.rstrip() in raw else "\n"
        source = Source("\n" * (above.count("\n") - 1) + f"%%cudaguard {line}\n{cell}")
        # Only another magic, or a call by hand, comes here. `before_cell` takes the other cells.
        result = types.SimpleNamespace(error_in_exec=None, error_before_exec=None)
        running = self._guard(source, options, result)
        if next(running.__await__(), StopIteration) is not StopIteration:
            running.close()
            raise UsageError("To use `await`, put `%%cudaguard --inline` on the cell's first line.")
        if result.error_in_exec is not None:
            from ipycudaguard.report.error import GuardRefused

            raise GuardRefused("The cell ended with the error above.")

    @line_magic("cudaguard")  # type: ignore[arg-type]
    def command(self, line: str) -> None:
        """Show the guard's status, or act on the last failed cell.

        ::

          %cudaguard                 What protection has done, the GPU's health, the worker.
          %cudaguard on [--worker]   Guard every cell, the CPU's ops too: inline, or in the worker.
          %cudaguard off             Check nothing but the cells that start with %%cudaguard.
          %cudaguard keep [CELL] [--force]
                                     Adopt the work of the last failed cell, or of that number.
          %cudaguard replay [CELL] [--trace | --nan | --cpu | --sanitizer]
                            [--yes] [--skip CELLS] [--keep-going]
                                     Rerun the last failed cell, or that number. On a dead CUDA
                                     context, rerun the kernel's history, after asking.
          %cudaguard scan [NAME] [--limit N]
                                     Find every bad row of the failed batch's dataset, or of NAME.
          %cudaguard memory          Who holds the GPU's memory now.
          %cudaguard free [--force]  Release the GPU memory that no variable of yours holds. With
                                     --force, a failed cell's work and what the worker keeps too.
          %cudaguard stop            End every process of ours, and give their memory back.
          %cudaguard recover [PATH] [--new]
                                     Save the variables that survive a dead context. An earlier file
                                     is renamed, or with --new the new one takes another name.
          %cudaguard restore [PATH]  Bring them back after the restart.

        In Jupyter, plain cells are protected: a CUDA launch with a bad index is stopped and
        explained. After `%cudaguard off`, `%config CudaGuard.protect = True` brings that back.
        `%%cudaguard?` is the manual for guarding one cell.
        """
        from ipycudaguard.notebook.arguments import line_parser

        asked = line_parser().read(line, self.command)
        if not asked.command and self.history.entry and self.history.entry.source.lacks_a_sign:
            print(_ONE_SIGN, file=sys.stderr)
        if asked.command == "on":
            if asked.worker:
                _ = self.reporter.session  # This refuses where there can be no worker.
            self.protect, self.always = True, not asked.worker
            if self.always and "torch" in sys.modules and (cell := self.history.cell):
                from ipycudaguard.notebook.inline import checking_rest

                cell.cleanup.callback(self._rest_of_cell.close)
                self._rest_of_cell.enter_context(checking_rest(self.shell))
            print(f"cudaguard is on. It checks {_GUARDED[self.always]}, on the CPU too.")
        elif asked.command == "off":
            self.protect = False
            print(f"cudaguard is off. It checks {_GUARDED[None]}.")
        else:
            from ipycudaguard.notebook.commands import perform

            switches = {"Protection": self._switch.describe(), "Guard": _GUARDED[self.always]}
            _raise(lambda: perform(self.reporter, asked, switches))

    def misplaced(self, line: str) -> None:
        """IPython takes `%%cudaguard` for a line magic if anything stands above it."""
        raise UsageError("`%%cudaguard` must be the cell's first line, even above any comment.")

    @property
    def reporter(self) -> Reporter:
        if self._reporter is None:
            from ipycudaguard.notebook.reporter import Reporter

            self._reporter = Reporter(self.shell, self.history, Options())
        self._reporter.defaults = self.default_options()
        return self._reporter

    @property
    def faults(self) -> FaultHandler:
        if self._faults is None:
            from ipycudaguard.notebook.faults import FaultHandler

            def show(report: Any, cell: RunningCell | None) -> None:
                self.reporter.fail_in_kernel(report, cell)

            self._faults = FaultHandler(self.shell, self.history, show, self._pid)
        return self._faults

    def before_cell(self, info: Any) -> None:
        with only_logged("The start of a cell"):
            is_first = self.shell.events.callbacks["pre_run_cell"][0] == self.before_cell
            if cell := self._tracker.begin(info, is_first):
                self._watch(cell)
                self._route(cell, counted=bool(info.store_history and self.shell.history_manager))
            self._switch.before_cell(is_nested=cell is None)
            if self.protect:
                cell_inbox.listen_to_forks()
            if cell:
                self.history.note_state(None, cell.entry)

    def _watch(self, cell: RunningCell) -> None:
        source = cell.entry.source
        if self._faults:
            self._faults.before_cell(source.raw)
        is_plain = self.protect and self.always is None and source.flags is None
        if is_plain and ("!" in source.raw or source.has_magic):
            from ipycudaguard.notebook import shell_commands

            cell.cleanup.enter_context(shell_commands.watching(source.raw, _show_notice))

    def _route(self, cell: RunningCell, counted: bool) -> None:
        """Decide whether the cell is a replay, a guarded one, or left to IPython."""
        entry, request = cell.entry, self._tracker.request("ipycudaguard")
        source = entry.source

        async def replay(result: Any) -> bool:
            session, shown = self.reporter.session, _on_screen(request, source.raw, entry.cell_id)
            from ipycudaguard.session.replay import by_button

            _raise(lambda: by_button(session, request, shown, self._flags(source)))
            return False

        async def guard(result: Any) -> bool:
            return await self._guard(source, self._flags(source), result)

        if request.get("replay") in get_args(ReplayMode):
            self._tracker.take_over(cell, replay)
            return
        if counted:
            self.history.entries.append(entry)
        is_always_guarded = self.always is not None and counted and not source.is_command
        if source.flags is not None or is_always_guarded:
            self._tracker.take_over(cell, guard)

    async def _guard(self, source: Source, options: Options, result: Any) -> bool:
        """Returns whether an inline cell has failed. A worker's error is raised."""
        if not options.inline:
            _raise(lambda: self.reporter.session.run(source, options))
            return False
        from ipycudaguard.notebook import inline  # This imports torch.

        return await inline.run(self.shell, self.history, self.faults, source, options, result)

    def after_cell(self, result: Any) -> None:
        if not (cell := self._tracker.ending(result)):
            return
        error = self._tracker.error_of(cell, result)
        with only_logged("The record of a cell's error"):
            cell.entry.finish(error, self.shell.user_ns)
            flags = cell.entry.source.flags
            cell.entry.was_checked = self.protect if flags is None else "no-checks" not in flags
            self.history.note_state(cell.entry, None)
        with only_logged("Showing the faults of threads and child processes"):
            if self._faults:
                self._faults.after_cell()
            # A subshell's cell shares the inbox, which is read when the last of them ends.
            if len(self.history.running) == 1:
                cell_inbox.close(lambda inbox: self.faults.show_childrens(inbox, cell, error))
        with only_logged("The end of a cell"):
            for remark in self._switch.new_remarks(cell.entry, self.shell.user_ns):
                _show_notice(remark)
            if self._reporter or (error is not None and _has_dead_context()):
                self.reporter.after_cell()
        self._tracker.forget(cell)

    def knows_failure(self) -> bool:
        """The Replay button asks this before it sends a cell, with the cell in the metadata."""
        from ipycudaguard.kernel.on_screen import find_run

        request = self._tracker.request("ipycudaguardFailure")
        shown = _on_screen(request, request["source"], request["cell_id"])
        typed = self.shell.history_manager.input_hist_raw
        return find_run(shown, self.history.entries, typed) is not None

    def allow_await(self, lines: list[str]) -> list[str]:
        """The shell gives a cell an event loop only if it sees an `await`, which a magic hides."""
        call = lines[0] if len(lines) == 1 and not self.history.cell else ""
        inline = call.startswith(_CALL) and (self.inline or "--inline" in call)
        return [*lines, "if False: await None\n"] if inline and _AWAITS.search(call) else lines

    def close(self) -> None:
        self.unobserve_all("protect")
        self._switch.set(False)
        if self._reporter and self._reporter.started:
            self._reporter.started.close()

    def _flags(self, source: Source) -> Options:
        if source.flags is None:
            return self.default_options()._replace(inline=bool(self.always))
        return self._options(self.shell.var_expand(source.flags))

    def _options(self, line: str) -> Options:
        from ipycudaguard.notebook.arguments import cell_options

        return cell_options(line, self.default_options(), self.guard_cell)


def _with_plain_space(lines: list[str]) -> list[str]:
    """IPython would take a non-breaking space, as web pages have them, for part of the name."""
    return [_SPACED.sub(r"\1 ", line) for line in lines]


def _raise(act: Callable[[], BaseException | None]) -> None:
    """Raise the error that `act` returns, or its refusal, with none of our frames beneath."""
    from ipycudaguard.report.error import GuardRefused

    try:
        error = act()
    except GuardRefused as refusal:
        error = refusal.with_traceback(None)
    if error is not None:
        raise error


def _show_notice(text: str) -> None:
    from ipycudaguard.views.display import show_notice

    show_notice(text)


def _has_dead_context() -> bool:
    if "torch.cuda" not in sys.modules:
        return False
    from ipycudaguard.diagnose import health

    return health.fatal_error() is not None


def _on_screen(request: dict[str, Any], raw: str, cell_id: str | None) -> OnScreen:
    from ipycudaguard.kernel.on_screen import OnScreen

    return OnScreen(cell_id, raw, request.get("number"), request.get("error"))


def load(shell: Any) -> None:
    guard = CudaGuard(shell)
    shell.register_magics(guard)
    shell.register_magic_function(guard.misplaced, "line", "%cudaguard")
    shell.input_transformers_cleanup.append(_with_plain_space)
    # `%reload_ext` unloads and loads in one cell, and must not end `%cudaguard on` in silence.
    cell, always, protect, entries = shell.meta.pop("ipycudaguard", (None, None, None, None))
    if cell == shell.execution_count:
        guard.protect, guard.always, guard.history.entries = protect, always, entries
    shell.input_transformers_post.append(guard.allow_await)
    shell.events.register("pre_run_cell", guard.before_cell)
    shell.events.register("post_run_cell", guard.after_cell)


def unload(shell: Any) -> None:
    guard = shell.magics_manager.registry.pop(CudaGuard.__name__)
    entries = guard.history.entries
    shell.meta["ipycudaguard"] = shell.execution_count, guard.always, guard.protect, entries
    shell.input_transformers_cleanup.remove(_with_plain_space)
    shell.input_transformers_post.remove(guard.allow_await)
    shell.events.unregister("pre_run_cell", guard.before_cell)
    shell.events.unregister("post_run_cell", guard.after_cell)
    for table in shell.magics_manager.magics.values():
        table.pop("cudaguard", None)
        table.pop("%cudaguard", None)
    shell.configurables.remove(guard)
    guard.close()
