"""Reports for a dead context and for ordinary errors."""

import json

import pytest

from diagnose import forks
from diagnose.cells import Cell, prepared
from ipycudaguard.diagnose.device_log import DeviceLog
from ipycudaguard.diagnose.errors import explain_error
from ipycudaguard.report import Report

PROGRAM = """
import json
from diagnose.cells import Cell, prepared
from ipycudaguard.diagnose.errors import explain_device_error
from ipycudaguard.diagnose.health import fatal_error
cell = Cell({cell!r}, prepared('''
    net = nn.Sequential(nn.Embedding(5, 2)).cuda()
    batch = dict(ids=tensor([[1, 5, 2]]))
    ids = batch["ids"][0]
''', "cuda"))
assert fatal_error(wait=True) is None
try:
    cell.run()
    error = fatal_error(wait=True)
except Exception as raised:
    error = raised
assert fatal_error(wait=True) is not None
print(json.dumps(explain_device_error(error, cell.scope).to_json()))
"""


def device_report(cell, blocking="1", device="cuda"):
    done = forks.run(PROGRAM.format(cell=cell), device, CUDA_LAUNCH_BLOCKING=blocking)
    assert done.returncode == 0, done.stderr[-3000:]
    report, log = Report.from_json(json.loads(done.stdout)), DeviceLog()
    assert "Assertion" not in log.feed(done.stderr, "stderr")
    log.annotate(report)
    return report


def test_an_assert_gets_its_line_module_loop_and_shapes():
    report = device_report('for step in range(3):\n    out = step == 2 and net(batch["ids"])\n')
    assert (report.kind, report.line, report.module) == ("device", 3, "net.0")
    assert report.loop == {"step": "2"} and report.op == "embedding"
    shapes = {tensor.name: tensor.shape for tensor in report.tensors}
    assert shapes == {'batch["ids"]': [1, 3], "net.0.weight": [5, 2]}
    assert report.source[-1].text[slice(*report.source[-1].span)] == 'net(batch["ids"])'
    assert report.stack[-1].function == "embedding"
    assert report.headline == "An index is out of range in an embedding or `index_select`"
    assert len(report.asserts) == 1 and report.asserts[0].count > 1
    assert not report.notes


def test_clean_up_that_fails_too_does_not_take_the_blame():
    cell = "def work():\n    net(ids)\ntry:\n    work()\nfinally:\n    ids.cpu()"
    report = device_report(cell)
    assert report.line == 3 and [frame.line for frame in report.stack[:2]] == [5, 3]


def test_a_masking_error_is_seen_through():
    cell = "net(ids)\nraise RuntimeError('CUDA error: CUBLAS_STATUS_NOT_INITIALIZED')"
    report = device_report(cell, blocking="0")
    assert report.message == "CUDA error: device-side assert triggered"
    assert "CUBLAS_STATUS_NOT_INITIALIZED" in report.notes[0] and "innocent" in report.notes[1]


def test_an_error_that_surfaces_after_the_cell_blames_no_line():
    report = device_report("net(ids)", blocking="0")
    assert report.line is None and "after the cell" in report.notes[0]


def test_an_illegal_address_has_no_assert_and_points_to_a_trace():
    cell = "torch.ops.simcuda.lookup(net[0].weight.data, ids, False)"
    report = device_report(cell, device="simulated")
    assert report.headline == "A kernel read or wrote memory outside its tensors"
    assert not report.asserts and report.hints[0].fix == "%cudaguard replay --trace"


def test_running_out_of_device_memory_leaves_the_context_healthy():
    program = """
        import json, pytest, torch
        from ipycudaguard.diagnose.health import fatal_error
        from ipycudaguard.diagnose.checker import find_report
        from ipycudaguard.diagnose.checking import checking
        with pytest.raises(torch.OutOfMemoryError) as caught, checking():
            torch.empty(2**45, device="cuda")
        print(json.dumps([find_report(caught.value), fatal_error(wait=True)]))
    """
    assert forks.output(program, "cuda") == [None, None]


def error_report(source, setup):
    cell = Cell(source, prepared(setup))
    with pytest.raises(Exception) as caught:
        cell.run()
    return explain_error(caught.value, cell.scope)


def test_a_shape_mismatch_lists_the_lines_operands_and_the_layers():
    setup = "net, x, scale = nn.Sequential(nn.Linear(3, 4), nn.Linear(5, 1)), torch.ones(2, 3), 2"
    report = error_report("y = net(x * scale)", setup)
    assert (report.kind, report.line, report.module) == ("error", 2, "net.1")
    assert report.headline.startswith("RuntimeError: mat1 and mat2 shapes")
    assert {t.name: t.shape or t.summary for t in report.tensors} == {
        "x": [2, 3],
        "scale": "2",
        "input in Linear.forward": [2, 4],
        "net.1.weight": [1, 5],
        "net.1.bias": [1],
    }


def test_a_tuple_from_saved_tensors():
    setup = """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x
            @staticmethod
            def backward(ctx, grad):
                saved = ctx.saved_tensors
                return torch.mul(grad, saved)
        x = torch.ones(3, requires_grad=True)
    """
    report = error_report("Square.apply(x).sum().backward()", setup)
    (saved,) = (t for t in report.tensors if t.type == "tuple")
    assert (saved.name, saved.summary) == ("saved in Square.backward", "1 item")
    assert report.hints[0].fix == "(saved,) = saved"


def test_a_lazy_layers_weight_has_no_shape_yet():
    (weight,) = error_report("layer.weight.typo", "layer = nn.LazyLinear(3)").tensors
    assert (weight.name, weight.shape) == ("layer.weight", None)


def test_mixed_devices_name_the_stray_tensor():
    program = """
        import json
        from diagnose.cells import Cell, prepared
        from ipycudaguard.diagnose.everyday import explain
        namespace = prepared("total, bias = tensor([1., 2]), torch.ones(2)", "cuda")
        cell = Cell("total += bias", namespace)
        try:
            cell.run()
        except RuntimeError as error:
            print(json.dumps(explain(error, cell.scope).hints[0].fix))
    """
    assert forks.output(program, "cuda") == 'bias = bias.to("cuda:0")'
