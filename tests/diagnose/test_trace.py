"""Following a bad value back, and reading the operands of a kernel that no check knows."""

import gc

import pytest

from diagnose import forks
from diagnose.cells import Cell, cpu_only, fault, prepared
from ipycudaguard.diagnose import lineage
from ipycudaguard.diagnose.trace import tracing

SETUP = "table, ids = torch.ones(10, 2, device=device), tensor([1, 2, 3])\n"


def origin(cell, setup=""):
    step = fault(cell, SETUP + setup, traced=True).trace[0]
    return step.op, step.frame and step.frame.line, step.text


def test_a_cast_that_wrapped():
    op, line, text = origin("small = (ids - 2).byte()\nwide = small.long().flip(0)\ntable[wide]")
    assert (op, line) == ("_to_copy", 2) and "wrapped values from -1 to 1" in text


def test_the_first_op_to_make_a_nan_and_not_a_harmless_mask():
    cell = """
        mask = torch.zeros(3, device=device).masked_fill(ids == 1, -torch.inf)
        scores = (ids - 2.5).sqrt()
        (scores + mask).softmax(0).multinomial(1)
    """
    assert origin(cell)[:2] == ("sqrt", 3)


def test_a_write_to_part_of_a_buffer_hides_no_earlier_one():
    cell = """
        buffer = torch.empty_like(ids)
        buffer.copy_(ids)
        buffer[0] = 50
        buffer[1] = 0
        table[buffer]
    """
    assert origin(cell)[1] == 4


def test_an_index_of_a_lookup_is_not_its_data():
    cell = "mapping = torch.arange(50, device=device) * 2\nout = mapping[ids + 40]\ntable[out]"
    assert origin(cell)[:2] == ("arange", 2)


def test_inference_mode_is_traced_too():
    cell = """
        with torch.inference_mode():
            far = ids * 9
            F.cross_entropy(table.new_ones(3, 5), far.to(device))
    """
    assert origin(cell)[:2] == ("mul", 3)


def test_a_nan_from_backward_goes_through_a_foreach_optimizer():
    setup = """
fine, root = (nn.Parameter(torch.full((3,), v, device=device)) for v in (1.0, 0.0))
optimizer = torch.optim.Adam([fine, root], foreach=True)
"""
    cell = """
        loss = fine.sum()
        loss = loss + root.sqrt().sum()
        loss.backward()
        optimizer.step()
        root.bernoulli()
    """
    _, line, text = origin(cell, setup)
    assert line == 3 and "in the backward of this line" in text


def test_a_fault_in_backward_gives_the_forward_line():
    cell = """
        picked = table.requires_grad_().index_select(0, ids)
        loss = picked.sum()
        ids.data[0] = 77
        loss.backward()
    """
    trace = fault(cell, SETUP, traced=True).trace
    assert [step.frame.line for step in trace][-3:] == [4, 2, 5]


@cpu_only
def test_a_write_through_numpy_is_not_put_on_the_variable():
    assert "through NumPy" in origin("ids.numpy()[0] = 99\ntable[ids]")[2]


@cpu_only
def test_memory_stays_bounded_and_an_old_nan_keeps_its_origin(monkeypatch):
    monkeypatch.setattr(lineage, "MOST_OPS", 50)
    loop = "x = torch.ones(2)\nfor step in range(600):\n    x = x * 1 + {}\n"
    for start in ("0", "torch.nan"):
        cell = Cell(loop.format(start), prepared())
        with tracing(cell.scope):
            cell.run()
            gc.collect()
            assert sum(type(thing) is lineage.Node for thing in gc.get_objects()) < 120
    _, line, _ = origin("x = (ids - 2.0).log()\nfor _ in range(300):\n    x = x + 1\nx.bernoulli()")
    assert line == 2
    far = "x = ids + 50\nfor _ in range(300):\n    x = x + 0\ntable[x]"
    assert "too old to be on record" in origin(far)[2]


LOOKUP = """
import json
from diagnose.cells import *
from ipycudaguard.diagnose.errors import explain_device_error
cell = Cell('''
    for step in range(9):
        wanted = ids + step
        rows = {call}
''', prepared("table, ids = torch.ones(10, 2, device=device), tensor([1, 2, 3])", "cuda"))
def bypass(index):
    import ctypes
    if index.max() > 9 and ctypes.CDLL(None).simcuda_fault(700):
        torch.cuda.synchronize()
import torch
cell.scope.namespace["bypass"] = bypass
try:
    with checking(cell.scope), tracing(cell.scope, {stop}) as trace:
        cell.run()
except RuntimeError as error:
    report = find_report(error) or explain_device_error(error, cell.scope)
    trace.annotate(report)
    print(json.dumps([trace.failed_launch, report.to_json()]))
"""


def traced_lookup(call, stop=None):
    return forks.output(LOOKUP.format(call=call, stop=stop), "simulated", CUDA_LAUNCH_BLOCKING="1")


@cpu_only
@pytest.mark.parametrize("asserts", [True, False])
def test_a_rerun_stops_just_before_the_launch_that_failed(asserts):
    call = f"torch.ops.simcuda.lookup(table, wanted, {asserts})"
    ordinal, _ = traced_lookup(call)
    failed, report = traced_lookup(call, ordinal)
    assert failed is None and report["gpu"] == "usable"
    assert (report["op"], report["line"], report["loop"]) == ("simcuda.lookup", 4, {"step": "7"})
    operands = [(t["name"], t["shape"], t["seen"]) for t in report["tensors"]]
    assert operands == [("table", [10, 2], [1, 1]), ("wanted", [3], [8, 10])]
    assert report["hints"][0]["name"] == "index-range"
    assert report["trace"][0]["op"] == "add"


@cpu_only
def test_a_kernel_that_bypasses_the_dispatcher_gets_the_last_known_ranges():
    ordinal, report = traced_lookup("bypass(wanted)")
    assert ordinal is None and report["loop"] == {"step": "7"}
    assert [(t["name"], t["seen"]) for t in report["tensors"]] == [("wanted", [8, 10])]
