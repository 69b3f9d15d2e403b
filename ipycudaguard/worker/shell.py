"""An IPython shell for the worker, whose displays, prompts and magics lead to the kernel's."""

import asyncio
import builtins
import getpass
import importlib
import linecache
import sys
import types
from collections.abc import Callable
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from ipycudaguard.compat import colab, cuda_start, python_for_worker
from ipycudaguard.diagnose import frames
from ipycudaguard.kernel.cells import Cell
from ipycudaguard.process.link import KernelLink
from ipycudaguard.protocol.to_kernel import (
    ClearOutput,
    Display,
    Output,
    Page,
    Prompt,
    Result,
    RunMagic,
    Show,
    Traceback,
)
from ipycudaguard.protocol.to_worker import ShellIdentity, ShellOptions
from ipycudaguard.report.messages import note

# These act on the kernel's shell, so they run there.
_KERNEL_MAGICS = frozenset(
    """aimport alias autoreload colors config hist history load load_ext reload_ext unload_ext
    xmode""".split()
)
_UNLOADS = ("reload_ext", "unload_ext")


class Main(types.ModuleType):
    """`__main__`. Unpickling asks it for classes that the cell never names."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and WorkerShell.initialized() and shell().fetch(name):
            return vars(self)[name]
        raise AttributeError(f"module '__main__' has no attribute {name!r}")


class _Publisher(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, source: Any = None, **options: Any) -> None:
        shell().emit(Display(data, metadata, options))

    def clear_output(self, wait: bool = False) -> None:
        shell().emit(ClearOutput(wait))


class _Results(DisplayHook):
    def __call__(self, result: Any = None) -> None:
        if result is not None:
            data, metadata = self.compute_format_data(result)
            shell().results.append(result)
            shell().emit(Result(data, metadata))


class WorkerShell(InteractiveShell):
    link: KernelLink
    # Takes a function and its arguments, and returns what the call gives in the kernel.
    call_in_kernel: Callable[..., Any]
    results: list[Any]
    # Output that waits for the end of the cell, or None while output is live.
    held: list[Output] | None = None
    # An error that a magic such as `%%capture` has shown and not passed on, with its callers.
    swallowed: tuple[BaseException, frames.Trail] | None = None
    # Whether to go on with the next statement after an error.
    goes_on: Callable[[BaseException], bool] | None = None
    _error: BaseException | None = None
    _depth = 0

    def configure(self, options: ShellOptions) -> None:
        """Behave as the kernel's shell does now."""
        cuda_start.settle_count()
        for trait, value in options.traits.items():
            if getattr(self, trait) != value:
                setattr(self, trait, value)
        self.InteractiveTB.set_mode(options.xmode)
        self.compile.flags = options.future_flags
        python_for_worker.cell_numbers(self).update(options.cell_numbers)
        self.display_formatter.active_types = options.formats  # type: ignore[union-attr]
        self.results, self.held = [], None

    def fetch(self, name: str) -> bool:
        """Bring a variable from the kernel. Between jobs there is none to bring."""
        return False

    def emit(self, output: Output) -> None:
        if self.held is not None:
            self.held.append(output)
        elif self.link.reachable:
            self.link.call(Show(output))

    def execute(self, cell: Cell) -> BaseException | None:
        """Run a cell as `run_cell` would, and return its exception."""
        lines = cell.source.splitlines(keepends=True)
        linecache.cache[cell.filename] = (len(cell.source), None, lines, cell.filename)
        self.execution_count, self._error, self.swallowed = cell.number, None, None
        requests = colab.requests_sent_by(lambda *args, **kw: self.call_in_kernel(*args, **kw))
        with self.builtin_trap, self.display_trap, requests:
            self.events.trigger("pre_execute")
            body = self.compile.ast_parse(cell.source, cell.filename).body  # type: ignore[attr-defined]
            running = self.run_ast_nodes(body, cell.filename, cell.interactivity, self.compile)
            if cell.awaits:
                self._run_with_loop(running)
            else:
                next(running.__await__(), None)
        error, self._error = self._error, None
        return error

    def finish(self) -> list[Output]:
        """Run the end-of-cell callbacks, such as matplotlib's, and return what they show."""
        self.held = []
        with self.builtin_trap:
            self.events.trigger("post_execute")
        held, self.held = self.held, None
        return held

    def _run_with_loop(self, running: Any) -> None:
        task = (loop := asyncio.new_event_loop()).create_task(running)
        try:
            loop.run_until_complete(task)
        except KeyboardInterrupt as interrupt:  # it came while the cell was waiting
            task.cancel()
            loop.run_until_complete(task)
            self._error = interrupt
        finally:
            loop.close()

    async def run_code(self, code_obj: Any, result: Any = None, *, async_: bool = False) -> bool:
        if self._depth:
            return bool(await super().run_code(code_obj, result, async_=async_))
        self._depth += 1
        try:
            with self.link.running():
                outcome = eval(code_obj, self.user_global_ns, self.user_ns)
                if async_:
                    await outcome
        except BaseException as error:
            self._error = None if self.goes_on and self.goes_on(error) else error
        finally:
            self._depth -= 1
        return self._error is not None

    def _update_code_co_name(self, code: types.CodeType) -> types.CodeType:
        """IPython 7 would rename `<module>` to `<cell line: 0>`, which a crash's stack shows."""
        return code

    def format_traceback(self, error: BaseException) -> list[str]:
        frames.hide_ours(error)
        if render := getattr(type(error), "_render_traceback_", None):
            return list(render(error))
        formatter = self.InteractiveTB
        return list(formatter.structured_traceback(type(error), error, error.__traceback__, 0))

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        from ipycudaguard.diagnose.checker import find_report  # torch must come after the shell

        is_fault = find_report(evalue)
        if not self.swallowed or (is_fault and not find_report(self.swallowed[0])):
            self.swallowed = evalue, frames.of_thread(sys._getframe(1))
        if not is_fault:
            self.emit(Traceback(etype.__name__, str(evalue), stb))

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name == "cudaguard" or (magic_name in _UNLOADS and "ipycudaguard" in line):
            raise UsageError(
                f"`%{magic_name}` cannot run inside a guarded cell. Give it its own cell."
            )
        foreign = magic_name in _KERNEL_MAGICS or not self.find_line_magic(magic_name)
        if foreign and hasattr(self, "link"):  # IPython 8 runs %colors as it starts
            return self.link.call(RunMagic(magic_name, self.var_expand(line, _stack_depth)))
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if not self.find_cell_magic(magic_name):
            raise UsageError(str(note("magic-missing", name=magic_name)))
        return super().run_cell_magic(magic_name, line, cell)

    def init_virtualenv(self) -> None:
        """IPython would put the packages of Jupyter's own environment ahead of the kernel's."""

    def enable_gui(self, gui: str | None = None) -> None:
        """The worker has no event loop to integrate."""

    def ask_exit(self) -> None:
        raise SystemExit


def shell() -> WorkerShell:
    found: WorkerShell = WorkerShell.instance()
    return found


def resemble(identity: ShellIdentity) -> None:
    """Look like the kernel's shell, which libraries examine at import to choose their output."""
    # Colab is known by the module of its shell's class.
    module, _, name = identity.class_name.rpartition(".")
    shell().__class__ = type(name, (WorkerShell,), {"__module__": module})
    shell().config.merge(Config({section: {} for section in identity.config_sections}))
    if identity.has_kernel:
        importlib.import_module("ipykernel.zmqshell")
        vars(shell())["kernel"] = types.SimpleNamespace(shell=shell())
        if module.startswith("google.colab"):
            vars(shell())["parent_header"] = colab.THIS_REQUEST


def create() -> None:
    made: WorkerShell = WorkerShell.instance(
        config=Config({"HistoryManager": {"enabled": False}}),
        user_module=Main("__main__"),
        displayhook_class=_Results,
        display_pub_class=_Publisher,
    )
    made.set_hook("show_in_pager", lambda _, data, **__: made.emit(Page(data)))
    builtins.input = lambda prompt="": made.link.call(Prompt(str(prompt), False))
    getpass.getpass = lambda prompt="Password: ", stream=None: made.link.call(Prompt(prompt, True))
    sys.modules["__mp_main__"] = made.user_module
