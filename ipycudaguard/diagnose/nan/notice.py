"""Notices, unasked, that a cell's optimizer has left NaN in its parameters."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ipycudaguard.diagnose import health
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.introspection import attributes
from ipycudaguard.report.messages import note
from ipycudaguard.rules.wrapping import unchecked


class SteppedOptimizers:
    """They are kept by their ids, since hashing one could run the user's code."""

    def __init__(self) -> None:
        self._stepped = weakref.WeakValueDictionary[int, Any]()
        self._told = weakref.WeakValueDictionary[int, Any]()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with register_optimizer_step_post_hook(self._after_step):
            yield

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._stepped[id(optimizer)] = optimizer

    def after_cell(self, namespace: dict[str, Any], may_wait: bool) -> str | None:
        """What to say, once for each optimizer. A cell that failed may have left the GPU stuck."""
        stepped, self._stepped = dict(self._stepped), weakref.WeakValueDictionary()
        if not stepped or health.fatal_error() or not (may_wait or health.is_idle()):
            return None
        from ipycudaguard.diagnose import values
        from ipycudaguard.diagnose.names import Names

        with unchecked():
            for key, optimizer in stepped.items():
                groups = attributes(optimizer).get("param_groups", ())
                bad = values.first_not_finite([w for group in groups for w in group["params"]])
                if bad is None:
                    self._told.pop(key, None)
                elif key not in self._told:
                    self._told[key] = optimizer
                    name = Names([], Scope(namespace, None)).of(bad)
                    return note("nan/noticed", name=f"`{name}`" if name else "A parameter")
        return None
