"""Gives each compilation its pass. Nothing of the compiler is imported until one begins."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ipycudaguard.compat import pytorch
from ipycudaguard.rules.counters import counters
from ipycudaguard.rules.launch import Fault

# What turns a fault into its error, and whether the CPU's ops are checked too.
Active = Callable[[], tuple[Callable[[Fault], BaseException], bool] | None]


def armed(active: Active) -> AbstractContextManager[None]:
    def make_pass(graph: Any, is_captured: bool) -> Any:
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        on_gpu = any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)
        if not (now := active()) or not (on_gpu or now[1]):
            return None
        if is_captured and on_gpu:
            # A replay returns before any flag could be read, and would hand out clamped results.
            counters.unprotected_graphs += 1
            return None
        from ipycudaguard.rules.compiled import graph_pass, verdict

        verdict.active = active
        counters.protected_graphs += 1
        return graph_pass.IndexGuard(verdict.remember_traces(graph), with_cpu=now[1])

    def guarded(backend: Any, graph: Any) -> Any:
        from ipycudaguard.compat.inductor import with_pass

        return with_pass(backend, graph, make_pass)

    return pytorch.around_compiling(guarded)


def forget_protected_code() -> None:
    """Have `torch.compile` compile again, since the code that it has holds our checks."""
    if counters.protected_graphs:
        counters.protected_graphs = 0
        torch.compiler.reset()
