"""One run of cells in a worker, from the snapshot to the worker's answer. It commits nothing."""

from __future__ import annotations

import contextlib
import os
import time
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ipycudaguard.diagnose import crash
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.process.channel import Disconnected
from ipycudaguard.report import Report
from ipycudaguard.session import cells, health, room
from ipycudaguard.session.attendant import Attendant, Interrupts, Stop
from ipycudaguard.session.lending import Loan
from ipycudaguard.session.options import UNCHANGED, GuardRefused, Options
from ipycudaguard.session.originals import Originals, Shipment
from ipycudaguard.session.pool import Hand, Pool
from ipycudaguard.session.sharing import Sharing
from ipycudaguard.session.work import Work
from ipycudaguard.state import patches, reach, settings
from ipycudaguard.state.atlas import Atlas, specials
from ipycudaguard.state.replica import no_collection
from ipycudaguard.worker.messages import Bindings, Cell, Job, Mode, Outcome


@dataclass
class Plan:
    cells: list[Cell]
    options: Options
    mode: Mode = "run"
    # The random streams to start from, where they are not today's.
    random: dict[str, Any] = field(default_factory=dict)
    stop_before: int | None = None
    from_nothing: bool = False
    # A command and an environment to start the worker under.
    tool: tuple[list[str], dict[str, str]] | None = None
    # Told of each cell as it begins. Returns whether to show its output.
    announce: Callable[[int], bool] = lambda position: True


@dataclass
class Costs:
    """What a cell moved, by variable, and how long each part took."""

    sent: Counter[str] = field(default_factory=Counter)
    returned: Counter[str] = field(default_factory=Counter)
    variables: list[str] = field(default_factory=list)
    objects: int = 0
    seconds: dict[str, float] = field(default_factory=dict)


class Attempt:
    def __init__(
        self, shell: Any, pool: Pool, interrupts: Interrupts, plan: Plan, assigned: set[Any]
    ) -> None:
        self.shell, self.pool, self.plan, self._assigned = shell, pool, plan, assigned
        self.attendant = Attendant(shell, interrupts, plan.options.timeout)
        self.costs, self.outcome = Costs(), Outcome("fault")
        self.work: Work | None = None
        self.notes: list[str] = []
        # What became of the kernel's own objects, to be said however the attempt ends.
        self.casualties: list[str] = []
        # The random streams that the cell started from, and a digest of its variables.
        self.random: dict[str, Any] = {}
        self.state: int | None = None
        self._originals = Originals(Atlas(pool.watch, specials(shell)))
        self._shipment: Shipment | None = None
        self._sharing: Sharing | None = None
        self._loan: Loan | None = None
        self._position = 0
        self._clock = time.monotonic()

    def run(self) -> None:
        """Raises GuardRefused or KeyboardInterrupt if the cell did not start."""
        attendant, kills = self.attendant, room.oom_kills()
        hand = self._attach()
        healthy = False
        try:
            try:
                attendant.progress.step("starting the worker", patience=15)
                self.pool.watch.retake(self.pool.watch.stale())
                try:
                    hand.greet()
                except Disconnected:  # it, or the template, died while idle
                    self.pool.retire()
                    hand = self._attach()
                    hand.greet()
                self.notes += hand.comparison.upgrades()
                self.time("start")
                job = self._snapshot(hand)
            except GuardRefused:
                healthy = True
                raise
            except KeyboardInterrupt:
                healthy = hand.worker.process is None  # it can go on starting
                raise
            self.outcome = hand.worker.channel.call("run", job)
            healthy = self.outcome.reusable
        except (MemoryError, OSError) as error:
            raise GuardRefused(
                f"The kernel could not move the cell's variables ({error!r}). {UNCHANGED}\n"
                f"{room.INLINE}"
            ) from None
        except Stop as stop:
            self.outcome.report = crash.explain_timeout(
                str(stop), hand.worker.stacks(), self._scope
            )
        except Disconnected:
            self.outcome.report = self._explain_death(hand, room.oom_kills() > kills)
        finally:
            self._wind_up(hand, healthy)
        if self.outcome.ending == "unloaded":
            raise self._refusal(self.outcome.problem or "")
        if report := self.outcome.report:
            if report.kind != "crash":
                attendant.log.annotate(report)
            self._complete(report, hand)

    def time(self, part: str, until: float | None = None) -> None:
        now = until or time.monotonic()
        self.costs.seconds[part] = self.costs.seconds.get(part, 0) + now - self._clock
        self._clock = now

    @property
    def _scope(self) -> Scope:
        return Scope(self.shell.user_ns, self.plan.cells[self._position].filename)

    def _attach(self) -> Hand:
        hand, attendant = self.pool.acquire(self.plan.options, self.plan.tool), self.attendant
        worker = hand.worker
        worker.on_output, worker.on_tick = attendant.on_output, attendant.on_tick
        attendant.interrupt_worker, attendant.on_next_cell = worker.interrupt, self._next_cell
        worker.outbound.on_progress = attendant.progress.advance
        self._sharing = sharing = Sharing(
            self._originals, worker.outbound, worker.inbound, attendant.interrupts.raising
        )
        served = (
            "started",
            "next_cell",
            "finished",
            "moved",
            "show",
            "thread_fault",
            "ask",
            "magic",
        )
        worker.channel.server = types.SimpleNamespace(
            **{name: getattr(attendant, name) for name in served},
            advance=self._originals.advance,
            share=sharing.share,
            call=sharing.call,
            fetch=lambda name: self._fetch(hand, name),
        )
        return hand

    def _snapshot(self, hand: Hand) -> Job:
        plan, originals, progress = self.plan, self._originals, self.attendant.progress
        differing, patched = hand.comparison.libraries()
        options = cells.shell_options(self.shell)
        job = Job(plan.cells, plan.mode, plan.options.checks, options)
        job.stop_before, job.from_nothing = plan.stop_before, plan.from_nothing
        if plan.from_nothing:
            return job
        (cell,) = plan.cells
        if self.shell.ast_transformers:
            self.notes.append(f"The kernel's AST transformers do not apply here. {room.INLINE}")
        originals.atlas.differing = job.differing = differing
        self._shipment = shipment = Shipment(originals, hand.comparison)
        self.random = settings.capture(settings.RANDOM) | plan.random
        with self.attendant.interrupts.raising(), no_collection():
            progress.step("finding what the cell uses")
            shipment.assignments(self._assigned | patches.targets(cell.source))
            found = reach.mentions(cells.code_of(self.shell, cell))
            shipment.reach(found, but=reach.overwritten(cell.source))
            shipment.mark_variables()
            shipment.slots(patched)
            shipment.settings(self.random)
            shipment.finish()
            on_device = plan.mode != "cpu"
            room.check(originals, plan.options.lend or not on_device, hand.has_context)
            self.costs.sent = originals.sizes(originals.owners)
            total = self.costs.sent.total()
            progress.step("copying the variables", total)
            # What is lent must wait in the snapshot, to be refilled from it.
            send = originals.stow if plan.options.lend else originals.offer
            send(shipment.walk, shipment.parcel, hand.worker.outbound)
        self.costs.variables, self.costs.objects = list(originals.sent), len(shipment.walk.records)
        job.parcel, job.bindings = shipment.parcel, shipment.bindings
        if plan.options.lend and on_device:
            self._loan = Loan(originals, job.parcel.blobs, hand.worker.outbound)
            assert self._sharing
            self._sharing.lent = set(self._loan.blobs)
            self._loan.lend()
        progress.step("loading the variables in the worker", total)
        return job

    def _fetch(self, hand: Hand, name: str) -> tuple[Any, Bindings, set[Any]]:
        shipment = Shipment(self._originals, hand.comparison)
        shipment.variable(name)
        shipment.finish()
        self._originals.stow(shipment.walk, shipment.parcel, hand.worker.outbound)
        return shipment.parcel, shipment.bindings, self._originals.atlas.differing

    def _next_cell(self, position: int) -> bool:
        self._position = position
        return self.plan.announce(position)

    def _explain_death(self, hand: Hand, out_of_memory: bool) -> Report:
        attendant, template = self.attendant, self.pool.template
        hand.worker.await_death()
        born, dump = hand.worker.process is not None, hand.worker.crash_dump()
        status = self.pool.retire()
        if not born:
            said = template.log().strip()[-2000:] if template else ""
            self.pool.close()
            raise GuardRefused(f"The cell did not run: no worker could be started.\n{said}".strip())
        attendant.close()
        report = crash.explain_death(status or 0, dump, attendant.log, self._scope, out_of_memory)
        if status is None:
            report.headline = "The worker died. Its template had died too, so the cause is unknown"
        if attendant.began is None:
            report.notes.append("This happened while the variables were loading. No line ran.")
        elif attendant.ended is not None:
            report.notes.append("This happened after the last line, while its changes were packed.")
        return report

    def _wind_up(self, hand: Hand, healthy: bool) -> None:
        attendant, outcome, worker = self.attendant, self.outcome, hand.worker
        assert self._sharing
        if not healthy and self.pool.hand is hand:
            self.pool.retire()
        attendant.close()
        if attendant.began:
            self.time("send", attendant.began)
            self.time("run", attendant.ended)
        if self._loan and not self._loan.refill():
            self.pool.retire()  # its context takes room too
            if not self._loan.refill():
                self.casualties.append(self._loan.rescue())
                outcome.parcel = None
                outcome.problem = "the kernel's tensors could not return to the GPU"
        worker.outbound.clear()
        if self.pool.hand is not hand:  # a traceback may hold the ended worker for long
            worker.outbound.close()
            if not outcome.parcel:
                worker.inbound.close()
        worker.channel.server = None
        attendant.interrupt_worker, attendant.on_next_cell = lambda: None, lambda position: False
        worker.on_output, worker.on_tick = lambda stream, text: None, lambda: None
        worker.outbound.on_progress = lambda count: None
        hand.cells += attendant.began is not None
        hand.has_context |= outcome.used_cuda
        hand.modules.update(outcome.imports)
        if (
            self._shipment
            and attendant.began
            and (outcome.ending != "ok" or self.plan.mode != "run")
        ):
            self.state = self._shipment.digest()
        self.notes += self._originals.sentences() + outcome.notes
        self.notes += self._sharing.stale(outcome.parcel.updates if outcome.parcel else ())
        if (kept := self._sharing.not_rolled_back()) and outcome.report:
            names = ", ".join(f"`{name}`" for name in kept)
            outcome.report.notes.append(f"Not rolled back, since the kernel worked on it: {names}.")
        self._originals.atlas.on_own_module = lambda name: None  # or the shelf holds the snapshot
        if outcome.parcel:
            if cell := self._shipment and self.plan.cells[0]:
                outcome.imports += sorted(reach.mentions(cells.code_of(self.shell, cell)).imports)
            self.work = Work(self._originals, outcome, worker.inbound)
        else:
            self._originals.release()
        self._shipment = self._sharing = self._loan = None
        self.pool.watch.release_own()

    def replace_worker(self) -> None:
        """Start the next worker now, so that it is ready when the user has mended the cell."""
        if self.pool.hand is None and self.pool.template and not self.plan.tool:
            with contextlib.suppress(Disconnected, OSError):
                self.pool.acquire(self.plan.options).warm(health.has_context())

    def _complete(self, report: Report, hand: Hand) -> None:
        used = hand.has_context or report.kind == "device" or health.has_context()
        report.state, report.gpu = "rolled_back", "usable" if used else "unused"
        if health.context_error():  # by a proxy's call, or under MPS
            report.gpu = "lost"
        if report.kind == "device" and "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
            report.notes.append("Under MPS, a fault can reach the kernel and other clients too.")

    def _refusal(self, problem: str) -> GuardRefused:
        if "busy or unavailable" in problem:
            why = "The GPU admits one process at a time (exclusive mode), so it has no worker."
            return GuardRefused(f"The cell did not run. {why}\n{room.INLINE}")
        if "out of memory" in problem.lower() or "MemoryError" in problem:
            lend = "" if self.plan.options.lend else f"{room.LEND}\n"
            return GuardRefused(
                f"The cell did not run. The worker ran out of memory for its copy of "
                f"{room.size(self.costs.sent.total())} ({room.largest(self.costs.sent)}).\n"
                f"{lend}{room.INLINE}"
            )
        return GuardRefused(
            f"The cell did not run. The worker could not load its variables ({problem}).\n"
            f"{room.INLINE}"
        )
