"""A model that fills the card. The worker frees what the cell frees, and loses no change by it."""

import pytest

import driver

MODEL = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16))).to(device)
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
x = torch.randn(4, 1024).to(device)
def step():
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss
"""


@pytest.mark.parametrize(
    "cell",
    [
        "step()",
        "optimizer.zero_grad()",
        "model.cpu()",
        "del optimizer",
        "del model, optimizer",
        "batches = None",
        "batches.pop(); batches[0] = None",
        "optimizer.state.clear()",
    ],
)
def test_the_worker_frees_what_a_plain_cell_frees(running, cell):
    before = f"{MODEL}\nloss = step(); batches = [(x.repeat(512, 1), n) for n in range(4)]"
    measure = """
import gc
del loss; model, optimizer, batches, step; gc.collect()
start = torch.cuda.memory_allocated(); torch.cuda.reset_peak_memory_stats()
{cell}
print(torch.cuda.memory_allocated() - start >> 20, torch.cuda.max_memory_allocated() - start >> 20)
"""
    after = "print([float(p.sum()) for p in globals().get('model', torch.nn.ReLU()).parameters()])"
    cells = [measure.format(cell=cell)]
    plain, guarded = running.both("cuda", [before], cells, after)
    assert guarded[0].notes == [] and guarded[1].stdout == plain[1].stdout, guarded[0].traceback
    for ours, theirs in zip(guarded[0].stdout.split(), plain[0].stdout.split(), strict=True):
        assert abs(int(ours) - int(theirs)) <= 1, (guarded[0].stdout, plain[0].stdout)


@pytest.mark.parametrize(
    "alias",
    [
        "alias = box['t']",
        "alias = box['t'][1:]",
        "alias = box['t'].detach()",
        "alias = torch.zeros_like(box['t']); alias.grad = box['t']; show = lambda: alias.grad",
        "alias = [box['t']]; show = lambda: alias[0]",
        "alias = box['t'].untyped_storage(); show = lambda: torch.tensor(alias[3])",
        "w = torch.ones_like(box['t'], requires_grad=True); y = (w * box['t'].data).sum();"
        "show = lambda: y.grad_fn.next_functions[0][0]._saved_other",
    ],
)
def test_a_change_reaches_a_holder_that_the_cell_does_not_see(running, alias):
    before = ["import torch; box = {'t': torch.zeros(4096, device=device)}; show = lambda: alias"]
    cells = ["box['t'].data.add_(1); box.clear(); del box"]
    running.assert_same("cuda", [*before, alias], cells, "print(show().sum().item())")


GRAPH = """
import random, torch
class Box: pass
def grow(chance, nodes):
    pick = lambda: chance.choice(nodes) if nodes else 0
    makers = [lambda: [pick(), pick()], lambda: (pick(), 1), lambda: {"k": pick()}, Box]
    makers += [lambda: torch.zeros(2048, device=device)] * 2
    makers += [lambda t=t: t.detach()[1:] for t in nodes if torch.is_tensor(t)][:1]
    nodes.append(chance.choice(makers)())
    if isinstance(nodes[-1], Box): nodes[-1].a = pick()
def inside(node):
    if isinstance(node, (list, tuple)): return list(node)
    return list((node if isinstance(node, dict) else getattr(node, "__dict__", {})).values())
def mutate(chance, roots):
    nodes = list(roots)
    for node in nodes: nodes += inside(node) if len(nodes) < 60 else []
    target = chance.choice(nodes); grow(chance, nodes)
    new = chance.choice([nodes[-1], chance.choice(nodes), None])
    if torch.is_tensor(target): target += 1
    elif isinstance(target, list): target[0] = new
    elif isinstance(target, dict): target["k"] = new
    elif isinstance(target, Box): target.a = new
    if chance.random() < 0.3: roots[chance.randrange(len(roots))] = new
def picture(value, numbers):
    if value is None or type(value) is int: return value
    if id(value) in numbers: return numbers[id(value)]
    numbers[id(value)] = len(numbers)
    if torch.is_tensor(value): return len(value), value.sum().item()
    return type(value).__name__, [picture(part, numbers) for part in inside(value)]
def build(chance):
    nodes = []
    for _ in range(25): grow(chance, nodes)
    return chance.sample(nodes, 8), chance.sample(nodes, 3)
"""


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_that_lose_parts_end_up_the_same(running, seed):
    build = (
        f"chance = random.Random({seed}); used, unseen = zip(*(build(chance) for _ in range(20)))"
    )
    mutate = "for roots in used:\n    for _ in range(20): mutate(chance, roots)"
    show = "for pair in zip(used, unseen): print(picture(pair, {}))"
    guarded = running.assert_same("cuda", [GRAPH, build], [mutate, mutate], show)
    assert [note for outcome in guarded for note in outcome.notes] == []


def test_a_proxy_still_sees_the_cells_objects(running):
    before = """
        import torch
        class Box: pass
        box = Box(); box.t = torch.zeros(4096, device=device)
        def boxes():
            while True: yield box
        source = boxes()
    """
    cells = ["box.t += 1; print(next(source) is box)"]
    running.assert_same("cuda", [before], cells, "print(box.t.sum().item())")


@pytest.fixture(scope="module")
def small_card():
    """Two contexts of 300 MB, and 256 MB of weights, gradients and moments, with 40 to spare."""
    with driver.kernel("cuda", simulated_only=True, SIMCUDA_MEMORY_MB="920") as book:
        book.ok(driver.FREEZE_IMPORTS)
        yield book


@pytest.fixture
def full(small_card):
    small_card.ok("%reset -f\ndevice = 'cuda'\n%config CudaGuard.lend = None")
    small_card.ok("import gc; gc.collect()\n" + MODEL + "\nstep();")
    return small_card


def weights(book):
    return book.value("[p.sum().item() for p in model.parameters()]")


def test_a_cell_that_does_not_fit_is_lent_to_unasked(full):
    before, outcome = weights(full), full.ok("%%cudaguard\nprint(optimizer.param_groups[0]['lr'])")
    assert outcome.stdout == "0.001\n" and weights(full) == before
    (said,) = outcome.notes
    assert "was lent to the worker" in said and "--no-lend" in said


@pytest.mark.parametrize(
    ("before", "flags", "why"),
    [
        ("", "--no-lend", ""),
        ("%config CudaGuard.lend = False", "", ""),
        (
            "import threading; done = threading.Event()\n"
            "def wait(): done.wait()\nthreading.Thread(target=wait).start()",
            "",
            "one of your threads",
        ),
        ("graph = torch.cuda.CUDAGraph()", "", "CUDA graph"),
    ],
)
def test_a_loan_that_is_unwanted_or_unsafe_is_refused(full, before, flags, why):
    full.ok(before)
    error = full.run(f"%%cudaguard {flags}\nstep()").error
    full.run("done.set()")
    assert "The cell did not run" in error and why in error


def test_training_on_a_full_card_gives_the_plain_weights(full):
    full.ok("step(); step();")
    plain = weights(full)
    full.ok("del model, optimizer\n" + MODEL)
    full.ok("%%cudaguard --lend\nstep();")
    full.ok("%%cudaguard --lend\nstep();")
    assert full.run("%%cudaguard --lend\nstep(); x[0, torch.tensor([9999]).cuda()]").report
    full.ok("%cudaguard keep")
    assert weights(full) == plain
    assert full.value("{p.grad.device.type for p in model.parameters()}") == {"cuda"}


def test_an_old_gradient_that_a_commit_moved_aside_comes_back(full):
    assert full.run("%%cudaguard\nstep(); x[0, torch.tensor([9999]).cuda()]").report
    full.ok("old = model[0].weight.grad; total = old.sum().item()")
    full.ok("%cudaguard keep")
    assert full.value("old.sum().item() == total, old is model[0].weight.grad") == (True, False)


def test_a_lent_cell_that_runs_out_is_not_told_to_lend(full):
    big = "torch.empty(200 << 20, dtype=torch.uint8, device=device)"
    outcome = full.run(f"%%cudaguard --lend\nbig = {big}; step()")
    assert outcome.report["kind"] == "memory"
    assert "cannot be lent" in outcome.said and "`%%cudaguard --lend`" not in outcome.said


@pytest.mark.parametrize(("flags", "runs"), [("", True), ("--no-lend", False)])
def test_a_context_that_is_larger_than_expected_still_leads_to_a_loan(flags, runs):
    """The copy fits beside a context of 256 MB, which the kernel expects, but not of 300."""
    with driver.kernel("cuda", simulated_only=True, SIMCUDA_MEMORY_MB="980") as book:
        book.ok("import torch; table = torch.zeros(200 << 20, dtype=torch.int8, device=device)")
        outcome = book.run(f"%%cudaguard {flags}\nprint('ran'); table[0] += 1")
        assert (outcome.stdout, book.value("table[0].item()")) == ("ran\n" * runs, runs)
        assert ("was lent" in outcome.stderr) if runs else ("ran out of memory" in outcome.error)
