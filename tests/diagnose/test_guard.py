"""The exception of a stopped launch: who can catch it, and where its report survives."""

import asyncio
import contextlib
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch

from diagnose.cells import DEVICE, Cell, cpu_only, fault, prepared
from ipycudaguard.diagnose import checker
from ipycudaguard.diagnose.checker import find_report
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.report import GuardError, latest

SETUP = "table, bad = torch.ones(4, 3, device=device), tensor([1, 4])\n"


def lookup(size=4):
    return torch.ones(size, device=DEVICE)[torch.tensor([1, 4], device=DEVICE)]


def test_a_script_gets_its_own_line_and_the_facts_in_the_traceback():
    labels, scores = torch.tensor([0, 7], device=DEVICE), torch.ones(2, 3, device=DEVICE)
    with pytest.raises(GuardError) as caught, checking(), checking():
        torch.nn.functional.cross_entropy(scores, labels)
    report = caught.value.report
    assert latest.get() is report
    assert report.line == caught.tb.tb_lineno and report.offender.name == "labels"
    assert report.stack[0].function.startswith("test_a_script")
    assert str(caught.value) == "Label 7 is out of range for 3 classes, numbered from 0"
    facts, origins, hint = caught.value.__notes__
    assert "| labels, scores = " in origins
    assert facts == "labels has shape [2]. Bad values: 1, the first at [1]."
    assert hint.startswith("Likely cause: Labels up to 7")


async def later():
    await asyncio.sleep(0)
    lookup()


def lazily():
    yield lookup()


async def streamed():
    await asyncio.sleep(0)
    yield lookup()


class Streaming:
    async def __call__(self):
        yield lookup()


def finish(result):
    async def drain():
        return [item async for item in result]

    if inspect.isasyncgen(result) or inspect.iscoroutine(result):
        return asyncio.run(drain() if inspect.isasyncgen(result) else result)
    if isinstance(result, contextlib.AbstractContextManager):
        return result.__enter__()
    return list(result)


@pytest.mark.parametrize(
    "hide", [lambda f: f, functools.partial, lambda f: lambda: f(), staticmethod]
)
@pytest.mark.parametrize(
    "function", [lookup, later, lazily, streamed, Streaming(), contextlib.contextmanager(lazily)]
)
def test_it_decorates_every_kind_of_callable(function, hide):
    with pytest.raises(GuardError, match="Index 4"):
        finish(checking()(hide(function))())
    assert "ipycudaguard" not in torch._C._dispatch_dump("aten::embedding")


def test_a_decorated_function_keeps_its_kind_and_its_arguments():
    assert checking()(lookup)(size=5).tolist() == [1, 1]
    assert inspect.isasyncgenfunction(checking()(streamed))
    assert inspect.iscoroutinefunction(checking()(later))
    assert inspect.isgeneratorfunction(checking()(lazily))
    assert (
        type("Owner", (), {"name": checking()(classmethod(lambda c: c.__name__))}).name() == "Owner"
    )
    with pytest.raises(TypeError, match="a str is none"):
        checking()("lookup")


def test_an_async_generator_still_hears_send_throw_and_close():
    heard = []

    @checking()
    async def listener():
        try:
            heard.append((yield 1))
            yield 2
        except KeyError as error:
            heard.append(error.args)
            yield 3
        finally:
            heard.append("closed")

    async def talk():
        stream = listener()
        said = [await anext(stream), await stream.asend("a"), await stream.athrow(KeyError("b"))]
        await stream.aclose()
        return said

    assert (asyncio.run(talk()), heard) == ([1, 2, 3], ["a", ("b",), "closed"])


def test_a_report_that_fails_still_names_the_op_and_the_line(monkeypatch):
    monkeypatch.setattr(checker, "explain", lambda scene: 1 / 0)
    with pytest.raises(GuardError, match="`index` was given a bad value") as caught, checking():
        lookup()
    assert caught.value.report.stack[-1].function == "lookup"
    assert "ZeroDivisionError" in caught.value.report.notes[-1]


def test_a_handled_fault_writes_no_report_and_keeps_nothing_alive(monkeypatch):
    monkeypatch.setattr(checker, "explain", lambda scene: pytest.fail("a report was written"))

    def attempt():
        table = torch.ones(4, device=DEVICE)
        try:
            table[torch.tensor([4], device=DEVICE)]
        except IndexError:
            return weakref.ref(table)

    gc.disable()
    try:
        with checking():
            assert attempt()() is None
    finally:
        gc.enable()


def test_the_report_shows_the_moment_of_the_fault():
    cell = """
        for step in range(3):
            try:
                table[bad] if step == 1 else None
            except IndexError as error:
                kept = error
        bad.zero_()
        raise kept
    """
    report = fault(cell, SETUP)
    assert (report.line, report.loop, report.offender.seen) == (4, {"step": "1"}, [1, 4])


@cpu_only
def test_a_runtime_error_does_not_become_the_end_of_a_sequence():
    class Rows:
        def __getitem__(self, row):
            return torch.ones(2).gather(0, torch.tensor([row]))

    with pytest.raises(RuntimeError), checking():
        list(Rows())


@pytest.mark.parametrize(
    ("handler", "found"),
    [
        ("raise ValueError('from a library') from error", True),
        ("raise ExceptionGroup('many', [KeyError(), error]) from None", True),
        ("raise KeyError(f'unrelated: {error}')", False),
        ("raise RuntimeError('unrelated') from None", False),
    ],
)
def test_only_a_cause_carries_the_report(handler, found):
    cell = Cell(f"try:\n table[bad]\nexcept IndexError as error:\n {handler}", prepared(SETUP))
    with pytest.raises(Exception) as caught, checking(cell.scope):
        cell.run()
    assert bool(find_report(caught.value)) == found


def test_it_pickles_with_its_report_and_its_types():
    with pytest.raises(IndexError) as caught, checking():
        lookup()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, IndexError) and copy.report == caught.value.report


def test_a_fault_in_a_loaders_worker():
    setup = """
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, row):
                wanted = torch.tensor([row])
                return torch.ones(3)[wanted]
        loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="fork")
    """
    report = fault("total = 0\nfor rows in loader:\n    total += rows", setup)
    assert (report.line, report.offender.name, report.offender.seen) == (3, "wanted", [3, 3])
    assert report.stack[-1].function == "Rows.__getitem__"


def test_a_fault_in_a_pool_gives_the_line_that_waits():
    cell = """
        with ThreadPoolExecutor() as pool:
            list(pool.map(work, [bad]))
    """
    setup = "from concurrent.futures import ThreadPoolExecutor\nwork = lambda ids: table[ids]"
    report = fault(cell, SETUP + setup)
    assert (report.line, report.offender.name) == (3, "bad")


def test_a_fault_in_torchscript():
    setup = 'unit = torch.jit.CompilationUnit("def f(t, i):\\n  return t.index_select(0, i)\\n")'
    assert fault("unit.f(table, bad)", SETUP + setup).offender.name == "bad"


def test_a_fault_in_backward_has_the_caller_and_the_functions_frames():
    setup = """
class Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.sum()
    @staticmethod
    def backward(ctx, grad): return table[bad]
"""
    cell = "for epoch in range(2):\n    Pick.apply(table.requires_grad_()).backward()"
    report = fault(cell, SETUP + setup)
    assert (report.line, report.loop) == (3, {"epoch": "0"})
    assert [frame.function for frame in report.stack if frame.user] == ["<module>", "Pick.backward"]
    assert report.gpu == (
        "unused" if DEVICE == "cpu" and not torch.cuda.is_initialized() else "usable"
    )
