"""Running out of the card's memory: the report, its hints, and getting the memory back."""

import pytest

import driver

SETUP = """
%reset -f
%cudaguard free
import torch
from torch import nn
def make(width=4096):
    return nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 1)).cuda()
def block(megabytes):
    return torch.empty(megabytes * 10**6, dtype=torch.uint8, device="cuda")
net, x = make(), torch.randn(1024, 64, device="cuda")
def score(repeats):
    hidden = [net[0](x).detach() for _ in range(repeats)]
    return len(hidden)
"""
KEEP_GRAPHS = "losses = []\nfor step in range(200):\n    losses.append(net(x).mean())"
ALLOCATED = "torch.cuda.memory_allocated()"
each_mode = pytest.mark.parametrize("magic", ["", "%%cudaguard\n", "%%cudaguard --inline\n"])


@pytest.fixture(scope="module")
def small_card():
    with driver.kernel("cuda", simulated_only=True, SIMCUDA_MEMORY_MB="1400") as book:
        assert "no CUDA context" in book.run("import torch\n%cudaguard memory").error
        assert not book.value("torch.cuda.is_initialized()")
        book.ok("torch.ones(2, 2).cuda() @ torch.ones(2, 2).cuda();")
        book.ok(driver.FREEZE_IMPORTS)
        yield book


@pytest.fixture
def book(small_card):
    small_card.ok(SETUP)
    return small_card


def hints(outcome):
    assert outcome.report["kind"] == "memory", outcome.traceback
    return [hint["name"] for hint in outcome.report["hints"]]


@each_mode
def test_kept_graphs_are_named(book, magic):
    failed = book.run(magic + KEEP_GRAPHS)
    memory = failed.report["memory"]
    largest = memory["holders"][0]
    assert hints(failed) == ["kept-graphs"] and failed.report["line"] == 3 + bool(magic)
    assert (largest["name"], largest["kind"]) == ("losses", "saved activations")
    assert largest["graphs"] == largest["bytes"] // (1024 * 4096 * 4) > 20
    named = sum(holder["bytes"] for holder in memory["holders"])
    assert 0.95 * memory["allocated"] <= named <= memory["allocated"]
    assert memory["requested"] > memory["free"]


@pytest.mark.parametrize(
    ("before", "cell", "hint"),
    [
        ("a = torch.ones(20_000).cuda()", "a[:, None] - a", "broadcast"),
        ("", "block(9000)", "huge-request"),
        (
            "big = torch.ones(30_000, 64).cuda()",
            "nn.Sequential(net[0], *[nn.Tanh()] * 9)(big)",
            "batch",
        ),
        (
            "big = torch.ones(20_000, 64).cuda()",
            "nn.Sequential(net[0], *[nn.Tanh()] * 9).eval()(big)",
            "no-grad",
        ),
        ("block(700)", "block(700)", "held-by-records"),
        (
            "m = nn.Linear(9000, 9000).cuda(); opt = torch.optim.AdamW(m.parameters())",
            "m(torch.ones(9000).cuda()).sum().backward(); opt.step()",
            "optimizer-state",
        ),
        (
            "m = nn.Linear(9000, 9000).cuda(); opt = torch.optim.SGD(m.parameters())\n"
            "m = nn.Linear(9000, 9000).cuda()",
            "block(600)",
            "second-copy",
        ),
        (
            "block(1000); parts = [block(100) for _ in range(9)][::2]",
            "block(300)",
            "fragmented",
        ),
    ],
)
def test_the_hint(book, before, cell, hint):
    book.ok(before)
    assert hints(book.run(cell)) == [hint]


def test_free_gives_back_what_the_traceback_and_the_outputs_hold(book):
    before = book.value(ALLOCATED)
    book.ok("kept = block(100); 'a result with no tensor'")
    book.ok("block(50)")
    assert book.run("data = [block(300)]\n(lambda held: score(200))(data.pop())").report["memory"]
    said = book.ok("%cudaguard free").said
    assert "came back" in said and "%debug" in said and "kept" in said
    assert book.value(ALLOCATED) - before == pytest.approx(10**8, rel=0.02)
    assert book.value("len(kept), list(Out.values())") == (10**8, ["a result with no tensor"])
    book.ok("41 + 1")
    assert book.value("_") == 42


@each_mode
def test_no_report_of_a_stopped_launch_pins_memory(book, magic):
    book.ok("def look():\n    rows = block(200)\n    rows[torch.tensor([10**9]).cuda()]")
    before = book.value(ALLOCATED)
    assert book.run(f"{magic}look()").report["kind"] == "index"
    book.ok("%cudaguard free")
    assert book.value(ALLOCATED) == before


@each_mode
def test_code_that_catches_the_error_gets_no_report(book, magic):
    cell = """
    for repeats in (200, 10):
        try:
            print(score(repeats))
        except torch.OutOfMemoryError as error:
            print(type(error).__name__)
    """
    done = book.ok(magic + cell.replace("\n    ", "\n"))
    assert (done.stdout, done.report) == ("OutOfMemoryError\n10\n", None)
    assert ("settled lower" in done.stderr) == (magic == "%%cudaguard\n")


@pytest.mark.parametrize(
    "said", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "cuDNN error: CUDNN_STATUS_ALLOC_FAILED"]
)
def test_a_librarys_failed_allocation(book, said):
    report = book.run(f"held = block(200)\nraise RuntimeError({said!r})").report
    assert (report["message"], report["memory"]["requested"]) == (said, None)
    assert report["memory"]["holders"][0]["name"] == "held"


def test_a_guarded_cell_keeps_its_work_unless_the_guard_may_be_why(book):
    assert book.run("%%cudaguard\ndone = 1\nblock(9000)").report["state"] == "kept"
    failed = book.run("%%cudaguard\ndone = 2\nblock(900)")
    assert failed.report["state"] == "rolled_back" and book.value("done") == 1
    assert any("--lend" in note and "--inline" in note for note in failed.report["notes"])
    book.ok("%cudaguard keep")
    assert book.value("done") == 2


def test_a_first_optimizer_step_that_the_guard_starved_is_not_committed(book):
    book.ok(
        "m = nn.Linear(6500, 6500).cuda(); opt = torch.optim.AdamW(m.parameters(), foreach=False)"
    )
    step = "m(torch.ones(6500).cuda()).sum().backward(); opt.step()"
    assert book.run(f"%%cudaguard\n{step}").report["state"] == "rolled_back"
    book.ok(f"%cudaguard free\n{step}")


def test_the_waiting_workers_context_is_named_and_given_back(book):
    free = book.value("torch.cuda.mem_get_info()[0]")
    book.ok("%%cudaguard\nx.sum().item();")
    assert any("worker" in note for note in book.run("block(900)").report["notes"])
    assert book.value("torch.cuda.mem_get_info()[0]") >= free
    book.ok("%%cudaguard\nx.sum().item();")
    assert "worker was ended" in book.ok("%cudaguard free").said
    assert book.value("torch.cuda.mem_get_info()[0]") >= free
    book.ok("block(900);")


def test_the_picture_runs_none_of_the_users_code(book):
    book.ok("""
        touched = []
        class Lazy:
            __getattr__ = lambda self, name: touched.append(name)
            __class__ = __len__ = property(lambda self: touched.append("property"))
        lazy = Lazy(); lazy.inside = {"cache": block(120)}
    """)
    book.ok("touched.clear()")
    shown = book.ok("%cudaguard memory").said
    assert "lazy" in shown and "12" in shown and book.value("touched") == []


def test_another_process_is_named_as_the_cause():
    hog = "import torch; held = torch.empty(25 * 10**8, dtype=torch.uint8, device='cuda')"
    hog += "; print(flush=True); input()"
    with driver.kernel("cuda", simulated_only=True, SIMCUDA_MEMORY_MB="4000") as book:
        book.ok(f"""
            import sys, torch
            from subprocess import PIPE, Popen
            other = Popen([sys.executable, "-c", {hog!r}], stdin=PIPE, stdout=PIPE)
            other.stdout.readline()
        """)
        failed = book.run("torch.empty(2 * 10**9, dtype=torch.uint8, device='cuda')")
        book.ok("other.communicate(b'\\n')")
    assert hints(failed) == ["other-process"]


DEEP = """
deep = nn.Sequential(*(nn.Tanh() for _ in range(20)))
def step(rows):
    deep(torch.ones(rows, 1000, device="cuda", requires_grad=True)).sum().backward()
"""


def test_a_smaller_batch_fits_after_a_failed_one(book):
    book.ok(DEEP)
    assert book.run("step(20_000)").report["kind"] == "memory"
    book.ok("step(8_000)")


def test_the_debugger_finds_the_frames_and_free_takes_them_from_it(book):
    book.ok(DEEP)
    before = book.value(ALLOCATED)
    book.run("step(20_000)")
    held = f"p __import__('torch').cuda.memory_allocated() > {before + 5 * 10**8}"
    assert "\nTrue" in book.run("%debug", answers=[held, "q"]).stdout
    book.ok("%cudaguard free")
    assert book.value(ALLOCATED) < before + 10**7


def test_a_class_and_a_module_are_named_as_holders(book):
    (book.home / "settings.py").write_text("cache = None")
    book.ok("import settings\nsettings.cache = block(100)\nclass CFG: table = block(200)")
    holders = book.run("block(5000)").report["memory"]["holders"]
    assert [holder["name"] for holder in holders[:2]] == ["CFG.table", "settings.cache"]
    book.ok("settings.cache = CFG.table = None")
