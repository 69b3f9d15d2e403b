"""Checks change nothing but a bad launch, and leave PyTorch as they found it."""

import contextlib
import itertools
import threading
import time
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from diagnose import forks
from diagnose.cells import DEVICE, cpu_only
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.report import GuardError
from ipycudaguard.rules.launch import targets, targets_of
from ipycudaguard.rules.ops import RULES
from ipycudaguard.rules.outputs import KNOWN
from ipycudaguard.rules.rule import Rule

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def table():
    return torch.arange(12.0, device=DEVICE).reshape(4, 3)


def index(*values):
    return torch.tensor(values, device=DEVICE)


def model(weight, ids):
    rows = F.embedding(ids, weight) + weight[ids] @ weight[:3]
    rows = rows.clone().sort().values.cumsum(0) + rows.argmax(1, True) // 2
    return F.cross_entropy(rows, ids % 3) + F.one_hot(ids, 4).sum()


def registrations():
    names = [*(target.op.name() for target in targets()), *(KNOWN if torch.version.cuda else ())]
    return list(map(torch._C._dispatch_dump, names))


def test_contexts_nest_and_leave_no_trace():
    before, booked = registrations(), set(torch.library._impls)
    outer, inner = checking(), checking()
    outer.__enter__()
    with inner, inner:
        assert all(now != then for now, then in zip(registrations(), before, strict=True))
    inner.__enter__()
    outer.__exit__(None, None, None)  # as when two threads leave out of order
    with pytest.raises(GuardError):
        table()[index(4)]
    inner.__exit__(None, None, None)
    assert registrations() == before and torch.library._impls == booked


def test_each_op_is_wrapped_for_cuda():
    wrapped = {target.name for target in targets() if "CUDA" in target.key}
    ruled = {f"aten::{name}" for rule in RULES for name in rule.ops.split()}
    assert wrapped == (ruled if torch.version.cuda else wrapped & ruled)
    with checking():
        for target in targets():
            assert "registered at ipycudaguard" in torch._C._dispatch_dump(target.op.name())


def test_an_op_that_this_torch_lacks_is_skipped():
    rule = Rule("no_such_op gather.no_such_overload gather", "", "", lambda a, cuda: [])
    assert {target.name for target in targets_of(rule)} == {"aten::gather"}


class Logged(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return super().__torch_dispatch__(op, types, args, kwargs or {})


@contextlib.contextmanager
def their_kernel(calls):
    """An override that falls back on what it covers, as those of `torch._native` do."""
    original = torch.library.get_kernel("aten::take", "CPU")
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        theirs = lambda *args: calls.append(1) or original.call_boxed(*args)  # noqa: E731
        library.impl("take", theirs, "CPU", with_keyset=True)
        yield


@cpu_only
@pytest.mark.parametrize("toggles", sorted(set(itertools.permutations("ooottt"))), ids="".join)
def test_our_kernel_and_theirs_come_and_go_in_any_order(toggles):
    calls, before = [], registrations()
    ways = {"o": checking, "t": lambda: their_kernel(calls)}
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        stacks, on = {"o": ours, "t": theirs}, set()
        for who in toggles:
            on ^= {who}
            stacks[who].enter_context(ways[who]()) if who in on else stacks[who].close()
            for x in (table(), table().as_subclass(Logged)):
                calls.clear()
                assert x.take(index(1)).item() == 1 and len(calls) == ("t" in on)
                with pytest.raises(IndexError) as caught:
                    x.take(index(12))
                assert isinstance(caught.value, GuardError) == ("o" in on)
    assert registrations() == before


@cpu_only
def test_other_threads_run_during_an_op():
    x, places, values = torch.zeros(1), torch.zeros(1 << 23, dtype=torch.int64), torch.ones(1)
    seen, watched, done = set(), x.numpy(), threading.Event()

    def watch():
        while not done.is_set():
            seen.add(float(watched[0]))
            time.sleep(0)

    with checking():
        (thread := threading.Thread(target=watch)).start()
        for _ in range(5):
            x.zero_().index_put_((places,), values, accumulate=True)
        done.set()
        thread.join()
    assert seen - {0, len(places)}, "the other thread never saw the sum in the making"


@cpu_only
def test_a_kernels_warning_names_the_users_line():
    with checking(), pytest.warns(UserWarning, match="uint8") as caught:
        table()[torch.ones(4, dtype=torch.uint8)]
    assert {warning.filename for warning in caught} == {__file__}


def test_compiled_gradients_are_right_once_the_checks_are_gone():
    def gradient():
        x = table().requires_grad_()
        with torch._dispatch.python.enable_python_dispatcher():
            return torch.autograd.grad(x.clone()[index(1, 1)].cumsum(0).sum(), x)[0].tolist()

    with checking():
        checked = gradient()
    assert gradient() == checked and checked[1] == [3, 3, 3]


def test_every_thread_is_checked():
    caught = []

    def work():
        with pytest.raises(GuardError) as error:
            table()[index(4)]
        caught.append(error.value.report.offender.seen)

    with checking():
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert caught == [[4, 4]]


def test_a_stopped_write_changes_nothing():
    x = table()
    with pytest.raises(GuardError), checking():
        x[index(0, 4)] = -1.0
    assert torch.equal(x, table())


def in_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        return model(table(), index(1, 3))


def in_inference_mode():
    with torch.inference_mode():
        return model(table(), index(1, 3))


def with_fake_tensors():
    with FakeTensorMode():
        return repr(F.one_hot(torch.ones(4, 3).long()[torch.tensor([9])], 1))


def compiled_with_a_break():
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    @torch.compile(backend=backend)
    def function(weight, ids):
        picked = weight[ids.repeat_interleave(ids)]  # its shape depends on data, so it runs eagerly
        return model(weight, ids) + picked.sum()

    torch.compiler.reset()
    return function(table(), index(1, 3)).item(), graphs


def seen_by_modes():
    calls = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(str(func))
            return func(*args, **(kwargs or {}))

    weight, ids = table(), index(1, 3)
    with Ops():
        model(weight, ids)
    if DEVICE == "cpu":  # the simulator's own kernels are Python
        with Functions():
            model(weight, ids)
    return calls


def dividing():
    x = index(7, -7)
    return (
        x // 2,
        x // 2.5,
        9 // x,
        x[0].int() // 2,
        x.half() // 0.1,
        x.to("meta") // 2,
        x.cpu() // 2,
    )


def with_dynamic_shapes():
    def function(x, ids):
        return x.clone()[ids // len(ids)].topk(len(ids) - 1).indices % len(x)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
    return compiled(table(), index(1, 3))


def sampled():
    torch.manual_seed(0)
    return (
        torch.multinomial(table(), 2),
        torch.bernoulli(table() / 12),
        torch.rand(2, device=DEVICE),
    )


@pytest.mark.parametrize(
    "work",
    [
        lambda: model(table(), index(1, 3)[:0]),
        lambda: model(table().to("meta"), index(9).to("meta")),
        lambda: torch.vmap(model, (None, 0))(table(), index([1, 3], [0, 2])),
        lambda: torch.func.grad(model)(table(), index(1, 3)),
        lambda: torch.func.functionalize(model)(table(), index(1, 3)),
        lambda: torch.compile(model, backend="aot_eager", fullgraph=True)(table(), index(1, 3)),
        lambda: [n.kind() for n in torch.jit.trace(model, (table(), index(1, 3))).graph.nodes()],
        in_autocast,
        in_inference_mode,
        with_fake_tensors,
        compiled_with_a_break,
        seen_by_modes,
        sampled,
        dividing,
        with_dynamic_shapes,
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_transforms_and_modes_behave_as_without_checks(work):
    with checking():
        checked = work()
    assert repr(checked) == repr(work())


def test_a_fault_under_vmap_is_stopped():
    with pytest.raises(GuardError, match="Index 7"), checking():
        torch.vmap(lambda ids: F.embedding(ids, table()))(index([1, 2], [0, 7]))


@cpu_only
def test_a_passing_check_waits_once_and_steps_aside_for_graph_capture():
    program = """
        import json, simcuda, torch
        from torch.nn import functional as F
        from ipycudaguard.diagnose.checking import checking
        x, i = torch.rand(4, 4, device="cuda"), torch.tensor([0, 1, 3, 2], device="cuda")
        calls = (
            lambda: F.embedding(i, x), lambda: x[i, i], lambda: x.index_put((i,), x),
            lambda: F.cross_entropy(x, i), lambda: F.binary_cross_entropy(x, x),
            lambda: F.one_hot(i, 4), lambda: x.multinomial(1), lambda: x.bernoulli(),
            lambda: F.embedding_bag(i, x, i[:2]), lambda: x.masked_scatter(x > 0.5, x),
        )
        def waits():
            counts = []
            for call in calls:
                call()  # the allocator's first requests are not the check's
                i.add_(0)  # or its values would be remembered
                before = simcuda.waits()
                call()
                counts.append(simcuda.waits() - before)
            return counts
        plain = waits()
        with checking():
            checked = waits()
            calls = calls[:6]  # the simulator cannot draw random numbers in a capture
            simcuda.claim_capture(True)
            capturing = waits()
        print(json.dumps([plain, checked, capturing]))
    """
    plain, checked, capturing = forks.output(program, "simulated")
    assert checked == [count + 1 for count in plain]
    assert capturing == plain[:6]


@cpu_only
def test_importing_and_checking_leave_the_driver_untouched():
    program = """
        import json, simcuda, torch
        from ipycudaguard.compat import cpu_mapping
        from ipycudaguard.diagnose import checking, crash, errors, sanitizer, trace
        try:
            with checking.checking():
                torch.ones(3)[torch.tensor([3])]
        except IndexError as error:
            print(json.dumps([error.report.gpu, simcuda.driver_touched()]))
    """
    assert forks.output(program, "simulated") == ["unused", False]
