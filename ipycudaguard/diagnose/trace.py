"""Watches every op of a replay, to say where a bad value came from."""

from __future__ import annotations

import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ipycudaguard.compat import inspection, pytorch
from ipycudaguard.diagnose import checker, editor, frames, user_tensor, values
from ipycudaguard.diagnose.context import MOST_OPERANDS, add_context, operand
from ipycudaguard.diagnose.health import fatal_error
from ipycudaguard.diagnose.launch_report import FaultContext
from ipycudaguard.diagnose.line_values import line_values
from ipycudaguard.diagnose.lineage import MOST_OPS, Input, Lineage, Node, Site, layout_of
from ipycudaguard.diagnose.names import Names
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.report import Hint, Number, Report, Step
from ipycudaguard.report.messages import REPLAY_TRACE, drop_fix, hint, note
from ipycudaguard.rules.requirement import Requirement
from ipycudaguard.rules.rule import INDEX_TYPES
from ipycudaguard.rules.wrapping import unchecked

# These say less than the op that a trace has found.
_VAGUE = ("nan", "nan-cast", "too-few-classes")
_UNINITIALISED = ("empty", "new_empty", "resize")
_OVERWRITES = frozenset({"copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_"})
_DEVIATIONS = ("std", "var", "std_mean", "var_mean")


@contextmanager
def tracing(
    scope: Scope, stop_before: int | None = None, running: Callable[[int], object] = int
) -> Iterator[Trace]:
    """Trace the block. `stop_before` is the `failed_launch` of an earlier run of the same code.

    `running` is told each op's ordinal before it runs, and -1 after it, in case it crashes.
    """
    trace = Trace(scope, stop_before, running)
    checker.observers.append(trace.observe)
    try:
        with inspection.intercepting_ops(trace.launch):
            yield trace
    except Exception as error:
        trace.recall(error)
        raise
    finally:
        checker.observers.remove(trace.observe)


class Trace:
    """`failed_launch` is the ordinal of the op that killed the context, if one did."""

    def __init__(
        self, scope: Scope, stop_before: int | None, running: Callable[[int], object]
    ) -> None:
        self.failed_launch: int | None = None
        self._scope, self._stop_before, self._running = scope, stop_before, running
        self._ordinals = itertools.count()
        self._lineage = Lineage()
        self._forward_sites: OrderedDict[int, Site] = OrderedDict()
        self._fault: tuple[type[checker.StoppedLaunch], list[Step]] | None = None
        self._recalled: dict[str, list[Number] | None] = {}
        with unchecked():
            for named in Names([], scope).instances(Tensor):
                tensor = named.value
                if values.has_values(tensor) and not self._lineage.maker(tensor):
                    node = Node(None, values.extent(tensor), tensor.dtype, layout_of(tensor))
                    node.variable = named.name
                    self._lineage.record(tensor, node)

    def annotate(self, report: Report) -> None:
        if self._fault and self._fault[0].written is report:
            report.trace = self._fault[1]
        for tensor in report.tensors if report.kind == "device" else ():
            tensor.seen = tensor.seen or self._recalled.get(tensor.name)
        better = from_trace(report, report.trace[0]) if report.trace else None
        if better and all(found.name in _VAGUE for found in report.hints):
            report.hints = [better]
        drop_fix(report, REPLAY_TRACE)

    def observe(self, error: checker.StoppedLaunch, context: FaultContext) -> None:
        with unchecked():
            steps = self._lineage.steps(context.fault.requirement)
        number = context.sequence_nr
        forward = None if number is None else self._forward_sites.get(number)
        if forward:
            text = f"The forward pass made `{context.backward}` here."
            steps.append(Step(text, frame=forward.frame()))
        site = self._site()
        text = f"`{context.fault.op}` was stopped before it read the value."
        in_backward = context.backward and not (site and site.function.endswith("backward"))
        place = frames.cell_frame(context.stack, self._scope) if in_backward or not site else None
        frame = place.frame() if place else site.frame() if site else None
        self._fault = type(error), [*steps, Step(text, context.fault.op, frame)]

    def recall(self, error: Exception) -> None:
        """Keep the last known ranges of the failed line's tensors.

        Triton and pybind11 kernels bypass the dispatcher, so no rerun can stop just before them.
        """
        with unchecked():
            stack = frames.places(frames.of_traceback(error.__traceback__), self._scope)
            for used in line_values(stack, self._scope, Names(stack, self._scope), True):
                self._recalled[used.label] = values.seen(self._lineage.recorded_extent(used.value))

    def launch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, schema = func.overloadpacket.__name__, pytorch.schema_arguments(func)
        if schema is None:
            return func(*args, **kwargs)
        given = dict(zip((a.name for a in schema), args, strict=False)) | kwargs
        written = [a.name for a in schema if a.alias_info and a.alias_info.is_write]
        site = self._site()
        operands = [(key, t) for key, value in given.items() for t in _tensors(value)]
        self._note_forward(site, operands)
        with unchecked():
            device = next((tensor.device for _, tensor in operands if tensor.is_cuda), None)
            ordinal = next(self._ordinals)
            if ordinal == self._stop_before:
                raise checker.error_for(self._report_before(func, operands), (RuntimeError,))
            # Reading the operands also waits, so an earlier failure is not blamed on this op.
            unread = {key for key in written if key in kwargs or name in _OVERWRITES}
            views = func.is_view and name not in ("to", "reshape", "contiguous", "flatten")
            read = [] if views else [(key, t) for key, t in operands if key not in unread]
            inputs = [(t, self._input(key, t)) for key, t in read]
        try:
            self._running(ordinal)
            result = func(*args, **kwargs)
            with unchecked():
                if device and not views:
                    torch.cuda.synchronize(device)
                self._record(name, given, written, result, inputs, site)
        except RuntimeError:
            if self.failed_launch is None and fatal_error(wait=True):
                self.failed_launch = ordinal
            raise
        finally:
            self._running(-1)
        return result

    def _note_forward(self, site: Site | None, operands: list[tuple[str, Tensor]]) -> None:
        """Autograd numbers a node just before it calls the op, or a Function's `forward`."""
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in operands)):
            caller = _caller_of_apply()
            site = self._site(caller) if caller else None
        if site:
            self._forward_sites.setdefault(inspection.latest_node_number(), site)
            if len(self._forward_sites) > MOST_OPS:
                self._forward_sites.popitem(last=False)

    def _input(self, argument: str, tensor: Tensor) -> Input:
        maker = self._lineage.maker(tensor)
        blank = maker is not None and (maker.op or "").startswith(_UNINITIALISED)
        return Input(argument, None if blank else values.extent(tensor), maker)

    def _record(
        self,
        name: str,
        given: dict[str, Any],
        written: list[str],
        result: Any,
        inputs: list[tuple[Tensor, Input]],
        site: Site | None,
    ) -> None:
        running = pytorch.running_node()
        backward = False
        if running is not None and not (site and site.function.endswith("backward")):
            forward = self._forward_sites.get(running[1])
            site, backward = forward or site, forward is not None
        changed = [tensor for key in written for tensor in _tensors(given.get(key))]
        unknown = (t for t in _tensors(result) if not self._lineage.maker(t))
        made = [t for t in unknown if not _aliases(t, given)]
        outputs = _tensors(result) if name == "lift_fresh" else changed + made
        for place, tensor in enumerate(outputs):
            recorded = name == "lift_fresh" and self._lineage.maker(tensor)
            if recorded or not values.has_values(tensor):
                continue
            own = inputs
            if name.startswith(("_foreach_", "_fused_")):  # parallel lists: one item of each
                lists = (v for v in given.values() if isinstance(v, (list, tuple)) and v)
                peers = {id(v[place % len(v)]) for v in lists}
                own = [pair for pair in inputs if id(pair[0]) in peers]
            links = [link for _, link in own]
            extent = None if name.startswith(_UNINITIALISED) else values.extent(tensor)
            earlier = self._lineage.maker(tensor)
            if earlier and tensor.nbytes < tensor.untyped_storage().nbytes():
                links.append(Input("self", earlier.extent, earlier))  # the part left as it was
                extent = values.union(extent, earlier.extent)
            layout = layout_of(tensor) if not earlier or len(links) == len(own) else ()
            node = Node(name, extent, tensor.dtype, layout, site, backward, inputs=tuple(links))
            self._lineage.record(tensor, node)

    def _site(self, frame: FrameType | None = None) -> Site | None:
        inner, cell_line = None, None
        frame = frame or sys._getframe()
        while frame is not None and cell_line is None:
            file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
            if inner is None and not (frames.is_ours(file) or module.partition(".")[0] == "torch"):
                inner = frame
            if file == self._scope.filename:
                cell_line = frame.f_lineno
            frame = frame.f_back
        if inner is None:
            return None
        code, user = inner.f_code, frames.is_users(inner, self._scope)
        return Site(code.co_filename, inner.f_lineno or 0, code.co_qualname, user, cell_line)

    def _report_before(self, func: Any, operands: list[tuple[str, Tensor]]) -> Report:
        op = str(func.overloadpacket).removeprefix("aten.")
        report = Report("device", f"`{op}` failed on the GPU", op=op, gpu="usable")
        report.device = next(
            (str(tensor.device) for _, tensor in operands if tensor.is_cuda), "cpu"
        )
        report.notes.append(note("stopped-before-launch"))
        names = add_context(
            report, editor.renumbered(checker.current_stack(self._scope)), self._scope
        )
        operands = operands[:MOST_OPERANDS]
        for argument, tensor in operands:
            held = user_tensor.find(tensor, tensor, names)
            report.tensors.append(operand(held.name if held else argument, tensor))
            report.tensors[-1].seen = values.seen(values.extent(tensor))
        self._suspect(report, [tensor for _, tensor in operands])
        site = self._site()
        report.trace.append(Step(f"`{op}` was next.", op, site.frame() if site else None))
        return report

    def _suspect(self, report: Report, tensors: list[Tensor]) -> None:
        """Point out an operand with NaN, or integers that could index no other operand."""
        pairs = list(zip(report.tensors, tensors, strict=True))
        for found, tensor in pairs:
            if "nan" in (found.seen or ()):
                report.hints.append(hint("nan-operand", name=found.name))
                report.trace = self._lineage.steps(Requirement(found.name, tensor, None, None, ""))
                return
        for found, tensor in pairs:
            sizes = [(n, o.name) for o, t in pairs if t is not tensor for n in t.shape[:1]]
            extent = values.extent(tensor) if tensor.dtype in INDEX_TYPES else None
            if not extent or not sizes or (extent[0] >= 0 and extent[1] < max(sizes)[0]):
                continue
            size, table = max(sizes)
            facts = {"low": extent[0], "high": extent[1], "size": size, "last": size - 1}
            report.hints.append(hint("index-range", None, name=found.name, table=table, **facts))
            report.trace = self._lineage.steps(Requirement(found.name, tensor, 0, size - 1, ""))
            return


def _caller_of_apply() -> FrameType | None:
    """The frame that applied the custom Function whose `forward` is running, if one is."""
    if not inspection.in_function_apply():
        return None
    for frame, _, _ in reversed(frames.of_thread(sys._getframe())):
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] != ("self",):
            return frame.f_back
    return None


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _aliases(tensor: Tensor, given: dict[str, Any]) -> bool:
    others = (other for value in given.values() for other in _tensors(value))
    storages = (other.untyped_storage() for other in others if values.has_values(other))
    return values.has_values(tensor) and any(s is tensor.untyped_storage() for s in storages)


def from_trace(report: Report, origin: Step) -> Hint | None:
    """What the op that first made the bad value says about the cause."""
    op, line = (origin.op or "").strip("_"), origin.frame.source if origin.frame else ""
    if op.startswith("upsample_") and "nearest" not in op and report.kind == "index":
        return hint("smooth-mask/traced", op=op)
    if not op or op == "lift_fresh" or not {"nan", "inf", "-inf"} & set(origin.seen or ()):
        return None
    code = "nan-origin/deviation" if op in _DEVIATIONS else "nan-origin"
    return hint(code, op=op, line=line.replace("`", "'"), made=origin.text)
