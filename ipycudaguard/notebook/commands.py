"""The commands of `%cudaguard`, and the status that it prints when it has none."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ipycudaguard.compat import probe
from ipycudaguard.diagnose import health
from ipycudaguard.diagnose.dataset import last_fault
from ipycudaguard.diagnose.memory import statistics
from ipycudaguard.kernel.options import Options
from ipycudaguard.notebook import memory
from ipycudaguard.notebook.reporter import Reporter
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.memory import size
from ipycudaguard.report.messages import note
from ipycudaguard.report.wording import count
from ipycudaguard.rules.counters import counters
from ipycudaguard.views.display import show_memory, show_notice, show_report

if TYPE_CHECKING:
    from ipycudaguard.session.session import Session


def perform(
    reporter: Reporter, asked: argparse.Namespace, switches: dict[str, str]
) -> BaseException | None:
    """Returns a replay's error. `switches` are the first rows of the status."""
    namespace, started = reporter.shell.user_ns, reporter.started
    match asked.command:
        case "scan" if last_fault.latest() is None:
            raise GuardRefused(note("nothing-to-scan-for"))
        case "scan":
            from ipycudaguard.diagnose.dataset import scan

            show_report(scan.scan(namespace, " ".join(asked.name) or None, asked.limit))
        case "memory":
            show_memory(memory.cards(namespace, started))
        case "free":
            show_notice(memory.free(reporter.shell, started, asked.force))
        case "stop":
            show_notice(started.stop() if started else note("no-worker"))
        case "keep":
            show_notice(reporter.session.keep(asked.force, asked.cell))
        case "replay" | "recover" | "restore":
            return _replay_or_recover(reporter.session, asked, reporter.defaults)
        case _:
            print(_status(switches, started))
    return None


def _replay_or_recover(
    session: Session, asked: argparse.Namespace, defaults: Options
) -> BaseException | None:
    from ipycudaguard.session import recovery, replay

    if asked.command == "replay":
        return replay.by_command(session, asked, defaults)
    if asked.command == "recover":
        show_notice(recovery.recover(session, asked.path, asked.new, defaults))
    else:
        show_notice(recovery.restore(session, asked.path))
    return None


def _status(switches: dict[str, str], session: Session | None) -> str:
    protection, *rows = switches.items()
    checks = (("" if n else "Checks", text) for n, text in enumerate(_checks()))
    rows = [protection, *checks, *rows, ("GPU", _gpu())]
    rows += [("Off", f"{feature} ({why})") for feature, why in probe.unavailable.items()]
    if session:
        from ipycudaguard.session import status

        rows += status.rows(session)
    else:
        rows.append(("Worker", "none; the next guarded cell starts one"))
    return "\n".join(f"{label:<11}{text}" for label, text in rows)


def _checks() -> Iterator[str]:
    """The kernel's own checks. A worker's are not counted."""
    yield f"{_launches(counters.checked)} checked in this kernel, {counters.stopped:,} stopped"
    yield (
        f"up to {counters.seconds:.3f} s in all, with {counters.waiting_seconds:.3f} s in "
        f"{counters.waits:,} wait{'s' * (counters.waits != 1)} for the GPU"
    )
    for reason, times in counters.stepped_aside.items():
        yield f"stepped aside for {_launches(times)}, because {reason}"
    if counters.unprotected_graphs:
        graphs = count(counters.unprotected_graphs, "compiled graph")
        yield f'not protected: {graphs} with CUDA graphs, as in `mode="reduce-overhead"`'
    for errors in counters.errors.values():
        off = "; its rule is now off" if errors.switched_off else ""
        yield (
            f"stepped aside for {_launches(errors.count)}, because the check of `{errors.op}` "
            f"failed ({errors.text}){off}"
        )
    if not (counters.stepped_aside or counters.errors or counters.unprotected_graphs):
        yield "no check had to step aside"


def _launches(number: int) -> str:
    return f"{number:,} launch{'es' * (number != 1)}"


def _gpu() -> str:
    if not (devices := health.devices()):
        return "the kernel has no CUDA context"
    if error := health.context_error():
        return f"the kernel's context is dead ({error}); see `%cudaguard recover`"
    cuda = sys.modules["torch"].cuda
    # Asking about a GPU that has no context would open one.
    device = cuda.current_device() if cuda.current_device() in devices else devices[0]
    free, total = cuda.mem_get_info(device)
    said = f"healthy: {cuda.get_device_name(device)}, {size(free)} of {size(total)} free"
    if not statistics.has_statistics():
        return said
    return f"{said}, {size(cuda.memory_allocated(device))} in the kernel's tensors"
