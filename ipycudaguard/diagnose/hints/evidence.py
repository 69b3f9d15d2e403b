"""What hints may look at."""

import ast
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module

from ipycudaguard.compat import bare
from ipycudaguard.diagnose import syntax, values
from ipycudaguard.diagnose.frames import FrameCopy
from ipycudaguard.diagnose.names import Names, members, modules_on, submodules
from ipycudaguard.diagnose.origins import live
from ipycudaguard.diagnose.origins.program import Ref
from ipycudaguard.diagnose.origins.ranking import Slice
from ipycudaguard.installed import is_installed
from ipycudaguard.introspection import (
    MISSING,
    attributes,
    bases_of,
    class_member,
    defining_module,
    is_a,
    is_exactly,
    name_of,
)
from ipycudaguard.report import Dataset, Number, Report
from ipycudaguard.rules.launch import Fault
from ipycudaguard.rules.requirement import Requirement, chunks

_CAST_NAN = (-(2**63), -(2**31))  # what NaN becomes as an integer on x86
_MOST_COLUMNS = 200
_MOST_VALUES = 1 << 22


def is_from_library(value: object) -> bool:
    """Whether all of the value's methods are an installed library's, so that they may be called."""
    return all(map(_is_installed_class, bases_of(type(value))[:-1]))


def _is_installed_class(cls: type) -> bool:
    # A class that is made at run time may name a library as its module, but is not found there.
    module = attributes(sys.modules.get(defining_module(cls)))
    file = module.get("__file__")
    return module.get(name_of(cls)) is cls and type(file) is str and is_installed(file)


def _is_whole(column: Any) -> bool:
    is_known = is_a(column.dtype, np.dtype) or is_from_library(column.dtype)
    return is_known and column.dtype.kind in "iu"


def is_transformer(module: Module) -> bool:
    return class_member(module, "resize_token_embeddings") is not MISSING


@dataclass
class Evidence:
    report: Report
    fault: Fault
    requirement: Requirement  # with the tensor as the user holds it
    names: Names
    stack: list[FrameCopy]
    backward: str | None
    origins: Slice | None = None  # that of the bad value

    @property
    def name(self) -> str:
        """Code for the offending tensor."""
        offender = self.report.offender
        argument = self.requirement.argument.partition("[")[0].replace("self", "input")
        return (offender and offender.name) or argument

    @property
    def size(self) -> int:
        return self.requirement.size

    @property
    def seen(self) -> tuple[Any, Any]:
        """The least and greatest value, which are zeros where there is no such number."""
        offender = self.report.offender
        low, high = (offender and offender.seen) or (0, 0)
        return (0, 0) if isinstance(low, str) or isinstance(high, str) else (low, high)

    @property
    def bad_values(self) -> list[Number]:
        offender = self.report.offender
        return offender.histogram.bad_values if offender and offender.histogram else []

    @property
    def dataset(self) -> Dataset | None:
        """What was read of the dataset beyond this batch, if the op got those very values."""
        found = self.report.dataset
        return found if found and found.basis != "batch" and not found.shift else None

    @property
    def indexes(self) -> bool:
        return self.requirement.role in ("row", "class", "index") and bool(self.bad_values)

    @property
    def has_cast_nan(self) -> bool:
        return self.indexes and any(value in _CAST_NAN for value in self.bad_values)

    @cached_property
    def sample(self) -> np.ndarray:
        """The tensor's values, or the first chunk of them."""
        return np.atleast_1d(values.on_host(next(chunks(self.requirement.tensor))))

    @property
    def is_sample(self) -> bool:
        """Whether `sample` lacks some of the tensor's values."""
        return self.sample.size < self.requirement.tensor.numel()

    @cached_property
    def making(self) -> list[tuple[FrameCopy, ast.AST]]:
        """The user's code that leads to the fault, innermost frame first."""
        own = (place for place in reversed(self.stack) if place.user)
        parts = ((place, part) for place in own for part in syntax.leading_to(place))
        return [(place, node) for place, part in parts for node in ast.walk(part)]

    @cached_property
    def used(self) -> np.ndarray:
        """The sample, flat, without the values that the kernel skips."""
        keep = self.sample != self.requirement.exempt
        if self.requirement.only is not None:
            keep &= next(chunks(self.requirement.only)).cpu().numpy().reshape(keep.shape)
        return np.asarray(self.sample[keep])

    @cached_property
    def modules(self) -> list[Module]:
        return modules_on(self.stack)

    @property
    def layer(self) -> str:
        """The last part of the name of the module that owns the table."""
        for parent in self.modules:
            for name, child in members(parent, "_modules").items():
                if self._is_table_of(child):
                    return name.lower()
        return (self.report.module or "").rpartition(".")[2].lower()

    @cached_property
    def language_model(self) -> Module | None:
        """The outermost running Hugging Face model whose vocabulary this fault is about."""
        running = [module for module in reversed(self.modules) if is_transformer(module)]
        for module in running:
            # A model of the user's is not asked, but the library's model inside it may be.
            if all(map(is_from_library, filter(is_transformer, submodules(module)))):
                try:
                    layer = module.get_input_embeddings()  # type: ignore[operator]
                except (AttributeError, NotImplementedError):
                    continue
                return running[0] if self._is_table_of(layer) else None
        return None

    def _is_table_of(self, layer: Any) -> bool:
        return members(layer, "_parameters").get("weight", MISSING) is self.requirement.table

    def numbers(self) -> Iterator[tuple[Ref, float]]:
        """The expressions in the bad value's slice that were plain numbers, nearest first."""
        for ref, held in self.origins.values() if self.origins else ():
            if (number := live.number(held)) is not None:
                yield ref, number

    def source_column(self) -> tuple[str, np.ndarray] | None:
        """A larger column in the bad value's slice that has the batch's values, and its own."""
        batch, known = np.unique(self.used), self.origins.values() if self.origins else []
        named = {name: held for _, held in known if (name := self.names.shortest(held))}
        columns = (pair for name, held in named.items() for pair in _columns(name, held))
        for name, column in itertools.islice(columns, _MOST_COLUMNS):
            # A table with more axes than the batch may hold other fields beside this one.
            if column.ndim > self.sample.ndim:
                continue
            if self.used.size < column.size <= _MOST_VALUES and column.dtype.kind in "iu":
                distinct = np.unique(column[column != self.requirement.exempt])
                if np.isin(batch, distinct).all() and distinct[-1] == batch[-1]:
                    return name, distinct
        return None


def _columns(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    pandas = sys.modules.get("pandas")
    if is_a(value, Tensor):
        value = bare.plain(value)
        is_suited = not value.is_floating_point() and value.numel() <= _MOST_VALUES
        if is_suited and values.has_values(value):
            yield name, values.on_host(value)
    elif is_a(value, np.ndarray):
        yield name, bare.array(value)
    elif pandas and type(value) is pandas.Series and _is_whole(value):
        yield name, np.asarray(value)
    elif pandas and type(value) is pandas.DataFrame:
        for place, label in enumerate(value.columns[:_MOST_COLUMNS]):
            if is_exactly(label, str, int):
                yield from _columns(f"{name}[{json.dumps(label)}]", value.iloc[:, place])
