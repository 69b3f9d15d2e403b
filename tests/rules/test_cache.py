"""What is remembered of a tensor never lets a bad launch pass, and never stops a good one."""

import gc
import os
import random

import pytest
import torch
from torch.nn import functional as F

from diagnose.cells import DEVICE
from ipycudaguard.rules import cache as cache_module
from ipycudaguard.rules.counters import counters
from ipycudaguard.rules.wrapping import Checks, unchecked, wrapped

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU's tensors are remembered")
SEEDS = int(os.environ.get("IPYCUDAGUARD_TEST_SEEDS", 40))
SIZE, IGNORED = 6, -100


class Stopped(Exception):
    pass


@pytest.fixture(autouse=True)
def protection():
    with wrapped(Checks(lambda fault: Stopped(), requested=False)):
        yield
    assert not counters.errors


def ids(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def passes(index, size=SIZE):
    try:
        F.embedding(index, torch.ones(size, 1, device=DEVICE))
    except Stopped:
        return False
    return True


class Program:
    """Random steps on a few tensors that share, swap and outlive each other's memory."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tensors = [self.fresh()]
        self.verdicts = []

    def value(self):
        bad = self.random.random() < 0.15
        return self.random.choice([-1, SIZE, 50, IGNORED]) if bad else self.random.randrange(SIZE)

    def fresh(self, count=None):
        count = self.random.choice([4, 8]) if count is None else count
        return ids(*(self.random.randrange(SIZE) for _ in range(count)))

    def pick(self):
        return self.random.choice(self.tensors)

    def make(self):
        self.tensors.append(self.fresh())

    def view(self):
        x = self.pick()
        views = [x[1:], x[::2], x[:1], x.detach(), x.view(x.shape), x[None][0], x[:]]
        self.tensors.append(self.random.choice([view for view in views if view.numel()]))

    def write(self):
        x, value = self.pick(), self.value()
        self.random.choice(
            [
                lambda: x.fill_(value),
                lambda: x.__setitem__(self.random.randrange(len(x)), value),
                lambda: x.add_(self.random.choice([-1, 1])),
                lambda: x.copy_(self.fresh(len(x)).cpu()),
                lambda: x.clamp_(0, SIZE - 1),
                lambda: torch.add(self.fresh(len(x)), value, out=x),
                lambda: torch._foreach_add_([x], 1),
                lambda: x.untyped_storage().fill_(self.random.choice([0, 1])),
                lambda: x[0][None].view(torch.uint8)[:1].fill_(self.random.choice([0, 9])),
            ]
        )()

    def repoint(self):
        x, other = self.pick(), self.pick()
        self.random.choice(
            [
                lambda: x.set_(other),
                lambda: x.set_(other.untyped_storage(), 0, (1,), (1,)),
                lambda: x.set_(self.fresh() + self.value()),
                lambda: self.tensors.append(ids().set_(other)),
                lambda: setattr(x, "data", self.fresh() + self.value()),
                lambda: x.resize_(self.random.choice([1, 16, 200])).fill_(self.value()),
                lambda: x.as_strided_((1,), (1,), 0),
            ]
        )()

    def free_and_reuse(self):
        count = self.tensors.pop(self.random.randrange(len(self.tensors))).numel()
        self.tensors.append(ids(*(self.value() for _ in range(count))))

    def launch(self):
        x, size = self.pick(), self.random.choice([SIZE, SIZE, SIZE - 2, 60])
        table = torch.ones(size, size, device=DEVICE)
        op, low, exempt = self.random.choice(
            [
                (lambda: F.embedding(x, table), 0, None),
                (lambda: table[x], -size, None),
                (lambda: table.index_select(1, x), 0, None),
                (lambda: F.nll_loss(table[:1].expand(len(x), size), x), 0, IGNORED),
            ]
        )
        with unchecked():
            good = all(low <= value < size or value == exempt for value in x.tolist())
        try:
            op()
        except Stopped:
            self.verdicts.append((good, False))
        else:
            self.verdicts.append((good, True))
        assert self.verdicts[-1] == (good, good)

    def run(self, steps):
        kinds = [self.make, self.view, self.write, self.repoint, self.free_and_reuse, self.launch]
        for step in self.random.choices(kinds, [1, 3, 4, 2, 2, 12], k=steps):
            step()
            del self.tensors[:-5]


@pytest.mark.parametrize("copied_bytes", [1 << 18, 0], ids=["copied", "reduced"])
def test_random_programs(monkeypatch, copied_bytes):
    monkeypatch.setattr(cache_module, "_SMALL_BYTES", copied_bytes)
    monkeypatch.setattr(cache_module, "_SHARED_BYTES", copied_bytes)
    verdicts, waits = [], counters.waits
    for seed in range(SEEDS):
        program = Program(seed)
        program.run(100)
        verdicts += program.verdicts
    good = sum(good for good, _ in verdicts)
    assert len(verdicts) / 5 < good < len(verdicts) * 0.9
    assert counters.waits - waits < len(verdicts) * 0.95  # some launches passed from memory


def test_a_tensor_that_has_not_changed_is_read_once():
    index, waits = ids(1, 2, 5), counters.waits
    assert all(passes(part) for part in (index, index, index[1:], index[::2]))
    assert counters.waits == waits + 1


def test_a_launch_is_stopped_only_on_values_read_just_then():
    index = ids(1, 9)
    assert not passes(index)
    index.data[1] = 2  # which bumps no version
    assert passes(index)


def test_an_inference_tensor_is_always_read():
    with torch.inference_mode():
        index = ids(1, 2)
        assert passes(index)
        index[0] = 9
        assert not passes(index)


def test_nothing_is_kept_alive_and_tensors_can_still_be_swapped():
    gc.collect()
    before = torch.cuda.memory_allocated()
    one, other = ids(1, 2), ids(9, 9)
    assert passes(one)
    torch.utils.swap_tensors(one, other)
    assert (passes(one), passes(other)) == (False, True)
    del one, other
    assert torch.cuda.memory_allocated() == before
