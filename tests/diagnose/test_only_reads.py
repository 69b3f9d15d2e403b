"""Writing a report runs none of the user's code, and keeps and copies nothing of theirs."""

import gc
import json
import random
import weakref

import numpy as np
import pytest
import torch

from diagnose.cells import DEVICE, Cell, fault, prepared
from ipycudaguard.diagnose.checker import find_report
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.diagnose.memory.explain import explain

# Every class here logs each use of itself and of its instances.
SETUP = """
import collections, sys, pandas as pd, transformers
from torch.utils.data import *
log = []
HOOKS = '''getattribute getitem len iter contains repr str format eq hash bool fspath index int
float array array_finalize reversed call'''.split()
def logged(base, name):
    usual = getattr(base, name, None)
    def hook(self, *args, **kwargs):
        caller = sys._getframe(1)
        log.append((name, caller.f_code.co_filename, caller.f_lineno))
        if usual is None:
            raise TypeError(name)
        return usual(self, *args, **kwargs)
    return hook
def hostile(base, **members):
    names = [f"__{name}__" for name in HOOKS]
    of_classes = "__getattribute__", "__eq__", "__hash__", "__repr__"
    meta = {n: logged(type(base), n) for n in of_classes}
    hooks = {n: logged(base, n) for n in names if base is object or getattr(base, n, None)}
    hooks.pop("__call__", None)
    if base is object:
        members |= {n: property(logged(object, n + "?")) for n in ("__class__", "__dict__")}
    return type("Meta", (type(base),), meta)("Hostile", (base,), hooks | members)
def watched(function):
    return lambda *args: log.append("function") or function(*args)
def function(cls, func, types, args=(), kwargs=None):
    log.append(("torch function", func))
    with torch._C.DisableTorchFunction():
        return func(*args, **(kwargs or {}))
HostileTensor = hostile(torch.Tensor, __torch_function__=classmethod(function))
def menagerie():
    thing = hostile(object)()
    return [
        thing, type(thing), {thing: thing}, {thing}, [thing] * 40, hostile(list)(range(40)),
        hostile(tuple)(range(40)), hostile(dict)(token_type_ids=1), hostile(str)("text"),
        hostile(int)(3), hostile(float)(0.0), hostile(np.int64)(3),
        hostile(collections.UserDict)(a=1),
        np.arange(40).view(hostile(np.ndarray)), np.fromiter([thing] * 40, object),
        torch.arange(40, device=device).as_subclass(HostileTensor),
        torch.ones(8, 4, device=device, requires_grad=True).exp().as_subclass(HostileTensor),
        hostile(pd.Series)(range(40)), hostile(pd.DataFrame)({"y": range(40)}),
        pd.DataFrame({"cell": np.fromiter([thing] * 40, object)}, dtype=object),
        hostile(nn.Linear)(4, 10),
        hostile(object, convert_ids_to_tokens=None)(),
        hostile(Subset, __getitems__=None)([1] * 40, range(40)),
    ]
things = menagerie()
globals().update({f"thing{n}": thing for n, thing in enumerate(things)})
class Rows(Dataset):
    def __init__(self):
        self.labels = np.array([10 if n == 21 else n * 7 % 10 for n in range(40)])
        self.labels = self.labels.view(hostile(np.ndarray))
        self.emails = [f"user{n}@example.org" for n in range(40)]
        vars(self).update({f"thing{n}": thing for n, thing in enumerate(things)})
    def __len__(self):
        return len(self.labels)
    def __getitem__(self, n):
        return self.labels[n]
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = hostile(nn.Embedding)(10, 4), hostile(nn.Linear)(4, 10)
    def forward(self, ids, *others):
        return self.head(self.table(ids))
class Model(transformers.BertPreTrainedModel):
    def __init__(self):
        super().__init__(transformers.BertConfig())
        self.net = Net()
    def get_input_embeddings(self):
        return self.net.table
    def forward(self, ids):
        return self.net(ids)
train = hostile(Rows, __len__=Rows.__len__)()
net, model = hostile(Net)().to(device), hostile(Model)().to(device)
collate = watched(lambda rows: {"y": torch.tensor(rows), "things": things})
first = lambda value, *others: value
"""
THINGS = ", ".join(f"thing{n}" for n in range(23))
CELLS = {
    "label": "for batch in DataLoader(train, 8, collate_fn=collate):\n"
    "    F.cross_entropy(torch.ones(8, 10, device=device), first(batch['y'].to(device), {}))",
    "row": "for y in DataLoader(train, 8):\n    net(y.to(device), {})",
    "model": "model(first(tensor([[1, 10]]), {}))",
    "positions": "net(torch.arange(12, device=device)[None], {})",
    "padding": "net(tensor([[1, -1, -1], [1, 2, -1]]), {})",
    "loop": "for {0}, email in [(*things, train.emails[3])]:\n    net(tensor([thing9 + 9]), {0})",
    "subclass": "net(first(tensor([1, 12]).as_subclass(HostileTensor), {}))",
    "nan": "torch.multinomial(first(net(tensor([1])) / 0 * 0 / (thing10 or 1), {}), 1)",
    "clamp": "net(tensor([3, 12]).clamp(0, max(thing9 + 7, len(thing5) - 30)), {})",
}


@pytest.fixture(scope="module")
def names():
    pytest.importorskip("transformers")
    return prepared(SETUP)


def streams():
    return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("case", CELLS)
def test_a_report_runs_none_of_the_users_code(names, case):
    cell = Cell(CELLS[case].format(THINGS), names)
    with checking(cell.scope):
        with pytest.raises(Exception) as caught:
            cell.run()
        before = streams()
        names["log"].clear()
        report = find_report(caught.value)
        assert set(names["log"]) == set() and streams() == before
    assert report.offender and not [note for note in report.notes if "failed with" in note]
    assert "@example.org" not in json.dumps(report.to_json())
    if case in ("label", "row"):
        assert (report.dataset.indices, report.dataset.basis) == ([21], "stored")


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU's memory has a report")
def test_nor_does_the_report_of_a_failed_allocation(names):
    cell = Cell(f"net.table(torch.empty(first(1 << 50, {THINGS}), device=device))", names)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        cell.run()
    names["log"].clear()
    report = explain(caught.value, cell.scope)
    assert names["log"] == [] and report.memory.holders


def test_the_dataset_and_its_collate_function_are_not_kept():
    names = prepared(
        """
        train = torch.utils.data.TensorDataset(torch.arange(12))
        collate = lambda rows: torch.utils.data.default_collate(rows)
        """
    )
    cell = """
        for (y,) in torch.utils.data.DataLoader(train, 4, collate_fn=collate):
            F.one_hot(y.to(device), 10)
    """
    assert fault(cell, names).dataset.indices == [10, 11]
    held = [weakref.ref(names.pop(name)) for name in ("train", "collate", "y")]
    gc.collect()
    assert [reference() for reference in held] == [None] * 3
