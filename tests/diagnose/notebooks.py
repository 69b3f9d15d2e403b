"""Notebooks of several cells, run by an IPython shell in this process, with checks on the CPU."""

import textwrap
import warnings
from contextlib import contextmanager

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from ipycudaguard.diagnose.checker import find_report
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.diagnose.scope import Scope

PRELUDE = """
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
np.random.seed(0)
device = "DEVICE"
"""


@contextmanager
def new_shell():
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config)
    shell.showtraceback = lambda *args, **kwargs: None
    try:
        yield shell
    finally:
        shell.reset(new_session=False)  # Its function for `atexit` keeps the shell alive.
        shell.restore_sys_module_state()
        shell.cleanup()
        InteractiveShell.clear_instance()


def cells_of(text):
    return textwrap.dedent(text).lstrip("\n").split("# %%\n")


@contextmanager
def before_last_cell(text, device):
    """A shell that has run all the cells but the last, and that cell's source."""
    *earlier, last = cells_of(text)
    with new_shell() as shell, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for cell in (PRELUDE.replace("DEVICE", device), *earlier):
            shell.run_cell(cell, store_history=True).raise_error()
        yield shell, last


def last_fault(text):
    """The report of the last of the cells, which `# %%` separates. The first is In[2]."""
    with before_last_cell(text, "cpu") as (shell, last):
        with checking(Scope(shell.user_ns, None)):
            error = shell.run_cell(last, store_history=True).error_in_exec
        assert error, "the last cell did not fail"
        report = find_report(error)
    if report is None:
        raise error
    assert not [note for note in report.notes if "failed with" in note], report.notes
    return report
