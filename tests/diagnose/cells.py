"""Cells run by `exec` in this process, on the device that test_on_cuda.py chooses."""

import itertools
import json
import linecache
import os
import textwrap
import tomllib
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest

from ipycudaguard.diagnose.checker import find_report
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.diagnose.trace import tracing
from ipycudaguard.report import Report

DEVICE = os.environ.get("IPYCUDAGUARD_TEST_DEVICE", "cpu")
CASES = tomllib.loads(Path(__file__).with_name("faults.toml").read_text())["case"]
PRELUDE = """
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
tensor = lambda values, **options: torch.tensor(values, device=device, **options)
"""

cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="the device makes no difference")
_numbers = itertools.count()


class Cell:
    """Line 1 is left for the magic, as in a notebook."""

    def __init__(self, source, namespace, name=None):
        self.text = "\n" + textwrap.dedent(source).lstrip("\n")
        self.scope = Scope(namespace, name or f"<cell {next(_numbers)}>")
        lines = self.text.splitlines(keepends=True)
        linecache.cache[self.scope.filename] = (len(self.text), None, lines, self.scope.filename)

    def run(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exec(compile(self.text, self.scope.filename, "exec"), self.scope.namespace)


def prepared(setup="", device=DEVICE):
    namespace = {"__name__": "__main__", "device": device}
    Cell(PRELUDE + textwrap.dedent(setup), namespace).run()
    return namespace


def fault(source, setup="", traced=False):
    """The report of a cell that a check must stop. As in the worker, nothing is remembered."""
    cell = Cell(source, prepared(setup) if isinstance(setup, str) else setup)
    watch = tracing(cell.scope) if traced else nullcontext()
    with pytest.raises(Exception) as caught, checking(cell.scope, remembers=False), watch as trace:
        cell.run()
    report = find_report(caught.value)
    if report is None:
        raise caught.value
    if traced:
        trace.annotate(report)
    assert Report.from_json(json.loads(json.dumps(report.to_json(), allow_nan=False))) == report
    assert not [note for note in report.notes if "failed with" in note]
    assert not [frame for frame in report.stack if "/ipycudaguard/diagnose/" in frame.file]
    return report
